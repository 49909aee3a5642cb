import { onState, order, state } from "../api.js";
import { h, patch } from "../dom.js";
import { icon } from "../icons.js";
import { ago, card, copyable, counted, facts, heading, link, number, pill, prose, tile } from "../parts.js";

/** What is known of the log's soundness. Only entries that a finished run has checked count as verified. */
export function verdict() {
  const { log } = state;
  const say = (tone, word, title, about) => ({ tone, word, title, about });
  if (!log) return say("", "unknown", "Unknown", "The console has not heard from wake ui.");
  const { report, error, finished, size } = log.verify.last ?? {};
  if (log.damage || report?.tampered) {
    return say(
      "bad",
      "tampered",
      "The log was tampered with",
      prose(log.damage ?? "What is stored is not what the log's key signed."),
    );
  }
  if (log.problem) return say("warn", "unreadable", "The log can't be read", prose(log.problem));
  if (report && !report.ok) {
    return say(
      "bad",
      "unverified",
      "The log doesn't verify",
      "Some events are marked valid, but the trusted keys don't bear that out.",
    );
  }
  if (!log.size && !report?.size)
    return say("", "empty", "The log is empty", "It is verified as soon as it holds an event.");
  if (error && size) return say("warn", "unchecked", "The log could not be verified", prose(error));
  if (!report?.size || (log.is_in_doubt && log.size >= report.size))
    return say("", "verifying", "Verifying…", `Checking ${counted(log.size, "entry", "entries")} in the background.`);
  if (log.size < report.size)
    return say(
      "bad",
      "shortened",
      "The log was shortened",
      `It had ${number(report.size)} entries, and has ${number(log.size)}.`,
    );
  const newer = log.size - report.size;
  const about = [
    `Every hash, signature and payload of ${counted(report.size, "entry", "entries")} was checked `,
    ago(finished),
    ".",
  ];
  if (!newer) return say("good", "verified", "The log is intact", about);
  return say("good", `${Math.floor((100 * report.size) / log.size)}% verified`, "The log is intact so far", [
    about,
    ` The next run takes in ${counted(newer, "newer entry", "newer entries")}.`,
  ]);
}

export function checkButton(check, label) {
  const running = state.log?.[check].running;
  const onclick = () => order("check", { check }).catch(() => {});
  return h("button.button", { onclick, "aria-busy": running && "true" }, running && h("span.spinner"), label);
}

export function logView(root, query, signal) {
  onState(() => {
    const { tone, title, about } = verdict();
    const report = state.log?.verify.last?.report;
    // A run from before the damage, or before the first event, says nothing of the log as it is now.
    const isOvertaken = report?.ok && (tone === "bad" || (!report.size && state.log.size > 0));
    patch(
      root,
      heading(
        "Log",
        "The signed, append-only record behind everything shown here.",
        checkButton("verify", "Verify now"),
      ),
      h(
        "section.card.verdict",
        { class: tone },
        h("span.badge", icon(tone === "good" ? "log" : tone ? "damaged" : "clock")),
        h("", h("h2", title), h("p", about)),
      ),
      report && !isOvertaken && details(report),
      card(
        "Check it without this console",
        null,
        h(
          ".padded",
          h("p", "Anyone with a copy of the log and its public keys can run the same check."),
          state.log && copyable(state.log.verify_command),
        ),
      ),
    );
  }, signal);
}

/** Each entry is counted in one tile. Damage to a file takes all the entries in it. */
function counts({ size, valid, tampered, unverified, invalid, payload_files }) {
  const damage = tampered ? `${counted(tampered, "fault")} found` : "changed since signing";
  return h(
    ".tiles",
    tile("Valid events", number(valid), `of ${number(size)}, with ${counted(payload_files, "payload file")}`),
    tile("Tampered", number(size - valid - unverified - invalid), damage, tampered > 0 && "bad"),
    tile("Unverified", number(unverified), "not by the trusted keys", unverified > 0 && "bad"),
    tile("Logged as invalid", number(invalid), "kept as evidence", invalid > 0 && "warn"),
  );
}

function details(report) {
  return [
    report.checkpoint && counts(report),
    report.findings.length > 0 && card("What was found", null, report.findings.map(finding)),
    card(
      "Checkpoint",
      null,
      h(
        ".padded",
        facts(
          ["Log", h("code", report.origin)],
          ["Location", h("code", state.log.location)],
          report.root && ["Root hash", h("code", report.root)],
          report.checkpoint && ["Signed note", h("pre", report.checkpoint.trim())],
          report.restored.length && ["Read from locked versions", report.restored.join(", ")],
        ),
      ),
    ),
  ];
}

function finding({ kind, message, index }) {
  const entry = index !== null && h("a.chip", { href: link("event", { id: `@${index}` }) }, `entry ${index}`);
  return h("article.order", pill(kind === "invalid" ? "warn" : "bad", kind), h(".words", message), entry);
}
