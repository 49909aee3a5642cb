// Starts the page, and shows the view that the address names.

import { changes, onState, redeem, state, watch } from "./api.js";
import { h, patch, put } from "./dom.js";
import { empty, link } from "./parts.js";
import { banners, sidebar, VIEWS } from "./shell.js";
import { brakeView } from "./views/brake.js";
import { eventsView } from "./views/events.js";
import { findingsView } from "./views/findings.js";
import { fleetView } from "./views/fleet.js";
import { logView } from "./views/log.js";
import { traceView } from "./views/trace.js";

const ROUTES = new Map([
  ["fleet", fleetView],
  ["events", eventsView],
  ["event", traceView("why")],
  ["blast", traceView("blast")],
  ["origin", traceView("origin")],
  ["brake", brakeView],
  ["findings", findingsView],
  ["log", logView],
]);

const main = document.querySelector("main");
let leaving = new AbortController();
let isLocked = false;

async function show() {
  leaving.abort();
  const { signal } = (leaving = new AbortController());
  const [, named, search] = location.hash.match(/^#\/(\w+)\??(.*)$/) ?? [];
  const name = ROUTES.has(named) ? named : "fleet";
  const { ticket, ...query } = Object.fromEntries(new URLSearchParams(search));
  if (ticket) {
    history.replaceState(null, "", link(name, query));
    await redeem(ticket).catch(() => {});
    changes.dispatchEvent(new Event("order"));
  }
  const section = Object.hasOwn(VIEWS, name) ? name : "events";
  document.title = `${VIEWS[section]} · Wake`;
  document.body.classList.toggle("locked", isLocked);
  onState(() => {
    patch(document.querySelector("#side"), sidebar(section));
    patch(document.querySelector("#banners"), banners());
  }, signal);
  const root = h(".view");
  put(main, root);
  if (isLocked) put(root, locked());
  else ROUTES.get(name)(root, query, signal);
}

function locked() {
  const about =
    "A link works once, and only for the launch that printed it. Open the latest one in the terminal, or start again.";
  return empty("lock", "This browser needs a link", about, "wake ui");
}

function onKey(event) {
  if (event.ctrlKey || event.metaKey || event.altKey || event.target.closest("input, select, dialog")) return;
  const view = Object.keys(VIEWS)[event.key - 1];
  if (view) {
    location.hash = link(view);
  } else if (event.key === "/") {
    event.preventDefault();
    const search = main.querySelector("input[type=search]");
    if (search) search.focus();
    else location.hash = link("events", { focus: 1 });
  } else if (event.key === "j" || event.key === "k") {
    const stops = [...main.querySelectorAll(main.querySelector(".node") ? ".node" : "a.row")];
    stops[Math.max(stops.indexOf(document.activeElement) + (event.key === "j" ? 1 : -1), 0)]?.focus();
  }
}

document.documentElement.dataset.theme = localStorage.getItem("theme") ?? "";
addEventListener("keydown", onKey);
addEventListener("hashchange", () => {
  main.focus();
  main.scrollTo(0, 0);
  show();
});
changes.addEventListener("state", () => {
  if (isLocked === (state.link === "locked")) return;
  isLocked = !isLocked;
  show();
});
await show();
watch();
