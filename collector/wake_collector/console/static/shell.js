// What surrounds every view: the way to the others, the health of each part, and whatever is wrong.

import { state } from "./api.js";
import { h } from "./dom.js";
import { icon } from "./icons.js";
import { confirmHalt } from "./orders.js";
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

function gatewayLight() {
  if (!state.brake) return ["", "unknown"];
  return isGatewayDown()
    ? ["bad", "down"]
    : state.brake.gateway.value.healthy
      ? ["good", "healthy"]
      : ["warn", "unhealthy"];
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
      prose("what you see may be stale, and halts stand as they were. Run `wake ui` for a new link"),
    );
  }
  const log = verdict();
  return [
    log.tone === "bad" &&
      notice("bad", "damaged", `${log.title}.`, h("a", { href: link("log") }, "See what was found")),
    brake && healthBanner(brake),
    brake?.halts.value?.some((halt) => halt.fleet) &&
      notice("bad", "brake", "The whole fleet is halted.", h("a", { href: link("brake") }, "See the halt")),
  ];
}

function healthBanner({ gateway, collector }) {
  if (isGatewayDown()) {
    return notice("bad", "warning", "The gateway can't be reached, so you can't halt or lift here.", problems(gateway));
  }
  if (!collector.value?.healthy) {
    return notice("warn", "warning", "The collector is down, so new events are not shown.", problems(collector));
  }
  return !gateway.value.healthy && notice("warn", "warning", "The gateway is not healthy.", problems(gateway));
}

function switchTheme() {
  const { dataset } = document.documentElement;
  const isDark = dataset.theme ? dataset.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  localStorage.setItem("theme", (dataset.theme = isDark ? "light" : "dark"));
}
