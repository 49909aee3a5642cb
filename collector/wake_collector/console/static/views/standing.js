// An agent's state in the fleet's table: one word, and under it the cause.

import { state } from "../api.js";
import { h } from "../dom.js";
import { isUnconfirmed, scopeOf } from "../orders.js";
import { button, counted, link, notice, pill, prose, span } from "../parts.js";

const ACTIVE_SECONDS = 60;
// Such a refusal says nothing of the next call, once its cause has ended.
const PASSING = /^(halt-|charter:|limit:)/;

export function standing(member, calls) {
  const [tone, word, note] = stateOf(member, calls);
  return h(".standing", pill(tone, word), note && h("small.clip", note));
}

function stateOf(member, calls) {
  const { name, halts, partial_halts, obstacles, open, held, last, last_refusal } = member;
  const inForce = (ids) => state.brake?.halts.value?.filter((each) => ids.includes(each.id)) ?? [];
  if (halts.length) return halted("bad", "Halted", inForce(halts), name);
  const why = obstacles.length > 0 && h("button.inline", { onclick: () => explain(member) }, obstacles[0].what);
  if (obstacles[0]?.blocks_all) return ["bad", "Blocked", why];
  if (partial_halts.length) return halted("warn", "Partly halted", inForce(partial_halts), name);
  if (why) return ["warn", "Partly blocked", why];
  if (isFrozen(name)) return ["warn", "Frozen", "in its sandbox"];
  const asking = state.approvals?.value?.find((each) => each.state === "open" && each.caller === name);
  if (asking || held)
    return ["warn", "Waiting", h("a", { href: link("approvals", { id: asking?.id }) }, "for approval")];
  if (open)
    return [
      "good",
      "Active",
      openNote(
        open,
        calls.find((each) => each.agent === name),
      ),
    ];
  if (Date.now() / 1000 - last >= ACTIVE_SECONDS) return ["", "Idle"];
  if (!last_refusal) return ["good", "Active"];
  const [cause, id] = last_refusal;
  return PASSING.test(cause)
    ? ["", "Idle"]
    : ["warn", "Refused", h("a", { href: link("event", { id }) }, `by ${cause}`)];
}

const isFrozen = (name) =>
  state.brake?.gateway.value?.sandboxes?.some((each) => each.agent === name && each.state === "frozen");

function halted(tone, word, halts, name) {
  const [halt] = halts;
  const whose =
    halt &&
    !halt.agents.includes(name) &&
    `${halt.fleet || !halt.tokens.length ? "with" : "by"} ${scopeOf(halt).join(", ")}`;
  const note = [isFrozen(name) && "sandbox frozen", whose || halt?.reason].filter(Boolean).join(" · ");
  if (halt && halts.every(isUnconfirmed))
    return ["warn", "Unconfirmed", h("a", { href: link("brake") }, "its halt may not hold")];
  return [tone, word, note && h("a", { href: link("brake"), title: note }, note)];
}

function openNote(count, oldest) {
  if (count > 1 || !oldest) return `${counted(count, "call")} open`;
  return `${oldest.name || oldest.route}, for ${span(Math.max(Date.now() / 1000 - oldest.since, 0))}`;
}

function explain({ name, obstacles }) {
  const close = () => dialog.close();
  const item = ({ blocks_all, what, advice, view }) =>
    notice(
      blocks_all ? "bad" : "warn",
      "denied",
      `${what}.`,
      prose(advice),
      view && [" ", h("a", { href: link(view), onclick: close }, `See ${view[0].toUpperCase()}${view.slice(1)}`)],
    );
  const dialog = h(
    "dialog",
    { "aria-labelledby": "dialog-title", onclose: () => dialog.remove() },
    h(
      "",
      h("h2", { id: "dialog-title" }, "What blocks ", h("bdi", name)),
      obstacles.map(item),
      h("footer", button("solid", close, "Done")),
    ),
  );
  document.body.append(dialog);
  dialog.showModal();
}
