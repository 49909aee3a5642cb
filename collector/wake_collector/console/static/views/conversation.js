// A model call as a transcript: this turn first, and then each one before it.

import { ask } from "../api.js";
import { argumentList } from "../arguments.js";
import { h, put } from "../dom.js";
import { icon } from "../icons.js";
import { haltButton } from "../orders.js";
import {
  button,
  clock,
  deed,
  eventRow,
  failure,
  heading,
  link,
  moment,
  notice,
  number,
  pill,
  prose,
  shortRef,
  waiting,
} from "../parts.js";
import { remember, remembered } from "../place.js";
import { textView } from "../text.js";

const MOST_PIXELS = 40e6;
const SPEAKERS = {
  system: ["", "rules", "Instructions"],
  user: ["agent_message", "agent_message", "User"],
  said: ["model_call", "model_call", "Model"],
  result: ["tool_call", "tool_call", "Result"],
};
const VERDICTS = {
  allowed: ["good", "Allowed"],
  approved: ["good", "Approved by a person"],
  reported: ["warn", "Allowed, and reported"],
  unapproved: ["warn", "Not approved"],
  refused: ["bad", "Refused"],
  cut: ["bad", "Cut off"],
};
const GONE = {
  erased: (why) => notice("", "erasure", "The payload is erased.", `It was ${why}`),
  withheld: (why) => notice("", "lock", "The payload was not recorded.", prose(why)),
  lost: (why) => notice("bad", "warning", "The payload is lost.", prose(why)),
};

export async function conversationView(root, query, signal) {
  put(root, waiting());
  const first = await ask("conversation", { id: query.id, turn: query.turn }, signal).catch((error) => error);
  if (signal.aborted) return;
  if (first instanceof Error) return put(root, failure(first));
  const id = `@${first.row.index}`;
  const [list, foot] = [h(".stack"), h(".pages")];
  const turns = new Map();
  let [pages, next] = [0, null];
  root.classList.add("conversation");
  put(
    root,
    header(first),
    !first.row.valid && notice("bad", "warning", "This event is invalid.", "Nothing in it can be relied on."),
    first.gone && GONE[first.gone[0]](first.gone[1]),
    first.notes.length > 0 && notice("", "warning", "", first.notes.join(" ")),
    first.turns > 1 && jumps(first),
    list,
    foot,
  );

  function add(page) {
    for (const [at, blocks] of Map.groupBy(page.blocks, (each) => each.turn)) {
      if (!turns.has(at)) list.append(turns.set(at, turnCard(at, first.turns)).get(at).element);
      turns.get(at).add(blocks, signal);
    }
    next = page.next;
    put(foot, next && button("", more, next[0] === page.blocks.at(-1).turn ? "Show more" : "Show earlier turns"));
    addVerdicts([...new Set(page.blocks.map((each) => each.turn))].filter(Boolean));
    pages++;
  }

  async function more() {
    put(foot, waiting());
    const page = await ask("conversation", { id, turn: next[0], skip: next[1] }, signal).catch((error) => error);
    if (signal.aborted) return;
    if (page instanceof Error) return ((next = null), put(foot, failure(page)));
    add(page);
    remember({ pages });
  }

  async function addVerdicts(shown) {
    if (!shown.length && !first.gone) return;
    const wanted = { id, back: first.turns - (shown[0] ?? 0), count: shown.length || 1 };
    const found = await ask("verdicts", wanted, signal).catch((error) => error);
    if (first.gone)
      return (
        found[0]?.calls.length &&
        put(
          list,
          h(
            "section.card.rows",
            found[0].calls.map((each) => eventRow(each.row)),
          ),
        )
      );
    shown.forEach((at, place) => turns.get(at).judge(found instanceof Error ? null : found[place]));
  }

  const wanted = remembered().pages ?? 1;
  add(first);
  while (next && pages < wanted && !signal.aborted) await more();
}

function header({ row, facts }) {
  const tokens = Number.isInteger(facts.input) && [
    ` · ${facts.is_estimated ? "about " : ""}${number(facts.input)} tokens in`,
    Number.isInteger(facts.output) && `, ${number(facts.output)} out`,
  ];
  const tab = (view, label) =>
    h("a", { href: link(view, { id: row.ref }), "aria-current": view === "conversation" && "page" }, label);
  return heading(
    deed(row),
    [moment(row.at), " · ", h("code", shortRef(row.ref)), tokens],
    h(
      "nav.segments",
      { "aria-label": "Direction" },
      tab("conversation", "Conversation"),
      tab("event", "Why"),
      tab("blast", "Downstream"),
    ),
    row.actor && haltButton(row),
  );
}

