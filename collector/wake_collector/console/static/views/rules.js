// Each rule, limit and breaker with what it has done, under the tools that wait for review.

import { ask, latest, repeat } from "../api.js";
import { h, patch, put } from "../dom.js";
import { icon } from "../icons.js";
import {
  ago,
  button,
  card,
  choices,
  counted,
  empty,
  eventRow,
  failure,
  heading,
  notice,
  number,
  pill,
  prose,
  waiting,
} from "../parts.js";
import { setQuery } from "../place.js";
import { changedTools } from "./tools.js";

const PERIODS = [
  ["24", "24 h"],
  ["168", "7 days"],
  ["720", "30 days"],
  ["all", "All"],
];
const OUTCOMES = {
  refused: ["bad", "refused"],
  asked: ["warn", "asked about"],
  reported: ["info", "would have fired"],
  tripped: ["bad", "tripped"],
};
const ICONS = { rule: "rules", "flow rule": "origin", limit: "usage", breaker: "brake" };

export function rulesView(root, query, signal) {
  let period = PERIODS.some(([value]) => value === query.period) ? query.period : "168";
  let open = query.open && { cause: query.open };
  let [policies, tallies, trial] = [null, null, null];
  const hours = () => (period === "all" ? null : period);
  const [list, notes, tools] = [h(""), h(".stack.notes"), h("")];
  const tryThem = button("small", runTrial, "Try on the log");
  tryThem.title = "Runs wake.toml's rules over this period's calls, as wake rules test does";
  put(
    root,
    heading("Rules", "What each rule, limit and breaker has done.", choices("Period", PERIODS, period, choosePeriod)),
    tools,
    notes,
    card("Rules and limits", tryThem, list),
  );

  const loadPolicies = latest(
    () => ask("policies", {}, signal),
    (got) => ((policies = got), draw()),
  );
  const loadTallies = latest(
    () => ask("firings", { hours: hours() }, signal),
    (got) => ((tallies = got instanceof Error ? { problem: got.message } : got), draw()),
  );

  function choosePeriod(value) {
    [period, tallies, trial] = [value, null, null];
    show(open?.tried ? null : open && { cause: open.cause });
    loadTallies();
  }

  async function runTrial() {
    const asked = period;
    tryThem.disabled = true;
    put(tryThem, h("span.spinner"), "Trying…");
    const got = await ask("trial", { hours: hours() }, signal).catch((error) => error);
    tryThem.disabled = false;
    put(tryThem, "Try on the log");
    if (asked === period) trial = got;
    show(open?.tried ? null : open);
  }

  /** Lists the events of one rule, or of none. */
  function show(wanted) {
    if (signal.aborted) return;
    open = wanted;
    setQuery({ period, open: !open?.tried && open?.cause });
    if (open && !open.rows) loadEvents(open);
    draw();
  }

  async function loadEvents(opened) {
    const { cause, tried, before } = opened;
    const got = await ask("fired", { cause, tried, before, hours: hours() }, signal).catch((error) => error);
    if (got instanceof Error) opened.error = got;
    else Object.assign(opened, { rows: [...(opened.rows ?? []), ...got.rows], before: got.before });
    draw();
  }

  function count(cause, tried, tone, times, words) {
    const isOpen = open?.cause === cause && Boolean(open.tried) === tried;
    const onclick = () => show(isOpen ? null : { cause, tried });
    return h(
      "button.tally",
      { class: tone, "aria-expanded": String(isOpen), onclick },
      h("b", number(times)),
      " ",
      words,
    );
  }

  function counts({ cause, kind }) {
    if (!tallies || tallies.problem) return h("span.faint", tallies ? "unknown" : "counting…");
    const tally = tallies.value?.[cause];
    const would = trial?.fired?.[cause];
    return [
      tally
        ? Object.entries(tally.counts).map(([name, times]) =>
            count(cause, false, OUTCOMES[name][0], times, OUTCOMES[name][1]),
          )
        : h("span.faint", "Not fired"),
      trial?.fired &&
        kind.endsWith("rule") &&
        (would ? count(cause, true, "", would, "in the trial") : h("span.faint", "0 in the trial")),
      tally && h("small.faint", "last ", ago(tally.last)),
    ];
  }

  function item(policy) {
    const { id, kind, cause, action, report_only, terms } = policy;
    const { message, ...rest } = terms;
    return h(
      "article.policy",
      { "data-key": cause },
      h(
        ".order",
        h("span.badge", icon(ICONS[kind])),
        h(
          ".words",
          h(
            ".chips",
            h("h3", id),
            h("span.faint", `${kind} that ${action}`),
            report_only && pill("info", "report only"),
          ),
          message && h("p", message),
          h(
            "p.byline",
            Object.entries(rest).map(([key, text]) => h("span", key, " ", h("code", text))),
          ),
        ),
        h(".tallies", counts(policy)),
      ),
      open?.cause === cause && h(".rows.fired", firedRows(open)),
    );
  }

  function firedRows(opened) {
    if (opened.error) return failure(opened.error);
    if (!opened.rows) return waiting();
    if (!opened.rows.length) return h("p.more", "The log has no event of it in this period.");
    const older = ({ currentTarget }) => ((currentTarget.disabled = true), loadEvents(opened));
    return [opened.rows.map((row) => eventRow(row)), opened.before && h("p.more", button("small", older, "Older"))];
  }

  function draw() {
    patch(
      notes,
      policies?.problem &&
        notice("warn", "warning", "These are wake.toml's, and may not be in force.", prose(policies.problem)),
      tallies?.problem &&
        notice("bad", "warning", "The log can't be read, so the counts are unknown.", prose(tallies.problem)),
      trial instanceof Error && notice("bad", "warning", "The trial failed.", prose(trial.message)),
      trial?.fired &&
        notice(
          "info",
          "check",
          `Tried wake.toml's rules on ${counted(trial.calls, "call")}.`,
          trial.unjudged > 0 && `The log lacks what they need of ${number(trial.unjudged)}. `,
          unloaded(trial, policies),
        ),
    );
    if (!policies || policies instanceof Error) return patch(list, policies ? failure(policies) : waiting());
    const none = empty(
      "rules",
      "No rule, limit or breaker",
      "Wake can draft rules from the calls in the log.",
      "wake rules suggest",
    );
    patch(list, policies.policies.length ? policies.policies.map(item) : none);
  }

  changedTools(tools, signal);
  repeat(loadPolicies, signal);
  repeat(loadTallies, signal);
  show(open);
}

/** What the trial found of rules that are written, and not yet in force. */
function unloaded(trial, policies) {
  const inForce = new Set(policies?.policies?.map((each) => each.cause));
  const others = Object.entries(trial.fired).filter(([cause]) => !inForce.has(cause));
  return others.length > 0 && `Also: ${others.map(([cause, times]) => `${cause} on ${number(times)}`).join(", ")}.`;
}
