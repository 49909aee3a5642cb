import { h } from "./dom.js";
import { textView } from "./text.js";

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
