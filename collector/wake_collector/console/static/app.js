// Starts the page, and shows the view that the address names.

import { changes, onState, redeem, state, watch } from "./api.js";
import { h, isPointedAt, patch, put } from "./dom.js";
import { empty, link } from "./parts.js";
import { keepPlace } from "./place.js";
import { banners, sidebar, tabTitle } from "./shell.js";
import { LISTED, VIEWS } from "./views.js";

const main = document.querySelector("main");
let leaving = new AbortController();
let isLocked = false;

async function show() {
  leaving.abort();
  const { signal } = (leaving = new AbortController());
  const [, named, search] = location.hash.match(/^#\/(\w+)\??(.*)$/) ?? [];
  const view = VIEWS.find((each) => each.name === named) ?? VIEWS[0];
  const { ticket, ...query } = Object.fromEntries(new URLSearchParams(search));
  if (ticket) {
    history.replaceState(null, "", link(view.name, query));
    await redeem(ticket).catch(() => {});
    changes.dispatchEvent(new Event("order"));
  }
  if (signal.aborted) return;
  const section = LISTED.find((each) => each.name === (view.under ?? view.name));
  document.body.classList.toggle("locked", isLocked);
  onState(() => {
    document.title = tabTitle(section);
    patch(document.querySelector("#side"), sidebar(section));
    drawBanners();
  }, signal);
  const root = h(".view");
  put(main, root);
  keepPlace(root, signal);
  if (isLocked) put(root, locked());
  else view.show(root, query, signal);
}

/** A banner pushes the view down. It scrolls by as much, to keep a button under the pointer. */
function drawBanners() {
  const pointed = main.querySelector(".view .button:hover");
  const top = pointed && isPointedAt(pointed) ? pointed.getBoundingClientRect().top : null;
  patch(document.querySelector("#banners"), banners());
  const moved = top === null ? 0 : pointed.getBoundingClientRect().top - top;
  if (!moved) return;
  // A short view has no room to scroll.
  pointed.closest(".view").style.minHeight = `${main.scrollTop + moved + main.clientHeight}px`;
  main.scrollTop += moved;
}

function locked() {
  const about =
    "A link works once, and only for the launch that printed it. Open the latest one in the terminal, or start again.";
  return empty("lock", "This browser needs a link", about, "wake ui");
}

function onKey(event) {
  if (event.key === "Escape" && event.target.matches("input[type=search]") && !event.target.value) main.focus();
  if (event.ctrlKey || event.metaKey || event.altKey || event.target.closest("input, textarea, select, dialog")) return;
  const view = LISTED[event.key - 1];
  if (view) {
    location.hash = link(view.name);
  } else if (event.key === "/") {
    event.preventDefault();
    const search = main.querySelector("input[type=search]");
    if (search) search.focus();
    else location.hash = link("events", { focus: 1 });
  } else if (event.key === "j" || event.key === "k") {
    step(event.key === "j" ? 1 : -1);
  } else if (["ArrowDown", "ArrowUp"].includes(event.key) && event.target.matches("a.row, a.agent, .node")) {
    event.preventDefault();
    step(event.key === "ArrowDown" ? 1 : -1);
  }
}

/** Moves through the rows of a list or the boxes of a graph. Above the first row is the search box. */
function step(by) {
  const isInGraph = main.querySelector(".node") && !document.activeElement.matches("a.row");
  const stops = [...main.querySelectorAll(isInGraph ? ".node" : "a.row, a.agent")];
  const chosen = main.querySelector(".node[aria-pressed=true], a.row[aria-current]");
  const at = stops.indexOf(stops.find((stop) => stop === document.activeElement) ?? chosen);
  ((at === 0 && by < 0 && main.querySelector("input[type=search]")) || stops[Math.max(at + by, 0)])?.focus();
}

document.documentElement.dataset.theme = localStorage.getItem("theme") ?? "";
addEventListener("keydown", onKey);
addEventListener("hashchange", () => {
  main.focus();
  show();
});
changes.addEventListener("state", () => {
  if (isLocked === (state.link === "locked")) return;
  isLocked = !isLocked;
  show();
});
await show();
watch(VIEWS.flatMap((view) => view.watches ?? []));
