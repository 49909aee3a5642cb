import { changes, onState, state } from "../api.js";
import { h, isPointedAt, patch, put } from "../dom.js";
import { icon } from "../icons.js";
import { confirmHalt, confirmLift, isUnconfirmed, scopeChips, scopeOf } from "../orders.js";
import {
  ago,
  button,
  card,
  copyable,
  empty,
  heading,
  link,
  moment,
  notice,
  number,
  pill,
  prose,
  span,
  waiting,
} from "../parts.js";

const MOST_SHOWN = 200;
const TONES = { active: "good", spent: "bad", done: "warn", expired: "bad" };
const REFUSES = {
  spent: "A budget is spent, so the calls that it counts are refused.",
  done: "Its goal is met, so its agents' tool calls and new messages are refused.",
  expired: "It has expired, so every call of its agents is refused.",
};

export function brakeView(root, query, signal) {
  const [top, lists] = [h(""), h(".stack")];
  let [drawn, hasOrdered] = [null, false];
  put(root, top, lists);
  changes.addEventListener("order", () => (hasOrdered = true), { signal });
  lists.onpointerout = () => top.querySelector(".pill") && draw();
  onState(draw, signal);

  function draw() {
    const { halts, quarantines, charters } = state.brake ?? {};
    const ids = String([halts, quarantines, charters].map((answer) => answer?.value?.map((each) => each.id)));
    // No Lift may move from under the pointer, but for a change that the operator made.
    const isHeld = ids !== drawn && !hasOrdered && [...lists.querySelectorAll(".order .button")].some(isPointedAt);
    patch(
      top,
      heading(
        "Brake",
        isHeld ? pill("warn", "Changed: move the pointer to see") : "What is in force at the gateway now.",
        h("a.button", { href: link("events", { kind: "brake" }) }, "History"),
        button("danger solid", () => confirmHalt(), icon("brake"), "New halt"),
      ),
    );
    if (isHeld) return;
    [drawn, hasOrdered] = [ids, hasOrdered && ids === drawn];
    patch(
      lists,
      section(
        "Halts",
        halts,
        standing,
        empty("check", "Nothing is halted", "A halt refuses an agent's calls, and cuts those under way."),
      ),
      section(
        "Charters",
        charters,
        charter,
        empty(
          "clock",
          "No charter is in force",
          "A charter sets a run's budget, deadline and goal before it starts.",
          "wake charter put charter.toml",
        ),
      ),
      section(
        "Quarantines",
        quarantines,
        standing,
        empty(
          "lock",
          "No memory is quarantined",
          "A quarantine hides poisoned memory from agents that use the SDK.",
          "wake quarantine --origin tool:fetch_page",
        ),
      ),
    );
  }
}

function section(title, answer, draw, nothing) {
  if (!answer)
    return card(title, null, state.link === "open" ? waiting() : empty("warning", "Unknown", "The console is closed."));
  if (answer.problem) return card(title, null, empty("warning", "Unknown", prose(answer.problem)));
  const all = answer.value;
  const rest = all.length > MOST_SHOWN && h("p.more", `The newest ${MOST_SHOWN}. The command line lists them all.`);
  const since = (each) => (each.charter ?? each).since;
  const newest = all.toSorted((a, b) => since(b) - since(a)).slice(0, MOST_SHOWN);
  return card(
    [title, all.length > 0 && pill("", number(all.length))],
    null,
    all.length ? newest.map(draw) : nothing,
    rest,
  );
}

const byline = (order) => h("p.byline", h("code", order.id), h("span", order.operator), ago(order.since));

function standing(order) {
  const unenforced = state.brake.unenforced?.value?.[order.id];
  return h(
    "article.order",
    { "data-key": order.id },
    h(
      "span.badge",
      { class: order.kind === "halt" ? "denied" : "brake" },
      icon(order.kind === "halt" ? "brake" : "lock"),
    ),
    h(
      ".words",
      unenforced && notice("warn", "warning", `${unenforced}.`),
      !unenforced && isUnconfirmed(order) && unconfirmed(order),
      scopeChips(scopeOf(order)),
      order.reason && h("p", order.reason),
      byline(order),
    ),
    button("", () => confirmLift(order), order.fleet ? "Lift for the whole fleet" : "Lift"),
  );
}

function unconfirmed({ id }) {
  const why = h("a", { href: link("events", { kind: "brake", search: id }) }, "See by whom");
  return notice("warn", "warning", "It stands, but was NOT confirmed.", why);
}

function charter({ id, state: reported, used, progress, charter: terms }) {
  const isSpent = terms.budget.some((budget, at) => used[at] >= allowed(budget));
  const stage = reported === "active" && isSpent ? "spent" : reported;
  const left = terms.expires - Date.now() / 1000;
  return h(
    "article.order",
    { "data-key": id },
    h("span.badge.tool_call", icon("clock")),
    h(
      ".words",
      h(".chips", h("h3", id), pill(TONES[stage], stage), scopeChips(scopeOf(terms))),
      stage !== "active" && [
        notice(TONES[stage], "warning", REFUSES[stage], "That lasts until the charter is ended or replaced."),
        copyable(`wake charter end ${id}`),
      ],
      terms.reason && h("p", terms.reason),
      h(
        ".meters",
        terms.budget.map((budget, at) =>
          meter(
            "Budget",
            budget,
            used[at],
            used[at] >= allowed(budget) ? "bad" : used[at] >= 0.8 * allowed(budget) && "warn",
          ),
        ),
        terms.done.map((goal, at) => meter("Done after", goal, progress[at], "good")),
      ),
      terms.never && h("pre.never", terms.never),
      byline(terms),
    ),
    terms.expires &&
      h("span.faint", { title: moment(terms.expires) }, left > 0 ? `${span(left)} left` : `expired ${span(-left)} ago`),
  );
}

function allowed({ calls, tokens, usd }) {
  return calls ?? tokens ?? usd;
}

function meter(label, terms, count, tone) {
  const most = allowed(terms);
  const unit = "usd" in terms ? "USD" : "tokens" in terms ? "tokens" : "any call";
  const what = [...(terms.tools ?? []), ...(terms.receivers ?? [])].join(", ") || unit;
  return h(
    "label.meter",
    { class: tone },
    h("span", h("span.faint", `${label} `), what),
    h("b", `${number(count)} of ${number(most)}`),
    h("progress", { value: most ? count : 1, max: most || 1 }),
  );
}
