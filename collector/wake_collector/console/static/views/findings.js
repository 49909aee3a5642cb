import { onState, state } from "../api.js";
import { h, patch } from "../dom.js";
import { icon } from "../icons.js";
import { scopeChips, scopeOf } from "../orders.js";
import {
  ago,
  card,
  clock,
  counted,
  empty,
  failure,
  heading,
  link,
  notice,
  number,
  pill,
  shortRef,
  tile,
  waiting,
} from "../parts.js";
import { checkButton, verdict as logVerdict } from "./log.js";

const MOST_HALTS = 100;
const MOST_REFS = 8;
const CHECKS = {
  tampered: "The log doesn't verify",
  halt: "A call passed a halt",
  "unconfirmed-halt": "A call passed a halt that was not confirmed",
  approval: "A call ran without its approval",
  sdk: "An SDK's report differs from the gateway's",
  memory: "Memory doesn't match its signed write",
  credential: "A credential crossed between agents",
  listing: "A server changed its tools",
  gap: "The record has a gap",
  invalid: "An event is invalid",
};

export function findingsView(root, query, signal) {
  onState(() => {
    patch(
      root,
      heading("Findings", "The record, checked against itself.", checkButton("audit", "Audit now")),
      body(state.log),
    );
  }, signal);
}

function body(log) {
  const last = log?.audit.last;
  const { tone, title, about } = logVerdict();
  // What an audit found before the damage, or in spite of it, clears nothing.
  if (tone === "bad") {
    return [
      notice("bad", "damaged", `${title}, so no audit can clear it.`, about),
      last?.findings > 0 && card("Findings", null, last.report.findings.map(finding)),
    ];
  }
  if (!last) {
    const unasked = empty(
      "findings",
      "Not audited yet",
      "An audit reads every event, so on a log of this size it runs when you ask.",
    );
    return h("section.card", !log || log.audit.running ? waiting("Auditing…") : unasked);
  }
  if (last.error) {
    return h(
      "section.card",
      last.size || log.problem
        ? failure({ message: last.error })
        : empty("findings", "Nothing to audit yet", "The log had no events when it was last read."),
    );
  }
  const { report } = last;
  const share = report.traced_share === null ? "–" : `${Math.floor(report.traced_share * 100)}%`;
  return [
    h(
      ".tiles",
      tile("Findings", number(last.findings), ["audited ", ago(last.finished)], last.findings > 0 && "warn"),
      tile(
        "Events audited",
        number(report.events),
        log.size > report.events ? `${number(log.size - report.events)} newer` : "the whole log",
      ),
      tile("Traced to an origin", share, `${number(report.traced)} of ${counted(report.actions, "action")}`),
      tile("Halts that held", number(report.halts.filter(held).length), `of ${number(report.halts.length)}`),
    ),
    card(
      "Findings",
      null,
      last.findings ? report.findings.map(finding) : clean(report.events, log.size),
      last.findings > report.findings.length &&
        h("p.more", `The first ${report.findings.length}. `, h("code", "wake audit --all"), " lists them all."),
    ),
    report.halts.length > 0 && card("Halts in the log", null, report.halts.slice(-MOST_HALTS).reverse().map(halt)),
  ];
}

/** An audit clears only the events that it read. */
function clean(audited, size) {
  if (size > audited) {
    const about = `The last audit read ${number(audited)} of the log's ${counted(size, "event")}.`;
    return empty("clock", audited ? "No findings so far" : "Not audited yet", about);
  }
  return empty(
    "check",
    "No findings",
    "No call passed a halt, no credential crossed between agents, no tool changed, and the record has no gap.",
  );
}

function finding({ check, message, at_ns, events }) {
  const refs = events.slice(0, MOST_REFS).map((id) => h("a.chip", { href: link("event", { id }) }, shortRef(id)));
  return h(
    "article.order",
    h("span.badge", { class: ["halt", "tampered"].includes(check) ? "denied" : "brake" }, icon("warning")),
    h(".words", h("h3", CHECKS[check] ?? check), h("p", message), h(".chips", refs)),
    h("span.faint", clock(at_ns / 1e9)),
  );
}

function halt(each) {
  const { tone, words, advice } = verdict(each);
  const period = [clock(each.from_ns / 1e9), each.until_ns ? [" to ", clock(each.until_ns / 1e9)] : " until now"];
  return h(
    "article.order",
    { "data-key": each.id },
    h("span.badge", { class: each.passed ? "denied" : "tool_listing" }, icon("brake")),
    h(
      ".words",
      scopeChips(scopeOf(each)),
      advice && h("p", advice),
      h(
        "p.byline",
        h("a", { href: link("event", { id: each.event }) }, h("code", each.id)),
        h("span", period),
        h("span", `${counted(each.refused, "call")} refused`),
        !each.confirmed && h("span", "not confirmed"),
      ),
    ),
    pill(tone, words),
  );
}

const held = (each) => verdict(each).tone === "good";

/** A halt has held only if it was put to the test: one of a mistyped name lets no covered call pass either. */
function verdict(each) {
  const { confirmed, passed, passed_unconfirmed, unsettled, elsewhere, refused, fleet } = each;
  const say = (tone, words, advice) => ({ tone, words, advice });
  if (passed || passed_unconfirmed) {
    return say(passed ? "bad" : "warn", `${counted(passed + passed_unconfirmed, "call")} passed`);
  }
  if (!confirmed) return say("warn", "Not confirmed");
  if (unsettled) return say("warn", `${counted(unsettled, "call")} too new to judge`);
  if (elsewhere) return say("warn", `${counted(elsewhere, "call")} passed another brake`);
  if (!scopeOf(each).length) return say("warn", "Scope unknown", "What it covered is erased or lost.");
  if (refused) return say("good", "Held");
  if (fleet) return say("", "Refused no call");
  const advice = "Check the spelling, unless what it names was idle, frozen or stopped by its SDK.";
  return say("warn", "Refused no call", advice);
}
