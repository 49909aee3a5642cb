// Halting and lifting: first what is about to happen, then what did.

import { order } from "./api.js";
import { h, put } from "./dom.js";
import { button, counted, facts, notice, prose } from "./parts.js";

const MOST_LINES = 20;

export function scopeOf(order) {
  if (order.fleet) return ["the whole fleet"];
  const labels = {
    agents: "",
    tokens: "token ",
    lock: "lock ",
    written_by: "written by ",
    origins: "origin ",
    writes: "write ",
    keys: "key ",
  };
  const named = Object.entries(labels).flatMap(([key, label]) => (order[key] ?? []).map((name) => label + name));
  return order.unlabeled ? [...named, "unlabeled entries"] : named;
}

export const scopeChips = (names) =>
  h(
    ".chips",
    shortened(names).map((name) => h("span.chip.name", name)),
  );

const shortened = (lines) =>
  lines.length > MOST_LINES ? [...lines.slice(0, MOST_LINES), `and ${lines.length - MOST_LINES} more`] : lines;
const list = (lines) =>
  lines.length > 0 &&
  h(
    "ul",
    shortened(lines).map((line) => h("li", line)),
  );
const field = (label, attributes) => h("label.field", label, h("input", { autocomplete: "off", ...attributes }));

/** With no agents, the operator chooses what to halt. */
export function confirmHalt(agents, reason = "") {
  const force = h(
    "label.check",
    { hidden: true },
    h("input", { type: "checkbox", name: "force" }),
    "Halt this name even so",
  );
  confirm({
    title: agents ? `Halt ${agents.length === 1 ? "this agent" : counted(agents.length, "agent")}?` : "Halt",
    about:
      "The gateway refuses every call in scope, from sub-agents too, and cuts those under way. The halt stands until it is lifted.",
    fields: [
      agents ? scopeChips(agents) : scopeFields(),
      field("Reason, for the log and the halted agents", {
        name: "reason",
        value: reason,
        maxlength: 1000,
        autofocus: Boolean(agents),
      }),
    ],
    after: force,
    verb: "Halt",
    look: "danger solid",
    async act(form) {
      const scope = agents ? "agents" : form.get("scope");
      const named =
        scope === "fleet" ||
        (agents ??
          form
            .get("names")
            .split(/[\s,]+/)
            .filter(Boolean));
      try {
        return halted(await order("halt", { [scope]: named, reason: form.get("reason"), force: form.has("force") }));
      } catch (error) {
        force.hidden &&= !error.message.includes("--force");
        throw error;
      }
    },
    unreached: "Nothing was halted.",
    failed: "The halt is not confirmed.",
  });
}

export function confirmLift(standing) {
  confirm({
    title: `Lift this ${standing.kind}?`,
    about:
      standing.kind === "halt"
        ? "Calls in its scope will pass again at once, unless another halt covers them."
        : "What it hides or locks will be open to agents again at once.",
    fields: [
      facts(
        ["Covers", scopeChips(scopeOf(standing))],
        ["Id", h("code", standing.id)],
        standing.reason && ["Made for", standing.reason],
      ),
      field("Reason, for the log", { name: "reason", maxlength: 1000, autofocus: true }),
    ],
    verb: "Lift",
    look: "solid",
    act: async (form) =>
      outcomeOf(
        await order("lift", { id: standing.id, reason: form.get("reason") }),
        "Lifted",
        "The lift is stored, and in force.",
      ),
    unreached: "Nothing was lifted.",
    failed: "The lift is not confirmed.",
  });
}

function scopeFields() {
  const names = field("Names or ids, with commas between them", { name: "names", required: true, autofocus: true });
  const onchange = ({ target }) => (names.hidden = names.lastChild.disabled = target.value === "fleet");
  const choices = Object.entries({ agents: "Agents", tokens: "Tokens", fleet: "Whole fleet" }).map(([value, label]) =>
    h("label", h("input", { type: "radio", name: "scope", value, checked: value === "agents", onchange }), label),
  );
  return [h(".segments", { role: "radiogroup", "aria-label": "What to halt" }, choices), names];
}

function halted(outcome) {
  const cuts = outcome.cuts.map((cut) => `${cut.count} from ${cut.caller}${cut.receiver ? ` to ${cut.receiver}` : ""}`);
  const cut = outcome.cut ? `${counted(outcome.cut, "exchange")} under way` : "Nothing under way was cut";
  return outcomeOf(outcome, "Halted", "The halt is stored, and no covered call can pass.", ["Cut", [cut, list(cuts)]]);
}

function outcomeOf(outcome, verb, promise, ...more) {
  const processes = outcome.processes.map(
    (each) => `${each.process} (${each.agents.join(", ")}): ${each.confirmed ? "confirmed" : "unconfirmed"}`,
  );
  return [
    h("h2", { id: "dialog-title" }, `${verb} `, h("bdi", outcome.scope)),
    outcome.confirmed
      ? notice("good", "check", "Confirmed.", promise)
      : notice("warn", "warning", "It stands, but is NOT confirmed.", list(outcome.unconfirmed)),
    facts(
      ["Id", h("code", outcome.id)],
      ...more,
      outcome.replicas.length && ["Replicas", list(outcome.replicas.map((each) => `${each.name}: ${each.state}`))],
      processes.length && ["SDK processes", list(processes)],
      outcome.notes.length && ["Notes", list(outcome.notes.map(prose))],
    ),
  ];
}

function confirm({ title, about, fields, after, verb, look, act, unreached, failed }) {
  const problem = h("", { role: "alert" });
  const cancel = button("", () => dialog.close(), "Cancel");
  const submit = h("button.button", { class: look }, verb);
  const form = h(
    "form",
    { onsubmit },
    h("h2", { id: "dialog-title" }, title),
    h("p", about),
    fields,
    problem,
    after,
    h("footer", cancel, submit),
  );
  const dialog = h("dialog", { "aria-labelledby": "dialog-title", onclose }, form);
  document.body.append(dialog);
  dialog.showModal();

  function onclose() {
    // An order that was sent can't be taken back, so its outcome must be seen.
    if (submit.disabled) dialog.showModal();
    else dialog.remove();
  }

  async function onsubmit(event) {
    event.preventDefault();
    submit.disabled = cancel.disabled = true;
    put(problem);
    put(submit, h("span.spinner"), "Waiting for the gateway…");
    try {
      const outcome = await act(new FormData(form));
      const done = button("solid", () => dialog.close(), "Done");
      put(dialog, h(".outcome", outcome, h("footer", done)));
      done.focus();
    } catch (error) {
      put(
        problem,
        notice(
          "bad",
          "warning",
          [400, 401, 403, 503].includes(error.status) ? unreached : failed,
          prose(error.message),
        ),
      );
    }
    submit.disabled = cancel.disabled = false;
    put(submit, verb);
  }
}
