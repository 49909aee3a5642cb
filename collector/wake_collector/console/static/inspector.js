// All that is known of the event that is chosen in a graph.

import { ask } from "./api.js";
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
  originChip,
  pill,
  shortRef,
  waiting,
} from "./parts.js";
import { textView } from "./text.js";

const SHORTEST_MARK = 4;
const MOST_MARKS = 40;
const RELATIONS = {
  asked: "asked for it",
  read: "went into its context",
  continues: "was its earlier turn",
  carried: "passed text on",
  declared: "is its parent",
};
const CAPTURES = { proxy: "The gateway", sdk: "The agent's own SDK", memory_adapter: "The agent's memory adapter" };

export function inspector(picture, quote, signal, select) {
  const element = h("aside.inspector", { "aria-label": "Details", tabindex: 0, hidden: true });
  const nodes = new Map(picture.nodes.map((node) => [node.id, node]));
  let chosen;

  async function show(node) {
    chosen = node;
    element.hidden = !node || node.shape === "origin";
    if (element.hidden) return;
    element.scrollTo(0, 0);
    const close = h("button.close", { "aria-label": "Close the details", onclick: () => select(null) }, icon("close"));
    if (!node.row) return put(element, other(node, close));
    const title = h("header", badge(node.row), h("h2", deed(node.row)), close);
    put(element, title, waiting());
    const detail = await ask("event", { id: `@${node.row.index}` }, signal).catch((error) => error);
    if (chosen !== node) return;
    if (detail instanceof Error) return put(element, title, failure(detail));
    const inward = picture.links.filter((each) => each.edge && each.target === node.id);
    const touching = picture.links.filter((each) => each.edge && [each.source, each.target].includes(node.id));
    const quotes = quote && touching.some((each) => each.on_path) ? [quote] : touching.map((each) => each.edge.quote);
    put(
      element,
      title,
      detail.problem && notice("bad", "warning", "Invalid, so it vouches for nothing.", detail.problem),
      node.is_possible &&
        notice("warn", "warning", "Only possibly connected.", "The match that leads here fits other events too."),
      section("Payload", payload(detail, quotes, signal)),
      inward.length > 0 &&
        section(
          "Fed by",
          inward.map((each) => evidence(each, nodes.get(each.source), select)),
        ),
      section("Record", record(detail, node, node.id === picture.root)),
    );
  }

  return { element, show };
}

const section = (title, ...body) => h("section", h("h3", title), body);

function other({ shape, count, folded, notes }, close) {
  const [title, items] =
    shape === "fold"
      ? [counted(count, "more event"), folded.map(eventRow)]
      : [`${counted(count, "parent")} not followed`, notes.map((note) => h("p.note", note))];
  return [
    h("header", h("h2", title), close),
    h(".rows", items),
    count > items.length &&
      h(
        "p.more",
        `The first ${items.length}. `,
        h("code", "wake why --all"),
        " and ",
        h("code", "wake blast --all"),
        " list the rest.",
      ),
  ];
}

function evidence(each, source, select) {
  const { how, evidence, quote } = each.edge;
  return h(
    ".evidence",
    { class: each.on_path && "on-path" },
    h(
      "p",
      h("button.inline", { onclick: () => select(source.id) }, deed(source.row)),
      " ",
      h("span.faint", RELATIONS[how]),
    ),
    h("p.faint", pill("", lookOf(each) === "lead" ? "possible" : lookOf(each)), " ", evidence),
    quote && h("blockquote", quote),
  );
}

function payload(detail, quotes, signal) {
  const { fields, payload_problem, erased, redacted } = detail;
  if (erased) return notice("", "erasure", "The payload is erased.", `It was ${erased}`);
  if (payload_problem) return notice("bad", "warning", "The payload is lost.", payload_problem);
  if (!fields.length) return h("p.faint", "This event has none.");
  return [
    values(detail, 0, marksOf(quotes), signal),
    redacted.length > 0 && h("p.faint", `Redacted before logging: ${redacted.join(", ")}`),
  ];
}

/** One page of a payload's values, and a button for the next. */
function values({ row, fields, has_more_fields }, skipped, marks, signal) {
  const parts = [...Map.groupBy(fields, (field) => field.part)].map(([name, inside]) => part(name, inside, marks));
  const skip = skipped + fields.length;
  const more = button(
    "small",
    async () => {
      more.disabled = true;
      const next = await ask("event", { id: `@${row.index}`, skip }, signal).catch((error) => error);
      more.replaceWith(...(next instanceof Error ? [failure(next)] : values(next, skip, marks, signal)));
    },
    `Show more than these ${counted(skip, "value")}`,
  );
  return has_more_fields ? [...parts, more] : parts;
}

/** MCP's bookkeeping is tucked away, unless it holds text that was passed on. */
function part(name, fields, marks) {
  const { plain = [], meta } = Object.groupBy(fields, ({ label, text }) =>
    label.startsWith("_meta.") && !marks?.test(text) ? "meta" : "plain",
  );
  const pair = ({ label, text }) => h(".pair", label && h("span.name", label), value(text, marks));
  return h(
    ".part",
    name && h("h4", name),
    plain.map(pair),
    meta && h("details", h("summary", `_meta: ${counted(meta.length, "value")}`), meta.map(pair)),
  );
}

function marksOf(quotes) {
  const pieces = [...new Set(quotes.flatMap((quote) => quote.split("…")).map((piece) => piece.trim()))];
  const longest = pieces.filter((piece) => piece.length >= SHORTEST_MARK).sort((a, b) => b.length - a.length);
  const patterns = longest
    .slice(0, MOST_MARKS)
    .map((piece) => piece.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&").replace(/\s+/g, "\\s+"));
  return patterns.length ? new RegExp(`(${patterns.join("|")})`) : null;
}

function value(text, marks) {
  const found = marks ? [...text.matchAll(new RegExp(marks, "g"))] : [];
  return textView(
    text,
    found.map((each) => [each.index, each.index + each[0].length]),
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
        detail.attributes.map(([label, text]) => ({ label, text })),
      ),
    ),
    h(
      ".chips",
      !isRoot && h("a.button.small", { href: link("event", { id: row.ref }) }, "Why this?"),
      h("a.button.small", { href: link("blast", { id: row.ref }) }, "What did it touch?"),
      detail.payload !== null &&
        button("small", () => download(`payload-${row.index}.json`, detail.payload), "Download payload"),
    ),
  ];
}

function download(name, text) {
  const href = URL.createObjectURL(new Blob([text], { type: "application/octet-stream" }));
  h("a", { href, download: name }).click();
  URL.revokeObjectURL(href);
}
