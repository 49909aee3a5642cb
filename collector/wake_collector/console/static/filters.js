// The form that filters the list of events.

import { ask } from "./api.js";
import { h, put } from "./dom.js";
import { searchBox } from "./parts.js";

const KINDS = {
  "": "Every kind",
  tool_call: "Tool calls",
  model_call: "Model calls",
  agent_message: "Messages",
  denied: "Refused calls",
  memory_read: "Memory reads",
  memory_write: "Memory writes",
  brake: "Brake changes",
  tool_listing: "Tool listings",
  mcp_message: "Other MCP traffic",
  gap: "Recording gaps",
  erasure: "Erasures",
};
const AGES = { "": "Any time", 5: "Last 5 minutes", 60: "Last hour", 1440: "Last day", 10080: "Last week" };

/** Its fields start from `wanted`. `after` stands at its end. */
export function filterForm(wanted, oninput, after, signal) {
  const offers = { agent: h("datalist", { id: "known-agent" }), tool: h("datalist", { id: "known-tool" }) };

  async function offer({ target: { name, value } }) {
    const known = await ask("names", { [name]: value }, signal).catch(() => null);
    if (known && form.elements[name].value === value) {
      put(
        offers[name],
        known[name].map((each) => h("option", { value: each })),
      );
    }
  }

  const text = (name, label) => {
    const attributes = { name, placeholder: label, "aria-label": label, value: wanted[name], autocomplete: "off" };
    return [h("input", { ...attributes, list: offers[name].id, onfocus: offer, oninput: offer }), offers[name]];
  };
  const choice = (name, label, options) =>
    h(
      "select",
      { name, "aria-label": label },
      Object.entries(options)
        .sort(([a], [b]) => Boolean(a) - Boolean(b))
        .map(([value, words]) => h("option", { value, selected: value === wanted[name] }, words)),
    );
  const form = h(
    "form.filters",
    { role: "search", oninput, onsubmit: (event) => event.preventDefault() },
    searchBox("Any part of a value, a rule, or an id", wanted.search),
    text("agent", "Agent"),
    text("tool", "Tool"),
    choice("kind", "Kind", KINDS),
    choice("minutes", "Age", AGES),
    h(
      "label.check",
      h("input", { type: "checkbox", name: "invalid", value: "true", checked: Boolean(wanted.invalid) }),
      "Invalid",
    ),
    after,
  );
  return form;
}
