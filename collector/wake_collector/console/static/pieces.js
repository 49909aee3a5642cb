// Pieces that Fleet, Approvals, Rules, Usage and a conversation share.

import { h } from "./dom.js";
import { textView } from "./text.js";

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

/** A call's arguments by name. Those in `judged` are marked. */
export function argumentList(named, judged = []) {
  if (!named.length) return h("p.faint", "No arguments");
  const marks = (text) => {
    const value = judged.find((each) => each && text.includes(each));
    return value ? [[text.indexOf(value), text.indexOf(value) + value.length]] : [];
  };
  return h(
    "dl.arguments",
    named.map(([name, text]) => [
      h("dt", name.length > 200 ? textView(name) : name),
      h("dd", text === "" ? h("span.faint", "empty") : textView(text, marks(text))),
    ]),
  );
}

/** Asks again whenever it is called, and drops any answer that a later question has overtaken. */
export function latest(question, onAnswer) {
  let turn = 0;
  return async () => {
    const mine = ++turn;
    const answer = await question().catch((error) => error);
    if (mine === turn) onAnswer(answer);
  };
}
