// What surrounds every view: the way to the others, the health of each part, and whatever is wrong.

import { state } from "./api.js";
import { h } from "./dom.js";
import { icon } from "./icons.js";
import { confirmHalt, isUnconfirmed } from "./orders.js";
import { button, link, notice, number, prose } from "./parts.js";
import { LISTED } from "./views.js";
import { verdict } from "./views/log.js";

export function tabTitle(current) {
  const urgent = LISTED.reduce((sum, view) => sum + ((view.isUrgent && view.count()) || 0), 0);
  return `${urgent ? `(${number(urgent)}) ` : ""}${current.title} · Wake`;
}

export function sidebar(current) {
  const entries = LISTED.map(({ name, title, count, tone }, at) =>
    h(
      "a",
      {
        href: link(name),
        "aria-current": name === current.name && "page",
        "aria-keyshortcuts": at + 1,
        title: `${title} (${at + 1})`,
      },
      icon(name),
      h("span.title", title),
      count?.() > 0 && h("span.count", { class: tone }, number(count())),
    ),
  );
  const { tone, word } = verdict();
  return [
    h("a.brand", { href: link("fleet") }, h("img", { src: "/icon.svg", alt: "" }), "Wake"),
    h("nav", { "aria-label": "Views" }, entries),
    h(
      ".health",
      light("Gateway", ...gatewayLight()),
      light("Collector", ...collectorLight()),
      light("Log", tone, word),
    ),
    h(
      ".tools",
      button("danger", () => confirmHalt(), icon("brake"), "Halt…"),
      h(
        "button.button.square",
        { onclick: switchTheme, "aria-label": "Switch theme", title: "Switch theme" },
        icon("theme"),
      ),
    ),
  ];
}

const light = (name, tone, word) => h(".light", h("i.dot", { class: tone }), name, h("span", { class: tone }, word));
const isGatewayDown = () => !state.brake.gateway.value?.url;
const problems = (answer) => prose(answer.problem ?? answer.value.problems.join("; "));

/** The gateway answers, but can't read the state that says what may pass. */
const isStateLost = () => !state.brake.gateway.value.healthy && Boolean(state.brake.halts.problem);

function gatewayLight() {
  if (!state.brake) return ["", "unknown"];
  if (isGatewayDown()) return ["bad", "down"];
  return state.brake.gateway.value.healthy ? ["good", "healthy"] : [isStateLost() ? "bad" : "warn", "unhealthy"];
}

function collectorLight() {
  if (!state.brake) return ["", "unknown"];
  return state.brake.collector.value?.healthy ? ["good", "healthy"] : ["bad", "down"];
}

export function banners() {
  const { brake } = state;
  if (state.link === "closed") {
    return notice(
      "bad",
      "warning",
      "The console is closed.",
      prose("What you see may be stale, and halts stand as they were. Run `wake ui` for a new link."),
    );
  }
  const log = verdict();
  const seeLog = h("a", { href: link("log") }, "See what was found");
  const all = [
    (log.tone === "bad" || log.tone === "warn") && [log.tone, "damaged", `${log.title}.`, seeLog],
    brake && gatewayBanner(brake),
    brake && fleetBanner(brake.halts.value?.filter((halt) => halt.fleet) ?? []),
    brake &&
      !brake.collector.value?.healthy && [
        "warn",
        "warning",
        "The collector is down, so new events are not shown:",
        problems(brake.collector),
      ],
  ].filter(Boolean);
  return ["bad", "warn"].flatMap((worst) => all.filter(([tone]) => tone === worst)).map((each) => notice(...each));
}

function gatewayBanner({ gateway }) {
  if (isGatewayDown()) {
    return ["bad", "warning", "The gateway can't be reached, so you can't halt or lift here:", problems(gateway)];
  }
  if (isStateLost()) return ["bad", "warning", "The gateway can't read the brake's state:", problems(gateway)];
  return !gateway.value.healthy && ["warn", "warning", "The gateway is not healthy:", problems(gateway)];
}

function fleetBanner(halts) {
  const title = halts.every(isUnconfirmed)
    ? "The halt of the whole fleet is NOT confirmed."
    : "The whole fleet is halted.";
  return halts.length > 0 && ["bad", "brake", title, h("a", { href: link("brake") }, "See the halt")];
}

function switchTheme() {
  const { dataset } = document.documentElement;
  const isDark = dataset.theme ? dataset.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  localStorage.setItem("theme", (dataset.theme = isDark ? "light" : "dark"));
}
