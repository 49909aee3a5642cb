// Charts over time. The marks stretch to fit, and the labels are ordinary text, so they stay readable at any width.

import { h, svg, visible } from "./dom.js";
import { moment } from "./parts.js";

const HEIGHT = 100;
const TIMES = 4;

/** The smallest round number that is at least `most`, and that halves into round numbers. */
function ceiling(most) {
  const power = 10 ** Math.floor(Math.log10(most || 1));
  return power * [1, 2, 4, 6, 8, 10].find((each) => each * power >= most);
}

const when = ({ start, step }, at) => moment(start + at * step).slice(0, 16);

function frame(time, steps, top, format, label, marks) {
  const days = (steps * time.step) / 86400;
  const tick = (at) => when(time, at).slice(...(days > 1 ? [5, days > 7 ? 10 : 16] : [11]));
  const times = Array.from({ length: TIMES }, (_, at) => h("span", tick((at * steps) / TIMES)));
  const box = { viewBox: `0 0 ${steps} ${HEIGHT}`, preserveAspectRatio: "none", role: "img", "aria-label": label };
  return h(
    ".chart",
    h(
      ".amounts",
      [top, top / 2, 0].map((each) => h("span", format(each))),
    ),
    svg("svg", box, svg("path.grid", { d: `M0 0H${steps}M0 ${HEIGHT / 2}H${steps}M0 ${HEIGHT}H${steps}` }), marks),
    h(".times", times),
  );
}

/** Stacked bars. `series` has a name and the amounts of each. */
export function bars(time, series, format, label) {
  const totals = series[0][1].map((_, at) => series.reduce((sum, [, amounts]) => sum + amounts[at], 0));
  const top = ceiling(Math.max(...totals));
  const stacks = totals.map((total, at) => {
    let y = HEIGHT;
    const parts = series.map(([, amounts], place) => {
      const height = (amounts[at] / top) * HEIGHT;
      return (
        height > 0 && svg("rect", { class: `series-${place}`, x: at + 0.12, y: (y -= height), width: 0.76, height })
      );
    });
    const lines = series.filter(([, amounts]) => amounts[at]).map(([name, all]) => `${name}: ${format(all[at])}`);
    const words = [`${when(time, at)} UTC: ${format(total)}`, ...lines].map(visible).join("\n");
    return svg("g.bar", svg("title", words), svg("rect.column", { x: at, y: 0, width: 1, height: HEIGHT }), parts);
  });
  return frame(time, totals.length, top, format, label, stacks);
}

/** A count as a filled line, under a dashed line for the most that is allowed. */
export function against(time, amounts, allowed, format, label) {
  const top = ceiling(Math.max(allowed, ...amounts));
  const y = (amount) => HEIGHT - (amount / top) * HEIGHT;
  const line = amounts.map((amount, at) => `V${y(amount)}H${at + 1}`).join("");
  return frame(time, amounts.length, top, format, label, [
    svg("path.area", { d: `M0 ${HEIGHT}${line}V${HEIGHT}z` }),
    svg("path.line", { d: `M0 ${y(amounts[0])}${line}` }),
    svg("path.allowed", { d: `M0 ${y(allowed)}H${amounts.length}` }),
  ]);
}
