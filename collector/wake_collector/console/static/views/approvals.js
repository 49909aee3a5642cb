// The calls that wait for a person. An answer is bound to the request on show, which only the operator changes.

import { ask, lookUp, onState, order, repeat, state } from "../api.js";
import { argumentList } from "../arguments.js";
import { confirm, reasonField } from "../dialog.js";
import { h, patch, put } from "../dom.js";
import { icon } from "../icons.js";
import {
  ago,
  button,
  card,
  clock,
  deed,
  empty,
  facts,
  failure,
  heading,
  link,
  longName,
  moment,
  notice,
  originChip,
  pill,
  prose,
  section,
  span,
  waiting,
} from "../parts.js";
import { setQuery } from "../place.js";
import { textView } from "../text.js";

const MOST_LISTED = 200;
const MOST_PASSAGES = 8;
const ENDINGS = {
  approved: ["good", "Approved", "The call may pass once."],
  used: ["good", "Approved", "The call has been made."],
  denied: ["bad", "Denied", "The agent is told so."],
  gone: ["", "Closed", "The brake holds no such request now. It may have expired, or its answer has run out."],
};

const openRequests = () => state.approvals?.value?.filter((each) => each.state === "open");
export const waitingCount = () => openRequests()?.length;
const standing = (id) => state.approvals?.value?.find((each) => each.id === id);

function wish({ caller, tool, receiver, route }) {
  const [verb, what] = tool ? ["call", tool] : receiver ? ["message", receiver] : ["call", route];
  return [h("bdi.strong", caller), ` asks to ${verb} `, h("bdi.strong", what)];
}

export function approvalsView(root, query, signal) {
  const [list, side, whole] = [h(".rows"), h(""), h("")];
  const inbox = h(".inbox", side, card("Inbox", h("span.keys.faint", h("kbd", "j"), h("kbd", "k"), "to move"), list));
  // A request keeps its row after it is answered, and a new one goes last, so no row ever takes another's place.
  const listed = new Map();
  let shown = null;
  put(root, heading("Approvals", "Calls that a rule holds until a person answers, oldest first."), whole, inbox);

  function choose(id) {
    if (id === shown?.id) return;
    shown?.leave();
    shown = requestCard(id, signal);
    setQuery({ id });
    put(side, shown.element);
    draw();
  }

  function row(request) {
    const now = state.approvals?.value && (standing(request.id)?.state ?? "gone");
    const ending = ENDINGS[now];
    const onclick = (event) => {
      event.preventDefault();
      choose(request.id);
      side.scrollIntoView({ block: "nearest" });
    };
    return h(
      "a.row.request",
      {
        href: link("approvals", { id: request.id }),
        "data-key": request.id,
        "aria-current": request.id === shown?.id && "true",
        onclick,
      },
      h("span.badge", { class: ending ? ending[0] : "warn" }, icon(ending ? "check" : "clock")),
      h("span.deed", longName(request.caller)),
      ending ? h("time", ending[1]) : ago(request.created),
      h("span.gist", request.tool ?? request.receiver ?? request.route, " · ", request.rules.join(", ")),
    );
  }

  function draw() {
    const open = openRequests() ?? [];
    for (const each of open.slice(0, MOST_LISTED)) listed.set(each.id, each);
    if (!shown && (query.id || open.length)) return choose(query.id ?? open[0].id);
    inbox.hidden = !shown;
    whole.hidden = Boolean(shown) && !state.approvals?.problem;
    patch(whole, h("section.card", nothing()));
    const more =
      open.length > MOST_LISTED && h("p.more", `The oldest ${MOST_LISTED}. The rest follow as these are answered.`);
    patch(list, listed.size ? [...listed.values()].map(row) : h("p.more", "No call waits."), more);
    shown?.draw();
  }

  list.addEventListener("focusin", ({ target }) => target.matches(":focus-visible") && choose(target.dataset.key));
  addEventListener(
    "keydown",
    (event) => {
      const verb = { a: "approve", d: "deny" }[event.key];
      if (!verb || event.repeat || event.ctrlKey || event.metaKey || event.altKey) return;
      if (document.querySelector("dialog") || event.target.closest("input, textarea, select")) return;
      event.preventDefault();
      shown?.answer(verb);
    },
    { signal },
  );
  onState(draw, signal);
}

function nothing() {
  if (state.link !== "open") return empty("warning", "Unknown", "The console is closed.");
  if (!state.approvals) return waiting();
  if (state.approvals.problem) return empty("warning", "Unknown", prose(state.approvals.problem));
  return empty("check", "No call waits", [
    "A rule with ",
    h("code", 'action = "ask"'),
    " holds a call here until you answer.",
  ]);
}

