// Tokens and money over time, and how each limit stood meanwhile.

import { ask, download, latest } from "../api.js";
import { against, bars } from "../chart.js";
import { h, put } from "../dom.js";
import {
  button,
  card,
  choices,
  clock,
  counted,
  empty,
  failure,
  heading,
  link,
  longName,
  notice,
  number,
  pill,
  prose,
  table,
  tile,
  waiting,
} from "../parts.js";
import { setQuery } from "../place.js";

const OPTIONS = {
  period: { "1h": "Hour", "24h": "24 h", "7d": "7 days", "30d": "30 days" },
  by: { agent: "Agent", model: "Model" },
  unit: { usd: "USD", tokens: "Tokens" },
};
const LABELS = { period: "Period", by: "Group by", unit: "Measure" };
const DEFAULTS = { period: "24h", by: "agent", unit: "usd" };

const compact = (count) => count.toLocaleString("en", { notation: "compact", maximumSignificantDigits: 3 });
function dollars(amount) {
  const digits = amount > 0 && amount < 0.1 && { maximumSignificantDigits: 2 };
  return amount.toLocaleString("en", { style: "currency", currency: "USD", ...digits });
}
const FORMATS = {
  usd: (amount) => dollars(amount).replace(/\.00$/, ""),
  tokens: compact,
  calls: (count) => (Number.isInteger(count) ? compact(count) : ""),
};

export function usageView(root, query, signal) {
  const valid = ([key, value]) => [key, Object.hasOwn(OPTIONS[key], query[key]) ? query[key] : value];
  const wanted = Object.fromEntries(Object.entries(DEFAULTS).map(valid));
  const [body, problem, asOf] = [
    h(".stack.usage", waiting("Adding up the log…")),
    h(".stack.notes"),
    h("span.faint.as-of"),
  ];
  const ready = latest(
    () => ask("usage", wanted, signal),
    (got) => {
      body.removeAttribute("aria-busy");
      put(asOf, "As of ", clock(Date.now() / 1000), " ", button("small", load, "Refresh"));
      put(body, got instanceof Error ? h("section.card", failure(got)) : report(got, wanted));
    },
  );

  function load() {
    body.setAttribute("aria-busy", "true");
    ready();
  }

  function control(key) {
    const choose = (value) => ((wanted[key] = value), setQuery(wanted), load());
    return choices(LABELS[key], Object.entries(OPTIONS[key]), wanted[key], choose);
  }

  const save = () =>
    download(`wake-usage-${wanted.period}.csv`, "usage_csv", { period: wanted.period }).then(
      () => put(problem),
      (error) => put(problem, notice("bad", "warning", "Nothing was saved.", prose(error.message))),
    );
  put(
    root,
    heading("Usage", "The tokens and cost of model calls, from the log, in UTC.", button("", save, "Download CSV")),
    h(".filters", Object.keys(OPTIONS).map(control), asOf),
    problem,
    body,
  );
  load();
}

function report(usage, { by, unit }) {
  const { total, series, unpriced, limits, more_limits } = usage;
  const doubts = [
    unpriced.length > 0 &&
      `The cost leaves out ${unpriced.join(", ")}, since no price is known. Add one under [prices].`,
    total.estimated_calls > 0 && `The tokens of ${counted(total.estimated_calls, "call")} are estimates.`,
    total.uncounted_calls > 0 && `The log has no token count for ${counted(total.uncounted_calls, "call")}.`,
  ].filter(Boolean);
  const named = series.map(([name, amounts]) => [name === null ? "The rest" : name || "(none)", amounts]);
  const title = `${unit === "usd" ? "Cost" : "Tokens"} by ${by}`;
  return [
    h(
      ".tiles",
      tile("Cost", dollars(total.usd), unpriced.length ? "of the priced models" : "in USD"),
      tile("Input tokens", compact(total.input_tokens), `${compact(total.cache_read_tokens)} from a cache`),
      tile("Output tokens", compact(total.output_tokens), "with reasoning"),
      tile("Model calls", number(total.calls), "through the gateway"),
    ),
    doubts.length > 0 && notice("warn", "warning", "These totals are not exact.", doubts.join(" ")),
    card(
      title,
      h("span.faint", `in each ${usage.step < 3600 ? `${usage.step / 60} min` : `${usage.step / 3600} h`}`),
      total.calls
        ? [h(".padded", bars(usage, named, FORMATS[unit], title)), totals(usage, by)]
        : empty("usage", "No model call in this period", "Calls through a model route are counted here."),
    ),
    card(
      "Limits",
      h("span.key.faint", h("i.allowed"), "the limit"),
      limits.length
        ? h(
            ".limits",
            limits.map((each) => limit(usage, each)),
          )
        : empty("usage", "No limit is set", "A [[limits]] table in wake.toml caps an agent's tokens, cost or calls."),
      more_limits > 0 && h("p.more", `The ${limits.length} fullest of ${number(limits.length + more_limits)}.`),
    ),
  ];
}

function totals({ rows, more_rows, series }, by) {
  const columns = [
    ["who", OPTIONS.by[by]],
    ["figure wide", "Calls"],
    ["figure", "Input"],
    ["figure wide", "Cached"],
    ["figure", "Output"],
    ["figure", "Cost"],
  ];
  const line = ([name, sums], at) => {
    const label = longName(name || "(none)");
    const swatch = h("i.swatch", { class: `series-${Math.min(at, series.length - 1)}` });
    const cost =
      sums.unpriced && !sums.usd ? h("span.faint", "no price") : `${dollars(sums.usd)}${sums.unpriced ? "+" : ""}`;
    const tokens = [sums.input_tokens, sums.cache_read_tokens, sums.output_tokens].map((count) =>
      h("span", { title: number(count) }, compact(count)),
    );
    const who = by === "agent" ? h("a", { href: link("events", { agent: name, kind: "model_call" }) }, label) : label;
    return { key: name, cells: [h(".named", swatch, who), number(sums.calls), ...tokens, cost] };
  };
  return [
    table("totals", columns, rows.map(line)),
    more_rows > 0 && h("p.more", `The CSV has ${number(more_rows)} more.`),
  ];
}

function limit(time, { id, name, unit, allowed, per, used, peaks, is_partial }) {
  const format = FORMATS[unit];
  const most = `${format(allowed)}${unit === "usd" ? "" : ` ${allowed === 1 ? unit.slice(0, -1) : unit}`}`;
  const tone = used >= allowed ? "bad" : used >= 0.8 * allowed ? "warn" : "info";
  return h(
    "article.limit",
    { class: tone, "data-key": `${id} ${name}` },
    h(
      "header",
      h(
        ".named",
        h("a", { href: link("rules", { open: `limit:${id}` }) }, h("h3", id)),
        name ? longName(name) : "each agent",
      ),
      pill(tone, `${format(used)} of ${most} in ${per}`),
    ),
    against(time, peaks, allowed, format, `${id}: ${format(used)} of ${most}`),
    is_partial && h("p.faint", "It names paths that the log doesn't show, so calls may be missing here."),
  );
}
