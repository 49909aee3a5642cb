// The pieces that several views are made of.

import { parameters, state } from "./api.js";
import { h } from "./dom.js";
import { icon, known } from "./icons.js";

const COPIED_MS = 2000;
const UNITS = [
  [86400, "d"],
  [3600, "h"],
  [60, "min"],
];

export const link = (view, query = {}) => `#/${view}?${parameters(query)}`.replace(/\?$/, "");
export const number = (count) => count.toLocaleString("en");
export const counted = (count, noun, plural = `${noun}s`) => `${number(count)} ${count === 1 ? noun : plural}`;
export const shortRef = (ref) => ref.slice(0, ref.startsWith("@") ? undefined : 8);

/** A length of time in its two largest units, such as "2 h 59 min". */
export function span(seconds) {
  const at = UNITS.findIndex(([size]) => seconds >= size);
  if (at < 0) return `${Math.round(seconds)} s`;
  const [[size, unit], [step, smaller] = [1, "s"]] = UNITS.slice(at);
  const rounded = Math.round(seconds / step) * step;
  if (rounded === UNITS[at - 1]?.[0]) return span(rounded);
  return `${Math.floor(rounded / size)} ${unit}${rounded % size ? ` ${(rounded % size) / step} ${smaller}` : ""}`;
}

export const moment = (at) => `${new Date(at * 1000).toISOString().slice(0, 23).replace("T", " ")} UTC`;

export function clock(at) {
  const isToday = moment(at).slice(0, 10) === moment(Date.now() / 1000).slice(0, 10);
  return h("time", { title: moment(at) }, isToday ? moment(at).slice(11, 19) : moment(at).slice(5, 16));
}

export function ago(at) {
  const seconds = Date.now() / 1000 - at;
  return h("time", { title: moment(at) }, seconds < 5 ? "just now" : `${span(seconds)} ago`);
}

/** A message from Wake, whose commands stand between backticks. It may begin or end with a name, so stays as it is. */
export const prose = (text) => text.split(/`(wake [^`]*)`/).map((part, at) => (at % 2 ? h("code", part) : part));

/** The first `most` items, and the rest behind a button. */
export function firstOf(items, most, draw) {
  const rest = items.slice(most);
  const more =
    rest.length > 0 && h("details.rest", h("summary", `and ${number(rest.length)} more`), h("", rest.map(draw)));
  return [items.slice(0, most).map(draw), more];
}

export const pill = (tone, ...text) => h("span.pill", { class: tone }, text);
export const badge = (row) =>
  h("span.badge", { class: row.valid ? known(row.kind) : "denied" }, icon(row.valid ? row.kind : "warning"));
export const deed = (row) =>
  row.deed.map(([text, style]) => h("span", { class: style }, style === "strong" ? h("bdi", text) : text));
export const plainDeed = (row) => row.deed.map(([text]) => text).join("");
export const button = (look, onclick, ...text) => h("button.button", { type: "button", class: look, onclick }, text);

export function originChip(origin) {
  if (origin === "*") return h("span.chip.outside", "every origin");
  const look = /^(tool|memory):/.test(origin) && "outside";
  return h("a.chip", { class: look, href: link("origin", { id: origin }), title: `Downstream of ${origin}` }, origin);
}

/** `mark` is text for the event to open at. */
export function eventRow(row, { mark } = {}) {
  const view = row.kind === "model_call" && !mark ? "conversation" : "event";
  return h(
    "a.row",
    { href: link(view, { id: row.ref, mark }), "data-key": row.index },
    clock(row.at),
    badge(row),
    h("span.deed", deed(row)),
    h("span.gist", row.gist),
    h("span.ref", shortRef(row.ref)),
  );
}

export function heading(title, about, ...actions) {
  return h("header.heading", h("", h("h1", title), h("p", about)), h(".actions", actions));
}

export function card(title, aside, ...body) {
  return h("section.card", h("header", h("h2", title), h(".actions", aside)), body);
}

export function tile(label, value, note, tone) {
  return h(".tile", { class: tone }, h("span", label), h("b", value), h("small", note));
}

export function empty(symbol, title, about, command) {
  return h(".empty", icon(symbol), h("h3", title), h("p", about), command && h("code.command", command));
}

export function notice(tone, symbol, title, ...body) {
  return h(".notice", { class: tone }, icon(symbol), h(".words", h("strong", title), " ", body));
}

export function failure(error) {
  if (error.status === 404) return empty("search", "Not in the log", prose(error.message));
  return h(
    ".empty.bad",
    { role: "alert" },
    icon("warning"),
    h("h3", "This can't be shown"),
    h("p", prose(error.message)),
  );
}

export function waiting(words = "Loading…") {
  const [stage, done, total] = state.log?.indexing ?? [];
  const about = stage ? `${stage}: ${number(done)} of ${number(total)}. The brake works meanwhile.` : words;
  return h(".empty.waiting", h("span.spinner"), h("p", about));
}

let copied = null;

export function copyable(text) {
  const copy = async ({ currentTarget }) => {
    const say = (words) => (currentTarget.textContent = words);
    copied?.reset();
    const reset = () => (clearTimeout(timer), say("Copy"), (copied = null));
    const timer = setTimeout(reset, COPIED_MS);
    copied = { text, reset, words: "Copied" };
    await navigator.clipboard.writeText(text).catch(() => (copied.words = "Can't copy"));
    say(copied?.words ?? "Copy");
  };
  return h(".copyable", h("code", text), button("small", copy, copied?.text === text ? copied.words : "Copy"));
}

export function facts(...pairs) {
  return h(
    "dl.facts",
    pairs.filter(Boolean).map(([name, value]) => [h("dt", name), h("dd", value)]),
  );
}

export function searchBox(label, value, oninput) {
  const input = h("input", { type: "search", name: "search", placeholder: label, "aria-label": label, value, oninput });
  return h("label.search", icon("search"), input, h("kbd", "/"));
}

export const section = (title, ...body) => h("section", h("h3", title), body);

export const longName = (name) => h("span.tail", { title: name }, h("bdi", name));

/** Radio buttons that look like tabs. `options` is a list of values, each with its label. */
export function choices(label, options, chosen, onChoose) {
  const option = ([value, words]) =>
    h(
      "label",
      h("input", { type: "radio", name: label, value, checked: value === chosen, onchange: () => onChoose(value) }),
      words,
    );
  return h(".segments", { role: "radiogroup", "aria-label": label }, options.map(option));
}

/** `columns` has a class and a title for each. */
export function table(look, columns, rows) {
  const titles = columns.map(([name, title]) => h("th", { class: name }, title));
  const line = ({ key, cells }) =>
    h(
      "tr",
      { "data-key": key },
      cells.map((cell, at) => h("td", { class: columns[at][0] }, cell)),
    );
  return h("table.fixed", { class: look }, h("thead", h("tr", titles)), h("tbody", rows.map(line)));
}