function requestCard(id, viewSignal) {
  const leaving = new AbortController();
  const signal = AbortSignal.any([viewSignal, leaving.signal]);
  const [top, body] = [h(".top"), h("", waiting())];
  let [request, isLoaded, known] = [null, false, null];
  const isOpen = () => request && standing(id)?.state === "open";
  const answer = (verb) => isOpen() && confirmAnswer(request, verb);

  function action(verb, look, label) {
    const element = button(look, () => answer(verb), label, h("kbd", { "aria-hidden": "true" }, verb[0]));
    return Object.assign(element, { disabled: !isOpen(), ariaKeyShortcuts: verb[0] });
  }

  function draw() {
    const now = standing(id);
    known = now ?? request ?? known;
    const ending = state.approvals?.value && (now || isLoaded) && ENDINGS[now?.state ?? "gone"];
    const left = known && Math.max(known.expires - Date.now() / 1000, 0);
    const times = known && !ending && ["Asked ", ago(known.created), ` · expires in ${span(left)}`];
    patch(
      top,
      h(
        "header",
        h(".words", h("h2", known ? wish(known) : `Request ${id}`), h("p.faint.clip", times)),
        !ending && h(".actions", action("deny", "danger", "Deny"), action("approve", "solid", "Approve")),
      ),
      ending &&
        notice(ending[0], "check", `${ending[1]}.`, ending[2], now?.reason && [" The reason: ", h("bdi", now.reason)]),
    );
  }

  repeat(async () => {
    if (isLoaded) return;
    const got = await ask("request", { id }, signal).catch((error) => error);
    if (signal.aborted) return;
    if (got instanceof Error) return put(body, failure(got));
    [request, isLoaded] = [got, true];
    put(
      body,
      got ? details(got, signal) : h("p.more", "The brake keeps a call's arguments only while it waits. ", events(id)),
    );
    draw();
  }, signal);
  return { id, element: h("section.card.asked", top, body), draw, answer, leave: () => leaving.abort() };
}

const events = (id) => h("a", { href: link("events", { search: `approval:${id}` }) }, "See its events");

function judgedArguments({ named, values }) {
  return argumentList(
    named,
    values.map((each) => each.value),
  );
}

function details(request, signal) {
  const { caller, user, rules, why, values } = request;
  return [
    h(
      "section",
      facts(
        ["Agent", h("a", { href: link("events", { agent: caller }) }, h("bdi", caller))],
        ["For", user ? h("bdi", user) : h("span.faint", "itself")],
        [rules.length > 1 ? "Rules" : "Rule", h(".chips", rules.map(ruleChip))],
        ["Because of", why.map((each) => h("p", each))],
        ["Call", h("code", request.request)],
        ["Id", h("code", request.id)],
      ),
    ),
    section(
      "Arguments",
      judgedArguments(request),
      request.arguments && h("details", h("summary", "Exactly as sent"), h(".quoted", textView(request.arguments))),
    ),
    values.length > 0 &&
      section(
        values.length > 1 ? "Where these values came from" : "Where this value came from",
        values.map((each, at) => source(each, at < MOST_PASSAGES, signal)),
      ),
  ];
}

const ruleChip = (id) => h("a.chip", { href: link("rules", { open: `policy:${id}` }) }, id);

function source({ argument, value, origin, event, reason }, isEager, viewSignal) {
  const passage = h(".passage");

  function load() {
    const done = new AbortController();
    const signal = AbortSignal.any([viewSignal, done.signal]);
    put(passage, h("p.faint", "Reading the log…"));
    repeat(async () => {
      const found = await lookUp("passage", { event, value }, signal).catch((error) => error);
      if (signal.aborted) return;
      if (found instanceof Error) {
        const isLate = found.status === 404;
        return put(
          passage,
          h("p.faint", isLate ? "The event that held it is not in the log yet." : prose(found.message)),
        );
      }
      done.abort();
      put(
        passage,
        h("p", h("a", { href: link("event", { id: found.row.ref, mark: value }) }, deed(found.row)), " ", clock(found.row.at)),
        found.missing ? h("p.faint", prose(found.missing)) : h("blockquote.quoted", textView(found.text, found.marks)),
      );
    }, signal);
  }

  if (event && isEager) load();
  else if (event) put(passage, button("small", load, "Show the passage"));
  return h(
    ".source",
    h(
      ".chips",
      h("code.faint", argument),
      h("code.strong", value),
      origin ? originChip(origin) : pill("warn", "no source"),
    ),
    !event && h("p", reason),
    passage,
  );
}

function confirmAnswer(request, verb) {
  const isApproval = verb === "approve";
  confirm({
    title: [isApproval ? "Approve: " : "Deny: ", wish(request)],
    about: isApproval
      ? "It lets one call through, with exactly these arguments."
      : "The agent is told that a person denied the call, and why.",
    fields: [
      facts(["Request", h("code", request.id)]),
      h(".quoted", { tabindex: 0, role: "group", "aria-label": "Arguments" }, judgedArguments(request)),
      reasonField(isApproval ? "Reason, for the log" : "Reason, for the log and the agent"),
    ],
    verb: isApproval ? "Approve" : "Deny",
    look: isApproval ? "solid" : "danger solid",
    async act(form) {
      const { expires } = await order(verb, { id: request.id, reason: form.get("reason") });
      const until = `${moment(expires).slice(0, 16)} UTC`;
      const next = isApproval
        ? `A call that is still held goes on now. Otherwise it passes when the agent makes it again, until ${until}. ` +
          "A halt, a limit or another rule can still refuse it."
        : `The same call is refused until ${until}.`;
      return [h("h2", { id: "dialog-title" }, isApproval ? "Approved" : "Denied"), h("p", next)];
    },
    unreached: "Nothing was answered.",
    failed: "Your answer is not confirmed.",
  });
}
