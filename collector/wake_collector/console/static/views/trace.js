// An event's graph, back to its origins or on to all that it touched.

import { ask, onState, state } from "../api.js";
import { h, patch, put } from "../dom.js";
import { graph } from "../graph.js";
import { icon } from "../icons.js";
import { inspector } from "../inspector.js";
import { confirmHalt, haltButton } from "../orders.js";
import {
  badge,
  button,
  clock,
  copyable,
  counted,
  deed,
  failure,
  firstOf,
  link,
  moment,
  number,
  originChip,
  plainDeed,
  shortRef,
  waiting,
} from "../parts.js";
import { setQuery } from "../place.js";

const MOST_DETAIL = 5;
const MOST_ORIGINS = 12;
const MOST_NAMES = 6;

export const traceView = (question) => async (root, query, signal) => {
  let answer;
  onState(() => answer || patch(root, waiting("Tracing…")), signal);
  answer = await ask(question, { id: query.id, detail: query.detail }, signal).catch((error) => error);
  if (signal.aborted) return;
  if (answer instanceof Error) return put(root, failure(answer));

  const { picture, event } = answer;
  const [tabs, snapshot] = [h("nav.segments", { "aria-label": "Direction" }), h("p.snapshot.faint")];
  const select = (id, click) => drawn.select(id, click);
  const side = inspector(picture, { traced: answer.quote, sought: query.mark }, signal, select);
  const drawn = graph(picture, onSelect, signal);

  function onSelect(node, click) {
    if (click || !node) setQuery({ ...query, box: node?.id ?? "none" });
    if (event) put(tabs, directions(question, event, node?.row ?? event));
    side.show(node, Boolean(click));
    if (click && !side.element.hidden) side.element.focus({ preventScroll: true });
  }

  function listCalls(click) {
    select(null);
    onSelect({ id: "none", shape: "calls", count: answer.calls.length, inside: answer.calls }, click);
  }

  const summary = question === "why" ? cause(answer, select) : reach(answer, query.id, listCalls);
  summary.append(snapshot);
  root.className = "trace";
  put(
    root,
    header(event, query.id, tabs),
    h(".stage", summary, drawn.element, legend(question, picture, query)),
    side.element,
  );
  const asked = Date.now() / 1000;
  onState(() => patch(snapshot, asOf(asked, answer.log_size)), signal);
  const onKey = ({ key, target }) => key === "Escape" && !target.closest("dialog") && select(null);
  addEventListener("keydown", onKey, { signal });
  // What lies downstream is wide, and gets the whole window until an event is chosen.
  const box = query.box ?? (question === "why" ? picture.root : null);
  if (picture.nodes.some((node) => node.id === box)) select(box);
  else if (event) put(tabs, directions(question, event, event));
  drawn.fit();
};

function asOf(asked, size) {
  const newer = state.log?.size - size;
  const refresh = h("button.inline", { onclick: () => dispatchEvent(new Event("hashchange")) }, "Trace again");
  return [
    "A snapshot from ",
    clock(asked),
    ".",
    newer > 0 && [` The log has ${counted(newer, "newer event")}. `, refresh],
  ];
}

/** The other direction starts from the box that is chosen, and names it if that isn't the graph's own event. */
function directions(question, event, chosen) {
  const tab = (view, label, about, isCurrent) =>
    isCurrent || chosen.index === event.index
      ? h("a", { href: link(view, { id: event.ref }), "aria-current": isCurrent && "page" }, label)
      : h("a.clip", { href: link(view, { id: chosen.ref }), title: plainDeed(chosen) }, about, plainDeed(chosen));
  return [
    chosen.kind === "model_call" && h("a", { href: link("conversation", { id: chosen.ref }) }, "Conversation"),
    tab("event", "Why", "Why ", question === "why"),
    tab("blast", "Downstream", "Downstream of ", question !== "why"),
  ];
}

function header(event, subject, tabs) {
  if (!event)
    return h(
      "header",
      h("span.badge.origin", icon("origin")),
      h(".words", h("h1", h("bdi.strong", subject)), h("p", "An origin, and everything downstream of it")),
    );
  return h(
    "header",
    badge(event),
    h(".words", h("h1", deed(event)), h("p", moment(event.at), " · ", h("code", shortRef(event.ref)))),
    tabs,
    event.actor && event.kind !== "brake" && haltButton(event),
  );
}

function cause({ event, source, quote, steps, origins }, select) {
  if (!event.valid)
    return h(".summary.bad", h("p", h("strong", "This event is invalid, "), "so nothing that it claims is followed."));
  const start = source && h("button.inline", { onclick: (click) => select(String(source.index), click) }, deed(source));
  const back = `, ${counted(steps, "step")} back.`;
  const words = !source
    ? "Nothing in the log leads to this event: it names no parent, and no earlier event surely holds its text."
    : quote
      ? [h("mark", quote), " first came in when ", start, back]
      : ["The trail starts where ", start, back];
  const outsideFirst = origins.toSorted((a, b) => a.startsWith("agent:") - b.startsWith("agent:"));
  return h(
    ".summary",
    h("p", words),
    origins.length > 0 && h(".chips", h("span.faint", "Origins"), firstOf(outsideFirst, MOST_ORIGINS, originChip)),
  );
}

function reach({ events, calls, memory, agents, possible_agents, commands }, subject, listCalls) {
  const names = (all) =>
    firstOf(all, MOST_NAMES, (agent) => h("a.chip.name", { href: link("events", { agent }) }, agent));
  const made = counted(calls.length, "call");
  const words = events
    ? [
        "It reached ",
        h("strong", counted(events, "event")),
        ` in ${counted(agents.length, "agent")}, with `,
        calls.length ? h("button.inline", { onclick: listCalls }, made) : made,
        ` made or tried and ${counted(memory, "memory entry", "memory entries")}.`,
      ]
    : agents.length
      ? `It is in ${counted(agents.length, "agent")}, and no later event surely follows from it.`
      : "Nothing in the log surely follows from this.";
  return h(
    ".summary",
    h("p", words),
    h(
      ".chips",
      names(agents),
      possible_agents.length > 0 && [h("span.faint", "Possibly"), names(possible_agents)],
      agents.length > 0 &&
        button(
          "small danger",
          () => confirmHalt(agents, `downstream of ${subject}`),
          `Halt ${counted(agents.length, "agent")}`,
        ),
    ),
    commands.length > 0 && h("details", h("summary", "Commands that would contain it"), commands.map(copyable)),
  );
}

function legend(question, { total, folded, links_left_out, truncated }, query) {
  const detail = Number(query.detail ?? 1);
  const key = (look, words) => h("span.key", h("i", { class: look }), words);
  const more = link(question === "why" ? "event" : question, { ...query, detail: Math.min(detail + 2, MOST_DETAIL) });
  return h(
    ".legend",
    question === "why" && key("path", "Path from the source"),
    key("declared", "Declared"),
    key("derived", "Derived"),
    key("lead", "Possible"),
    h(
      "span.total",
      folded > 0 && `${number(total - folded)} of `,
      counted(total, "event"),
      truncated && ", where the search stopped",
      links_left_out > 0 && `, ${counted(links_left_out, "link")} not drawn`,
      folded + links_left_out > 0 && detail < MOST_DETAIL && [" · ", h("a", { href: more }, "Show more")],
    ),
  );
}
