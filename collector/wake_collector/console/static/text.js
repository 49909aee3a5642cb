// Shows text of any length. Only the blocks in view are laid out, since a browser can take minutes over one long line.

import { h, put } from "./dom.js";
import { icon } from "./icons.js";
import { button, counted, number } from "./parts.js";

const EXCERPT = { length: 1500, lines: 30, lead: 120 };
const BLOCK = 4000;
const GROUP = 64;
// The height that is kept for text before it is laid out.
const PIXELS_A_CHARACTER = 0.3;

/**
 * `marks` are the passages to mark, as sorted [start, end] pairs that don't overlap. Long text opens as an excerpt at
 * the first. It keeps its own state, so `put` it on the page once: `patch` would undo that.
 * The element's `showMark(at)` gives that mark's element, for a caller that steps through several texts itself.
 */
export function textView(text, marks = [], hasStepper = true) {
  const isShort = excerptEnd(text, 0) === text.length;
  const body = isShort ? h("span.text", marked(text, marks, 0, text.length)) : h("");
  let [current, whole] = [0, null];

  function showMark(at) {
    current = at;
    if (whole) whole.fill(marks[at][0]);
    else if (!isShort) put(body, excerpt(text, marks, marks[at][0]));
    for (const mark of body.querySelectorAll("mark")) mark.classList.toggle("current", mark.dataset.at === String(at));
    const mark = body.querySelector("mark.current");
    whole?.reveal(mark);
    return mark;
  }

  function draw(isWhole) {
    whole?.stop();
    whole = isWhole ? scroller(text, marks) : null;
    put(body, whole?.element ?? excerpt(text, marks, marks[current]?.[0] ?? 0));
    put(toggle, whole ? "Collapse" : `Show all ${counted(text.length, "character")}`);
    if (marks.length && (hasStepper || whole)) showMark(current);
  }

  if (isShort) return Object.assign(body, { showMark });
  const toggle = button("small", () => draw(!whole));
  draw(false);
  const stepper = hasStepper && marks.length > 0 && markStepper(() => marks.length, showMark).element;
  return Object.assign(h(".text.long", h(".text-tools", toggle, stepper), body), { showMark });
}

/** Next and previous among `count()` marks. Its buttons call `show(at, by)`, and `move(by)` only renumbers. */
export function markStepper(count, show) {
  const position = h("span.faint", { "aria-live": "polite" });
  let current = 0;

  function move(by) {
    current = (current + by + count()) % count() || 0;
    put(position, `Mark ${number(current + 1)} of ${number(count())}`);
    return current;
  }

  const step = (by, label, name) =>
    h(
      "button.button.small.square",
      { "aria-label": label, title: label, onclick: () => show(move(by), by) },
      icon(name),
    );
  move(0);
  return { element: h("span.stepper", position, step(-1, "Previous mark", "up"), step(1, "Next mark", "down")), move };
}

/** `at`, or the place before it if that would split a surrogate pair. */
const boundary = (text, at) => (at >= text.length ? text.length : at - (at > 0 && text.codePointAt(at - 1) > 0xffff));

function excerptEnd(text, start) {
  const lines = text.slice(start, start + EXCERPT.length).split("\n", EXCERPT.lines);
  return boundary(text, start + lines.join("\n").length);
}

function excerpt(text, marks, at) {
  const lead = text
    .slice(Math.max(at - EXCERPT.lead, 0), at)
    .split("\n")
    .slice(-3)
    .join("\n");
  const start = boundary(text, at - lead.length);
  const end = excerptEnd(text, start);
  const more = () => h("span.faint", "…");
  return [start > 0 && more(), marked(text, marks, start, end), end < text.length && more()];
}

function marked(text, marks, start, end) {
  const pieces = [];
  marks.forEach(([from, to], at) => {
    if (to <= start || from >= end) return;
    const passage = text.slice(Math.max(from, start), Math.min(to, end));
    pieces.push(text.slice(start, Math.max(from, start)), h("mark", { "data-at": at }, passage));
    start = Math.min(to, end);
  });
  return [...pieces, text.slice(start, end)];
}

/** Where the block with this number starts: after a line or a word, if one ends near. */
function blockStart(text, block) {
  const at = block * BLOCK;
  if (!at || at >= text.length) return Math.min(at, text.length);
  const near = text.slice(at, at + BLOCK / 8);
  return boundary(text, at + (near.indexOf("\n") + 1 || near.indexOf(" ") + 1));
}

/** The whole text in a box that scrolls. Empty space stands for a group of blocks, or a block, until it comes near. */
function scroller(text, marks) {
  const element = h(".scroller", { tabindex: 0, role: "group", "aria-label": "The whole text" });
  const empty = new Map();
  const onNear = (entries) => entries.forEach((entry) => entry.isIntersecting && open(entry.target));
  const watcher = new IntersectionObserver(onNear, { root: element, rootMargin: "400px" });
  const count = Math.ceil(text.length / BLOCK);
  // The last block is there from the start, so that a jump to the end lands on the end.
  element.append(...spaces(0, count - 1, GROUP), h("", block(count - 1)));
  fill(0);

  function block(at) {
    return marked(text, marks, blockStart(text, at), blockStart(text, at + 1));
  }

  function* spaces(first, end, size) {
    for (let at = first; at < end; at += size) {
      const [space, last] = [h(""), Math.min(at + size, end)];
      space.style.height = `${(last - at) * BLOCK * PIXELS_A_CHARACTER}px`;
      empty.set(space, [at, last]);
      watcher.observe(space);
      yield space;
    }
  }

  function open(space) {
    if (!empty.has(space)) return;
    const [first, end] = empty.get(space);
    empty.delete(space);
    watcher.unobserve(space);
    space.style.height = "";
    put(space, end - first > 1 ? [...spaces(first, end, 1)] : block(first));
  }

  function fill(at) {
    // A map's loop also meets the entries that are added meanwhile, which are the blocks of a group that it opened.
    const wanted = Math.floor(at / BLOCK);
    for (const [space, [first, end]] of empty) if (first <= wanted + 1 && end >= wanted) open(space);
  }

  function reveal(mark) {
    element.scrollTop +=
      mark.getBoundingClientRect().top - element.getBoundingClientRect().top - element.clientHeight / 3;
  }

  return { element, fill, reveal, stop: () => watcher.disconnect() };
}
