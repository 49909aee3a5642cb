// Keeps the operator's place in a view through a reload, and through Back and Forward.
// What a link should share goes in the address. The rest goes in the browser's history entry.

import { parameters } from "./api.js";

const SETTLE_MS = 150;
const main = document.querySelector("main");

/** Puts a view's filters and choices in its address, without drawing it again or adding to the history. */
export function setQuery(query) {
  const address = `${location.hash.split("?")[0] || "#/fleet"}?${parameters(query)}`;
  history.replaceState(history.state, "", address.replace(/\?$/, ""));
}

export const remembered = () => history.state ?? {};
export const remember = (notes) => history.replaceState({ ...history.state, ...notes }, "");

/** Returns to where this entry was left, as its content arrives. Give rows a `data-key`, and it follows them. */
export function keepPlace(root, signal) {
  const { place, visit = Math.random() } = remembered();
  const keyed = (key) => key && root.querySelector(`[data-key="${CSS.escape(key)}"]`);
  const offsetOf = (row) => row.getBoundingClientRect().top - main.getBoundingClientRect().top;
  let [timer, isReturning] = [0, Boolean(place)];

  function save() {
    if (isReturning || signal.aborted || remembered().visit !== visit) return;
    const row = main.scrollTop ? [...root.querySelectorAll("[data-key]")].find((each) => offsetOf(each) >= 0) : null;
    const focused = root.querySelector("[data-key]:focus-visible")?.dataset.key;
    remember({ place: { top: main.scrollTop, key: row?.dataset.key, offset: row && offsetOf(row), focused } });
  }

  function restore() {
    if (!isReturning) return;
    const row = keyed(place.key);
    main.scrollTop = row ? main.scrollTop + offsetOf(row) - place.offset : place.top;
    keyed(place.focused)?.focus({ preventScroll: true });
    if (row && Math.abs(offsetOf(row) - place.offset) < 1 && root.querySelector(".waiting") === null)
      isReturning = false;
  }

  remember({ visit });
  main.scrollTop = 0;
  const growth = new ResizeObserver(restore);
  growth.observe(root);
  signal.addEventListener("abort", () => growth.disconnect());
  const listen = (target, types, listener) =>
    types.forEach((type) => target.addEventListener(type, listener, { signal, capture: true, passive: true }));
  listen(window, ["wheel", "pointerdown", "keydown"], () => (isReturning = false));
  listen(window, ["click", "beforeunload"], save);
  listen(main, ["scroll", "focusin"], () => (clearTimeout(timer), (timer = setTimeout(save, SETTLE_MS))));
}
