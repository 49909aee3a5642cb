import { ask, onState, repeat, state } from "../api.js";
import { h, isPointedAt, patch, put } from "../dom.js";
import { filterForm } from "../filters.js";
import { icon } from "../icons.js";
import { button, empty, eventRow, failure, heading, link, number, shortRef, waiting } from "../parts.js";
import { remember, remembered, setQuery } from "../place.js";

const PAGE = 100;
const TYPING_MS = 200;

export function eventsView(root, { focus, ...wanted }, signal) {
  const [rows, pages, live, trace] = [h(".rows"), h(".pages"), h("span.live"), h("span")];
  const main = root.parentElement;
  const { place, newest } = remembered();
  let [typing, unseen, isPaused] = [0, 0, Boolean(remembered().isPaused)];
  let loaded;

  function change(more) {
    if (signal.aborted) return;
    wanted = { ...wanted, before: null, ...more };
    setQuery(wanted);
    drawControls();
    loaded = list.reload();
  }

  function applyForm() {
    clearTimeout(typing);
    typing = 0;
    change({ invalid: null, ...Object.fromEntries(new FormData(form)) });
  }

  function oninput() {
    clearTimeout(typing);
    typing = setTimeout(applyForm, TYPING_MS);
  }

  async function onSearchKey(event) {
    if (!["Enter", "ArrowDown"].includes(event.key) || event.isComposing) return;
    event.preventDefault();
    if (typing) applyForm();
    await loaded;
    const found = rows.querySelectorAll("a.row");
    found[0]?.focus();
    if (event.key === "Enter" && found.length === 1) found[0].click();
  }

  function drawControls() {
    const isLive = !isPaused && !wanted.before && !unseen;
    const toggle = () => {
      remember({ isPaused: (isPaused = isLive) });
      if (isLive) return drawControls();
      main.scrollTo(0, 0);
      change({});
    };
    const words = isLive ? "Live" : unseen ? `Paused, ${number(unseen)}${unseen < PAGE ? "" : "+"} new` : "Paused";
    live.classList.toggle("floating", unseen > 0 && main.scrollTop > 0);
    patch(live, button("", toggle, h("i.dot", { class: isLive && "good pulse" }), words));
    patch(
      trace,
      wanted.trace && button("", () => change({ trace: null }), `Trace ${shortRef(wanted.trace)}`, icon("close")),
    );
  }

  function onRows(found) {
    remember({ newest: found[0]?.index });
    patch(
      pages,
      wanted.before && h("a.button", { href: link("events", { ...wanted, before: null }) }, "Newest"),
      found.length >= PAGE &&
        h("a.button", { href: link("events", { ...wanted, before: found.at(-1).index }) }, "Older"),
    );
  }

  function nothing() {
    if (!Object.values(wanted).some(Boolean)) {
      return empty(
        "events",
        "No events yet",
        "Each call through the gateway appears here as it is logged. To see a fleet at work, try the demo.",
        "wake demo --ui",
      );
    }
    return empty("search", "No event matches", [
      "A search compares letters and digits, whatever their case and spacing. ",
      h("a", { href: link("events") }, "Clear the filters"),
    ]);
  }

  const form = filterForm(wanted, oninput, trace, signal);
  form.elements.search.onkeydown = onSearchKey;
  put(
    root,
    heading("Events", "Newest first, in UTC. Open one to see why it happened.", live),
    form,
    h("section.card", rows),
    pages,
  );
  const wasHeld = isPaused || place?.top > 0 || place?.focused;
  const list = liveList(rows, () => ({ ...wanted, limit: PAGE }), {
    signal,
    nothing,
    onRows,
    onUnseen: (count) => ((unseen = count), drawControls()),
    isPaused: () => isPaused || main.scrollTop > 0,
    startBefore: wasHeld && newest + 1,
  });
  drawControls();
  main.addEventListener("scroll", drawControls, { signal });
  if (focus) form.elements.search.focus();
}

/**
 * Keeps `parent` filled with the events that `query()` selects. It asks again only once the log has grown.
 * No row moves from under the pointer or the keyboard: meanwhile `onUnseen` is told how many wait.
 */
export function liveList(parent, query, { signal, nothing, onRows, onUnseen, shown, isPaused, startBefore }) {
  let [size, turn, newest, isLoaded, waitingRows] = [null, 0, null, false, null];
  const isHeld = () =>
    newest !== null && (isPaused?.() || isPointedAt(parent) || parent.querySelector(":focus-visible"));

  async function load({ isAsked, before }) {
    const [mine, sizeNow, wanted] = [++turn, state.log?.size ?? null, query()];
    parent.ariaBusy = isAsked ? "true" : null;
    const rows = await ask("events", before ? { ...wanted, before } : wanted, signal).catch((error) => error);
    if (mine !== turn || signal.aborted) return;
    parent.ariaBusy = null;
    size = rows instanceof Error || before ? null : sizeNow;
    if (isAsked || rows instanceof Error || !isHeld()) return draw(rows);
    waitingRows = rows;
    onUnseen?.(rows.filter((row) => row.index > newest).length);
  }

  function draw(rows) {
    [isLoaded, waitingRows, newest] = [true, null, rows.length ? Math.max(...rows.map((row) => row.index)) : null];
    onUnseen?.(0);
    if (rows instanceof Error) return patch(parent, failure(rows));
    const mark = query().search;
    patch(parent, rows.length ? rows.slice(0, shown).map((row) => eventRow(row, { mark })) : nothing());
    onRows(rows);
  }

  function step() {
    if (parent.ariaBusy) return;
    if (!isLoaded && !query().before) return load({ before: startBefore });
    if (size === null || size !== state.log?.size) return load({});
    if (waitingRows && !isHeld()) draw(waitingRows);
  }

  onState(() => isLoaded || patch(parent, waiting()), signal);
  repeat(step, signal);
  return { reload: () => load({ isAsked: true }) };
}
