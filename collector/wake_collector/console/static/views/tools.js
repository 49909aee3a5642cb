// Pinned tools that have changed. What is on show never changes by itself, so Approve is for the version that was read.

import { ask, order, repeat } from "../api.js";
import { confirm, reasonField } from "../dialog.js";
import { h, patch, put } from "../dom.js";
import { button, card, facts, notice, pill, prose } from "../parts.js";
import { textView } from "../text.js";

export function changedTools(parent, signal) {
  const [list, foot] = [h(""), h("")];
  const shown = new Map();
  const keyOf = ({ route, tool }) => JSON.stringify([route, tool]);
  parent.hidden = true;
  put(parent, card("Changed tools", h("span.faint", "Hidden until approved"), list, foot));
  repeat(async () => {
    const answer = await ask("tools", {}, signal).catch(() => null);
    if (!answer?.value) return shown.forEach((each) => each.update(undefined));
    const [changes, more] = answer.value;
    const now = new Map(changes.map((each) => [keyOf(each), each]));
    for (const [key, change] of now) {
      if (!shown.has(key)) list.append(shown.set(key, review(change)).get(key).element);
    }
    shown.forEach((each, key) => each.update(now.get(key) ?? null));
    parent.hidden = !shown.size;
    patch(
      foot,
      more > 0 && h("p.more", prose(`${more} more wait, and follow as these are approved. \`wake tools\` lists all.`)),
    );
  }, signal);
}

function review(first) {
  const [top, lines] = [h(".order"), h(".diff")];
  let read;

  function show(change) {
    read = change;
    put(lines, diff(change.diff));
    update(change);
  }

  /** `now` is null once the tool waits no longer, and undefined if that is unknown. */
  function update(now) {
    const isSame = now?.version === read.version;
    const stale = now &&
      !isSame && [pill("warn", "Changed again"), button("", () => show(now), "Show the new version")];
    const approve = isSame && button("solid", () => confirmApproval(now), "Approve");
    // The two buttons stand in one place, and a click on one must not become a click on the other.
    if (approve) approve.dataset.key = read.version;
    lines.classList.toggle("past", !isSame);
    patch(
      top,
      h(
        ".words",
        h(
          ".chips",
          h("h3", read.tool),
          h("span.faint", `on ${read.route}`),
          pill("warn", read.is_new ? "new" : "changed"),
        ),
      ),
      h(".actions", approve || stale || pill("", now === null ? "No longer waiting" : "Unknown")),
    );
  }

  show(first);
  return { element: h("article.change", top, lines), update };
}

function diff(lines) {
  return lines.map((line, at) => {
    const [sign, text] = [line[0], line.slice(1)];
    const other = lines[sign === "+" ? at - 1 : at + 1];
    const isPair = other?.[0] === { "+": "-", "-": "+" }[sign] && other;
    const marks = isPair ? difference(text, other.slice(1)) : [];
    return h(".line", { class: { "+": "good", "-": "bad" }[sign] }, h("span.sign", sign), textView(text, marks));
  });
}

/** The words of `text` between what it starts and ends with in common with `other`. */
function difference(text, other) {
  let [start, end] = [0, 0];
  while (start < text.length && text[start] === other[start]) start++;
  while (end < Math.min(text.length, other.length) - start && text.at(-1 - end) === other.at(-1 - end)) end++;
  const isInWord = (at) => /^[\w\ud800-\udfff]{2}$/.test(text.slice(at - 1, at + 1));
  while (isInWord(start)) start--;
  while (isInWord(text.length - end)) end--;
  return start < text.length - end ? [[start, text.length - end]] : [];
}

function confirmApproval({ route, tool, review }) {
  confirm({
    title: ["Approve ", h("bdi", tool), "?"],
    about: "Agents will see and may call the version on show. If anything that waits has changed since, this fails.",
    fields: [facts(["Route", route]), reasonField("Reason, for the log")],
    verb: "Approve",
    look: "solid",
    async act(form) {
      const outcome = await order("approve_tool", { route, tool, review, reason: form.get("reason") });
      return [
        h("h2", { id: "dialog-title" }, "Approved ", h("bdi", tool)),
        outcome.confirmed
          ? notice("good", "check", "Confirmed.", "This version is pinned.")
          : notice("warn", "warning", "It stands, but is NOT confirmed.", outcome.unconfirmed.map(prose)),
      ];
    },
    unreached: "Nothing was approved.",
    failed: "The approval is not confirmed.",
  });
}