function jumps({ row, turns, has_instructions }) {
  const to = (turn) => link("conversation", { id: row.ref, turn });
  const input = h("input", {
    type: "number",
    min: 1,
    max: turns,
    required: true,
    placeholder: "Go to turn",
    "aria-label": "Go to turn",
  });
  const onsubmit = (event) => (event.preventDefault(), (location.hash = to(input.value)));
  return h(
    "form.filters",
    { onsubmit },
    h("a.button", { href: to(null) }, "This turn"),
    h("a.button", { href: to(1) }, "First turn"),
    has_instructions && h("a.button", { href: to(0) }, "Instructions"),
    input,
  );
}

function turnCard(at, last) {
  const [aside, body, others] = [h(".actions"), h(""), h(".rows")];
  const title = !at ? "Instructions and tools" : at === last ? "New in this turn" : `Turn ${number(at)}`;
  const calls = [];
  let [speaker, said] = [null, null];

  function add(blocks, signal) {
    for (const block of blocks) {
      const key = block.role === "result" ? JSON.stringify([block.call, block.name]) : block.role;
      if (key !== speaker) body.append(message(block, (said = h(".words"))));
      speaker = key;
      const verdict = h(".verdict-of");
      if (block.kind === "call") calls.push({ block, verdict });
      said.append(block.kind === "call" ? toolCall(block, verdict) : piece(block, signal));
    }
  }

  /** `found` is null if the log can't be read, and undefined if this turn's own call is not known. */
  function judge(found) {
    const left = new Set(found?.calls);
    if (found && at !== last)
      put(aside, h("a.faint", { href: link("conversation", { id: found.row.ref }) }, clock(found.row.at)));
    for (const { block, verdict } of calls) {
      // Without ids, a verdict is placed only where its tool was asked for once.
      const isOnly = calls.filter((each) => each.block.name === block.name).length === 1;
      const own = [...left].filter((each) =>
        block.call ? each.call === block.call : isOnly && block.name.endsWith(each.tool),
      );
      own.forEach((each) => left.delete(each));
      const isUnseen = found && (block.call || !found.calls.length);
      put(
        verdict,
        own.length
          ? own.map(verdictLine)
          : h("span.faint", isUnseen ? "The log has no verdict on it" : "Its verdict is not known"),
      );
    }
    put(
      others,
      [...left].map((each) => eventRow(each.row)),
    );
  }

  const heading = h("header", h("h2", title, at === last && last > 1 && pill("", `turn ${number(at)}`)), aside);
  return {
    element: h("section.card.turn", { class: at === last && "newest", "data-key": at }, heading, body, others),
    add,
    judge,
  };
}

function message({ role, name, is_error }, words) {
  const [look, symbol, title] = SPEAKERS[role];
  words.append(
    h("h3", title, role === "result" && name && [" of ", h("code", name)], is_error && [" ", pill("bad", "error")]),
  );
  return h("article.message", { class: `from-${role}` }, h("span.badge", { class: look }, icon(symbol)), words);
}

function toolCall({ name, arguments: named }, verdict) {
  return h(
    ".call",
    h("header", h("span", "Calls ", h("code.strong", name.slice(0, 200))), verdict),
    argumentList(named),
  );
}

function verdictLine({ verdict, row }) {
  const [tone, words] = VERDICTS[verdict];
  return h("a", { href: link("event", { id: row.ref }) }, pill(tone, words), " ", h("span.faint", deed(row)));
}

function piece({ kind, label, text, image }, signal) {
  if (image) return picture(image, signal);
  if (kind === "image") return h(".quoted", h("p.faint", `${label}${text ? ":" : "."}`), textView(text));
  if (kind === "text") return h(".words-said", text ? textView(text) : h("span.faint", "empty"));
  const summary = h("summary", kind === "reasoning" ? "Reasoning" : label.slice(0, 80));
  return h("details", { open: kind === "other" && label !== "tools offered" }, summary, h(".quoted", textView(text)));
}

function picture([type, data], signal) {
  const text = atob(data);
  const bytes = new Uint8Array(text.length);
  for (let at = 0; at < text.length; at++) bytes[at] = text.charCodeAt(at);
  const [figure, url] = [h("figure"), URL.createObjectURL(new Blob([bytes], { type }))];
  const onclick = () => figure.classList.toggle("whole");
  const instead = (why) => put(figure, h("p.faint", `An image that ${why}.`));
  // A browser learns the size from the header, and makes the pixels only once the image is on the page.
  const image = h("img", {
    alt: "An image in the conversation",
    onerror: () => instead("can't be decoded"),
    onload: () =>
      image.naturalWidth * image.naturalHeight > MOST_PIXELS
        ? instead("is too large to show")
        : put(figure, h("button", { onclick, title: "Switch between small and full size" }, image)),
  });
  image.src = url;
  signal.addEventListener("abort", () => URL.revokeObjectURL(url));
  return figure;
}
