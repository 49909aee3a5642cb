// All that is known of the event that is chosen in a graph.

import { lookUp } from "./api.js";
import { h, put } from "./dom.js";
import { lookOf } from "./graph.js";
import { icon } from "./icons.js";
import {
  badge,
  button,
  counted,
  deed,
  eventRow,
  facts,
  failure,
  link,
  moment,
  notice,
  number,
  originChip,
  pill,
  section,
  shortRef,
  waiting,
} from "./parts.js";
import { downloads, part, payloadView } from "./payload.js";
import { textView } from "./text.js";

const SHORTEST_QUOTE = 4;
const MOST_QUOTES = 40;
const ROWS_AT_ONCE = 200;
const RELATIONS = {
  asked: "asked for it",
  read: "went into its context",
  continues: "was its earlier turn",
  carried: "passed text on",
  stored: "stored what it read",
  forbidden: "brought in the forbidden origin",
  declared: "is its parent",
};
const CAPTURES = { proxy: "The gateway", sdk: "The agent's own SDK", memory_adapter: "The agent's memory adapter" };

/** `traced` is the text that the graph's path carried, and `sought` the search that led to its root. */
export function inspector(picture, { traced, sought }, signal, select) {
  const element = h("aside.inspector", { "aria-label": "Details", tabindex: 0, hidden: true });
  const nodes = new Map(picture.nodes.map((node) => [node.id, node]));
  let chosen;

  /** `isWanted` says that the operator chose it, and so expects to be taken there. */
  async function show(node, isWanted) {
    chosen = node;
    element.hidden = !node || node.shape === "origin";
    if (element.hidden) return;
    const close = h("button.close", { "aria-label": "Close the details", onclick: () => select(null) }, icon("close"));
    const title = h("header", node.row && badge(node.row), h("h2", titleOf(node)), close);
    put(element, title, node.row ? waiting() : node.notes?.length ? notes(node) : rowsOf(node.inside, signal));
    element.scrollTo(0, 0);
    if (isWanted) element.scrollIntoView({ block: "start" });
    if (!node.row) return;

    const quotes = quotesFor(node);
    const detail = await lookUp("event", { id: `@${node.row.index}`, quotes }, signal).catch((error) => error);
    if (chosen !== node) return;
    if (detail instanceof Error) return put(element, title, failure(detail));
    const inward = picture.links.filter((each) => each.edge && each.target === node.id);
    const payload = payloadView(detail, quotes, signal);
    put(
      element,
      title,
      detail.problem && notice("bad", "warning", "Invalid, so it vouches for nothing.", detail.problem),
      node.is_possible &&
        notice("warn", "warning", "Only possibly connected.", "The match that leads here fits other events too."),
      section("Payload", payload.element),
      inward.length > 0 &&
        section(
          "Fed by",
          inward.map((each) => evidence(each, nodes.get(each.source), select)),
        ),
      section("Record", record(detail, node, node.id === picture.root)),
    );
    const isBesideGraph = element.offsetTop < innerHeight / 2;
    payload.open(isWanted || isBesideGraph);
  }

  /** The text to mark, with that to open at first. */
  function quotesFor({ id }) {
    const touching = picture.links.filter((each) => each.edge && [each.source, each.target].includes(id));
    const carried = touching.toSorted((a, b) => b.on_path - a.on_path).map((each) => each.edge.quote);
    const pieces = [touching.some((each) => each.on_path) && traced, ...carried]
      .flatMap((quote) => (quote ? quote.split("…") : []))
      .map((piece) => piece.trim())
      .filter((piece) => piece.length >= SHORTEST_QUOTE);
    return [...new Set(sought && id === picture.root ? [sought, ...pieces] : pieces)].slice(0, MOST_QUOTES);
  }

  return { element, show };
}

const notes = (node) => node.notes.map((note) => h("p.note", note));

function titleOf({ row, shape, count }) {
  if (shape === "calls") return `${counted(count, "call")} made or tried`;
  return row ? deed(row) : shape === "fold" ? counted(count, "more event") : `${counted(count, "parent")} not followed`;
}

/** The events at these indexes of the log, a page at a time. */
function rowsOf(indexes, signal) {
  const [rows, more] = [h(".rows"), h(".pages.padded", waiting())];
  async function load() {
    const next = indexes.slice(rows.childElementCount, rows.childElementCount + ROWS_AT_ONCE);
    put(more, waiting());
    const found = await lookUp("rows", { indexes: next }, signal).catch((error) => error);
    if (found instanceof Error) return put(more, failure(found));
    rows.append(...found.map((row) => eventRow(row)));
    const left = indexes.length - rows.childElementCount;
    put(more, left > 0 && button("small", load, `Show more of the other ${number(left)}`));
  }
  load();
  return [rows, more];
}

function evidence(each, source, select) {
  const { how, evidence, quote } = each.edge;
  return h(
    ".evidence",
    { class: each.on_path && "on-path" },
    h(
      "p",
      h("button.inline", { onclick: (event) => select(source.id, event) }, deed(source.row)),
      " ",
      h("span.faint", RELATIONS[how]),
    ),
    h("p.faint", pill("", lookOf(each) === "lead" ? "possible" : lookOf(each)), " ", evidence),
    quote && h("blockquote", quote),
  );
}

function record(detail, { origins }, isRoot) {
  const { row } = detail;
  return [
    facts(
      ["Time", moment(row.at)],
      ["Took", detail.seconds < 1 ? `${Math.round(detail.seconds * 1000)} ms` : `${detail.seconds.toFixed(1)} s`],
      origins.length && ["Entered here", h(".chips", origins.map(originChip))],
      ["Recorded by", Object.hasOwn(CAPTURES, detail.capture) ? CAPTURES[detail.capture] : detail.capture],
      ["Signature", [row.valid ? pill("good", "Valid") : pill("bad", "Invalid"), " ", h("code", detail.signer)]],
      ["Id", h("code", row.ref)],
      ["Log entry", row.index],
      ["Trace", h("a", { href: link("events", { trace: detail.trace }) }, h("code", shortRef(detail.trace)))],
    ),
    h(
      "details",
      h("summary", "Attributes"),
      part(
        "",
        detail.attributes.map(([label, text]) => ({ label, view: textView(text) })),
      ),
    ),
    h(
      ".chips",
      !isRoot && h("a.button.small", { href: link("event", { id: row.ref }) }, "Why this?"),
      h("a.button.small", { href: link("blast", { id: row.ref }) }, "What did it touch?"),
      downloads(detail),
    ),
  ];
}
