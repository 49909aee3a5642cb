// Halting and lifting: first what is about to happen, then what did.

import { Failure, order, state } from "./api.js";
import { confirm, field, reasonField } from "./dialog.js";
import { h } from "./dom.js";
import { icon } from "./icons.js";
import { button, counted, facts, firstOf, longName, notice, prose, shortRef } from "./parts.js";

const MOST_LINES = 20;
const MOST_IN_TITLE = 3;
// How the gateway refuses a name that it doesn't know. It ends with advice for the command line.
const UNKNOWN_NAMES = /^(.*) Nothing was changed\. [^.]*--force\.$/s;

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
    firstOf(names, MOST_LINES, (name) => h("span.chip.name", name)),
  );

/** Whether a replica or an SDK process failed to confirm this halt or quarantine when it was made. */
export const isUnconfirmed = (order) => Boolean(state.log?.unconfirmed.includes(order.id));

const list = (lines) =>
  lines.length > 0 &&
  h(
    "ul",
    firstOf(lines, MOST_LINES, (line) => h("li", line)),
  );
const titled = (names, noun) => (names.length > MOST_IN_TITLE ? counted(names.length, noun) : names.join(", "));

/** With no agents, the operator chooses what to halt. */
export function confirmHalt(agents, reason = "") {
  const forced = h("input", { type: "checkbox", name: "force" });
  const force = h("label.check", { hidden: true }, forced, "Halt this name even so");
  const scopeIn = (form) => (agents ? "agents" : form.get("scope"));
  // A name may have spaces in it.
  const namesIn = (form) => agents ?? (form.get("names") ?? "").split(",").flatMap((name) => name.trim() || []);
  confirm({
    retitle(form) {
      const [scope, names] = [scopeIn(form), namesIn(form)];
      if (scope === "fleet") return "Halt the whole fleet?";
      if (!names.length) return "Halt";
      const named =
        scope === "tokens"
          ? titled(
              names.map((name) => `token ${name}`),
              "token",
            )
          : titled(names, "agent");
      return ["Halt ", h("bdi", named), "?"];
    },
    about:
      "The gateway refuses every call in scope, from sub-agents too, and cuts those under way. The halt stands until it is lifted.",
    fields: [
      agents ? agents.length > MOST_IN_TITLE && scopeChips(agents) : scopeFields(),
      reasonField("Reason, for the log and the halted agents", { value: reason, autofocus: Boolean(agents) }),
    ],
    after: force,
    onRetarget: () => ((force.hidden = true), (forced.checked = false)),
    verb: "Halt",
    look: "danger solid",
    async act(form) {
      const scope = scopeIn(form);
      const terms = {
        [scope]: scope === "fleet" || namesIn(form),
        reason: form.get("reason"),
        force: form.has("force"),
      };
      try {
        return halted(await order("halt", terms));
      } catch (error) {
        const [, unknown] = error.message.match(UNKNOWN_NAMES) ?? [];
        if (!unknown) throw error;
        force.hidden = false;
        throw new Failure(unknown.replaceAll("`wake agents` shows", "Fleet shows"), 400);
      }
    },
    unreached: "Nothing was halted.",
    failed: "The halt is not confirmed.",
  });
}

/** For the agent that acted in this event. */
export function haltButton({ actor, ref }) {
  const halt = () => confirmHalt([actor], `after event ${shortRef(ref)}`);
  return button("danger", halt, icon("brake"), "Halt ", longName(actor));
}

export function confirmLift(standing) {
  confirm({
    title: [`Lift the ${standing.kind} on `, h("bdi", titled(scopeOf(standing), "name")), "?"],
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
      reasonField("Reason, for the log"),
    ],
    verb: standing.fleet ? "Lift for the whole fleet" : "Lift",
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
  const { confirmed, unconfirmed, unseen } = outcome;
  return [
    h("h2", { id: "dialog-title" }, `${verb} `, h("bdi", outcome.scope)),
    confirmed && !unseen.length && notice("good", "check", "Confirmed.", promise),
    !confirmed && notice("warn", "warning", "It stands, but is NOT confirmed.", list(unconfirmed)),
    unseen.length > 0 &&
      notice("warn", "warning", "It stands, but this covers nobody that the gateway has seen call:", list(unseen)),
    facts(
      ["Id", h("code", outcome.id)],
      ...more,
      outcome.replicas.length && ["Replicas", list(outcome.replicas.map((each) => `${each.name}: ${each.state}`))],
      processes.length && ["SDK processes", list(processes)],
      outcome.notes.length && ["Notes", list(outcome.notes.map(prose))],
    ),
  ];
}
