// What is running for the fleet now: open calls, sandboxes and stdio servers.

import { state } from "../api.js";
import { h } from "../dom.js";
import { ago, card, link, longName, number, pill, span, table } from "../parts.js";

const MOST_ROWS = 50;
const STAGES = {
  sending: ["", "Sending"],
  held: ["warn", "Held"],
  waiting: ["info", "Sent"],
  streaming: ["good", "Streaming"],
};
const TONES = {
  starting: "info",
  running: "good",
  freezing: "warn",
  frozen: "bad",
  suspended: "warn",
  unresponsive: "warn",
  failed: "bad",
};

const agent = (name) => h("a.agent", { href: link("events", { agent: name }) }, longName(name));
const stateOf = (word) => pill(TONES[word] ?? "", word[0].toUpperCase() + word.slice(1));
const two = (first, second) => h(".standing", first, second && h("small.clip", { title: second }, second));

function section(title, columns, rows, total = rows.length) {
  const shown = rows.slice(0, MOST_ROWS);
  const more = total > shown.length && h("p.more", `${shown.length} of ${number(total)}. Search to find an agent's.`);
  const element = rows.length > 0 && card([title, pill("", number(total))], null, table("", columns, shown), more);
  if (element) element.dataset.key = title;
  return element;
}

/** A card is left out while it would be empty. */
export function processCards({ calls, open }, search) {
  const { sandboxes = [], servers = [], replicas = [] } = state.brake?.gateway.value ?? {};
  const isTroubled = (each) => ["bad", "warn"].includes(TONES[each.state]);
  const matching = (all) =>
    all
      .filter((each) => each.agent.toLowerCase().includes(search.toLowerCase()))
      .sort((a, b) => isTroubled(b) - isTroubled(a));
  return [
    section(
      "Open calls",
      [
        ["who", "Agent"],
        ["", "Call"],
        ["phase", "Stage"],
      ],
      calls.map((each) => ({
        key: `${each.agent} ${each.since}`,
        cells: [
          agent(each.agent),
          two(h("span.clip", each.name || each.route), each.name && `on ${each.route}`),
          two(pill(...STAGES[each.stage]), `open for ${span(Math.max(Date.now() / 1000 - each.since, 0))}`),
        ],
      })),
      search ? calls.length : open,
    ),
    section(
      "Sandboxes",
      [
        ["who", "Agent"],
        ["", "Sandbox"],
        ["phase", "State"],
      ],
      matching(sandboxes).map((each) => ({
        key: each.id,
        cells: [
          agent(each.agent),
          h("code", each.id),
          h(".standing", stateOf(each.state), h("small", ago(each.since))),
        ],
      })),
    ),
    section(
      replicas.length > 1 ? "This replica's stdio servers" : "Stdio servers",
      [
        ["who", "Agent"],
        ["", "Route"],
        ["phase", "State"],
      ],
      matching(servers).map((each) => ({
        key: `${each.route} ${each.agent}`,
        cells: [
          agent(each.agent),
          h(".standing", h("span.clip", each.route), each.last_error && h("small.wraps", each.last_error)),
          two(stateOf(each.state), each.restarts > 0 && `restarts: ${number(each.restarts)}`),
        ],
      })),
    ),
  ];
}
