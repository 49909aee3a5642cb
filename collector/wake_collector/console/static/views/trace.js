// An event's graph, back to its origins or on to all that it touched.

import { ask, onState } from "../api.js";
import { h, patch, put } from "../dom.js";
import { graph } from "../graph.js";
import { icon } from "../icons.js";
import { inspector } from "../inspector.js";
import { confirmHalt } from "../orders.js";
import {
  badge,
  button,
  copyable,
  counted,
  deed,
  failure,
  link,
  moment,
  number,
  originChip,
  shortRef,
  waiting,
} from "../parts.js";

const MOST_DETAIL = 5;
const MOST_ORIGINS = 12;
const MOST_NAMES = 6;

export const traceView = (question) => async (root, query, signal) => {
  let answer;
  onState(() => answer || patch(root, waiting("Tracing…")), signal);
  answer = await ask(question, query, signal).catch((error) => error);
  if (signal.aborted) return;
  if (answer instanceof Error) return put(root, failure(answer));

  const { picture, event } = answer;
  const side = inspector(picture, answer.quote, signal, (id) => drawn.select(id));
  const drawn = graph(picture, side.show, signal);
  const summary = question === "why" ? cause(answer, drawn) : reach(answer, query.id);
  root.className = "trace";
  put(
    root,
    header(question, event, query.id),
    h(".stage", summary, drawn.element, legend(question, picture, query)),
    side.element,
  );
  // What lies downstream is wide, and gets the whole window until an event is chosen.
  if (question === "why") drawn.select(picture.root);
  drawn.fit();
};

function header(question, event, subject) {
  if (!event)
    return h(
      "header",
      h("span.badge.origin", icon("origin")),
      h(".words", h("h1", h("bdi.strong", subject)), h("p", "An origin, and everything downstream of it")),
    );
  const tab = (view, label, isCurrent) =>
    h("a", { href: link(view, { id: event.ref }), "aria-current": isCurrent && "page" }, label);
  return h(
    "header",
    badge(event),
    h(".words", h("h1", deed(event)), h("p", moment(event.at), " · ", h("code", shortRef(event.ref)))),
    h(
      "nav.segments",
      { "aria-label": "Direction" },
      tab("event", "Why", question === "why"),
      tab("blast", "Downstream", question !== "why"),
    ),
    event.actor &&
      event.kind !== "brake" &&
      button(
        "danger",
        () => confirmHalt([event.actor], `after event ${shortRef(event.ref)}`),
        icon("brake"),
        h("span.clip", "Halt ", h("bdi", event.actor)),
      ),
  );
}

function cause({ event, source, quote, steps, origins }, drawn) {
  if (!event.valid)
    return h(".summary.bad", h("p", h("strong", "This event is invalid, "), "so nothing that it claims is followed."));
  const start = source && h("button.inline", { onclick: () => drawn.select(String(source.index)) }, deed(source));
  const back = `, ${counted(steps, "step")} back.`;
  const words = !source
    ? "Nothing in the log leads to this event: it names no parent, and no earlier event surely holds its text."
    : quote
      ? [h("mark", quote), " first came in when ", start, back]
      : ["The trail starts where ", start, back];
  const more = origins.length > MOST_ORIGINS && h("span.faint", `and ${number(origins.length - MOST_ORIGINS)} more`);
  const outsideFirst = origins.toSorted((a, b) => a.startsWith("agent:") - b.startsWith("agent:"));
  return h(
    ".summary",
    h("p", words),
    origins.length > 0 &&
      h(".chips", h("span.faint", "Origins"), outsideFirst.slice(0, MOST_ORIGINS).map(originChip), more),
  );
}

function reach({ events, calls, memory, agents, possible_agents, commands }, subject) {
  const names = (all) => [
    all.slice(0, MOST_NAMES).map((agent) => h("a.chip.name", { href: link("events", { agent }) }, agent)),
    all.length > MOST_NAMES && h("span.faint", `and ${number(all.length - MOST_NAMES)} more`),
  ];
  const words = events
    ? [
        "It reached ",
        h("strong", counted(events, "event")),
        ` in ${counted(agents.length, "agent")}, with ${counted(calls, "call")} made or tried and ${counted(memory, "memory entry", "memory entries")}.`,
      ]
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
