// Builds the page. Every string becomes a text node or an attribute's value, and never markup.

const SVG = "http://www.w3.org/2000/svg";
// Characters that hide text or reorder it, which is how an instruction gets past a person who reads it.
// One variation selector after an emoji is how that emoji is written.
const UNSEEN = /(?![\n\t]|\r\n|(?<=\p{Extended_Pictographic})\ufe0f)[\p{Cc}\p{Cf}\p{Cs}\p{Zl}\p{Zp}\p{DI}\u2800]/gu;

export function visible(text) {
  return String(text).replace(UNSEEN, (each) => `\\u{${each.codePointAt(0).toString(16)}}`);
}

/** h("a.big.red", { href }, "text", [more]). The attributes may be left out, and so is any false or null. */
export function h(name, ...rest) {
  const [tag, ...classes] = name.split(".");
  return fill(document.createElement(tag || "div"), classes, rest);
}

export function svg(name, ...rest) {
  const [tag, ...classes] = name.split(".");
  return fill(document.createElementNS(SVG, tag), classes, rest);
}

function fill(element, classes, rest) {
  const { class: more, ...attributes } = rest[0]?.constructor === Object ? rest.shift() : {};
  const names = [...classes, more].flat().filter(Boolean).join(" ");
  if (names) element.setAttribute("class", names);
  for (const [key, value] of Object.entries(attributes)) {
    if (key.startsWith("on")) element[key] = value;
    else if (isShown(value)) element.setAttribute(key, value === true ? "" : key === "title" ? visible(value) : value);
  }
  for (const child of nodes(rest)) element.append(child);
  return element;
}

const isShown = (value) => value !== false && value !== null && value !== undefined;

function nodes(children) {
  const shown = children.flat(Infinity).filter((each) => isShown(each) && each !== "");
  return shown.map((each) => (each instanceof Node ? each : new Text(visible(each))));
}

export function put(parent, ...children) {
  keepingFocus(parent, () => parent.replaceChildren(...nodes(children)));
}

/** Like `put`, but it alters what is there, so that focus, a selection and a click under way outlast an update. */
export function patch(parent, ...children) {
  keepingFocus(parent, () => {
    // An element with another key stands for another thing, and must not inherit a click meant for the old one.
    const kindOf = (node) => `${node.nodeName} ${node.dataset?.key}`;
    const spare = Map.groupBy([...parent.childNodes].reverse(), kindOf);
    const pairs = nodes(children).map((fresh) => [spare.get(kindOf(fresh))?.pop(), fresh]);
    for (const node of [...spare.values()].flat()) node.remove();
    let next = parent.firstChild;
    for (const [old, fresh] of pairs) {
      if (old === next) next = next.nextSibling;
      else parent.insertBefore(old ?? fresh, next);
      if (old && old !== fresh) alter(old, fresh);
    }
  });
}

/** If `change` takes the focused element away, the keyboard goes on from `parent`, and not from the top of the page. */
function keepingFocus(parent, change) {
  const focused = parent.contains(document.activeElement) && document.activeElement;
  change();
  if (focused && document.activeElement === document.body) focusNear(focused.isConnected ? focused : parent);
}

export function focusNear(element) {
  if (element.tabIndex < 0) element.tabIndex = -1;
  element.focus({ preventScroll: true });
}

/** A finger leaves `:hover` behind, and points at nothing. */
export const isPointedAt = (element) => element.matches(":hover") && !matchMedia("(pointer: coarse)").matches;

// The browser and `focusNear` set these, so an update leaves them.
const UNPATCHED = new Set(["open", "tabindex"]);

function alter(old, fresh) {
  if (old instanceof Text) return old.data === fresh.data || (old.data = fresh.data);
  for (const name of old.getAttributeNames()) {
    if (!fresh.hasAttribute(name) && !UNPATCHED.has(name)) old.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  old.onclick = fresh.onclick;
  patch(old, [...fresh.childNodes]);
}
