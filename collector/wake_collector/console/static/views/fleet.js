import { ask, latest, onState, repeat, state } from "../api.js";
import { h, isPointedAt, patch, put } from "../dom.js";
import { known } from "../icons.js";
import { confirmHalt, confirmLift, scopeOf } from "../orders.js";
import {
  ago,
  button,
  card,
  copyable,
  counted,
  empty,
  failure,
  heading,
  link,
  longName,
  number,
  originChip,
  pill,
  plainDeed,
  searchBox,
  table,
  tile,
  waiting,
} from "../parts.js";
import { setQuery } from "../place.js";
import { liveList } from "./events.js";
import { processCards } from "./processes.js";
import { standing } from "./standing.js";

const RECENT = 300;
const TICKS = 16;
const LATEST = 8;
const ORIGINS = 1;
const STILL_MS = 3000;
const COLUMNS = [
  ["who", "Agent"],
  ["state", "State"],
  ["steps wider", "Recent steps"],
  ["entered wide", "Entered lately"],
  ["figure wider", "Events"],
  ["figure wide", "Refused"],
  ["when wide", "Last call"],
  ["action", ""],
];

export function fleetView(root, query, signal) {
  const [tiles, agents, processes, events] = [h(".tiles"), h(".table"), h(".stack"), h(".rows")];
  const lower = h(".stack", processes, card("Latest events", h("a", { href: link("events") }, "All events"), events));
  let [answer, recent, search, touched] = [null, [], query.search ?? "", 0];
  let placed = new Map();
  const load = latest(
    () => ask("fleet", { search }, signal).then((got) => ({ ...got, search })),
    (got) => {
      if (got.search !== answer?.search) placed = new Map();
      answer = got;
      draw();
    },
  );
  const filter = searchBox("Find an agent", search, ({ target }) => {
    setQuery({ search: (search = target.value) });
    load();
  });
  filter.onkeydown = async (event) => {
    if (!["Enter", "ArrowDown"].includes(event.key) || event.isComposing) return;
    event.preventDefault();
    if (answer?.search !== search) await load();
    agents.querySelector("a.agent")?.focus();
  };
  put(
    root,
    heading("Fleet", "Every agent that calls through Wake, and what has entered it."),
    tiles,
    card("Agents", filter, agents),
    lower,
  );
  lower.onpointermove = () => (touched = Date.now());
  lower.onpointerleave = () => (touched = 0);

  /** While the table may be in use, each row keeps its place, and a new one goes last. */
  function arrange(members) {
    const isInUse = isPointedAt(agents) || agents.matches(":focus-within") || document.querySelector("dialog");
    const names = new Set(members.map((each) => each.name));
    if (isInUse) for (const [name, member] of placed) placed.set(name, { ...member, isPast: true });
    else if (matchMedia("(hover: hover)").matches) placed = new Map();
    else placed = new Map([...placed].filter(([name]) => names.has(name)));
    for (const member of members) placed.set(member.name, member);
    return [...placed.values()];
  }

  function draw() {
    const got = answer instanceof Error ? null : answer;
    patch(tiles, summary(got));
    // What grows above the pointer would move what is under it.
    if (Date.now() - touched < STILL_MS) return;
    patch(agents, got ? members(got, arrange(got.fleet.members), recent) : answer ? failure(answer) : waiting());
    patch(processes, got && processCards(got.fleet, got.search.trim()));
  }

  onState(draw, signal);
  repeat(load, signal);
  const nothing = () => empty("events", "No events yet", "Each call through the gateway appears here as it is logged.");
  liveList(events, () => ({ limit: RECENT }), {
    signal,
    shown: LATEST,
    nothing,
    onRows: (rows) => ((recent = rows), draw()),
  });
}

function summary(answer) {
  const halts = state.brake?.halts.value;
  const refused = answer && !answer.log_problem ? answer.fleet.refused : null;
  const figure = (count) => (Number.isInteger(count) ? number(count) : "–");
  const open = answer && !answer.gateway_problem && `${counted(answer.fleet.open, "call")} under way`;
  return [
    tile("Agents", figure(answer?.fleet.agents), open || "known from the log"),
    tile("Events", figure(state.log?.size), "in the signed log"),
    tile("Refused calls", figure(refused), "by the brake"),
    tile("Halts", figure(halts?.length), halts ? "in force" : "unknown", halts?.length && "bad"),
  ];
}

function members(answer, shown, recent) {
  const { fleet, log_problem, is_indexing, search } = answer;
  if (!shown.length) {
    if (search) return empty("search", "No such agent", "No agent with that in its name has called.");
    if (log_problem) return is_indexing ? waiting() : failure({ message: log_problem });
    return firstCall();
  }
  const steps = Map.groupBy(recent, (row) => row.actor);
  const rows = shown.map((member) => memberRow(member, steps.get(member.name) ?? [], answer));
  const more = `The ${fleet.members.length} last active of ${number(fleet.matching)}. Search to find another.`;
  return [table("agents", COLUMNS, rows), fleet.matching > fleet.members.length && h("p.more", more)];
}

function firstCall() {
  const { url, routes } = state.brake?.gateway.value ?? {};
  const title = "No agent has called yet";
  if (!url) return empty("fleet", title, "Start the gateway, and then point an agent at one of its routes.", "wake up");
  if (!routes.length)
    return empty("fleet", title, "The gateway has no route. Add one to wake.toml, and then load it.", "wake reload");
  const route = routes.find((each) => each.startsWith("/mcp/")) ?? routes[0];
  const params = { protocolVersion: "2025-06-18", capabilities: {}, clientInfo: { name: "curl", version: "1" } };
  const hello = JSON.stringify({ jsonrpc: "2.0", id: 1, method: "initialize", params });
  const rest = {
    mcp: ` -H 'content-type: application/json' -H 'accept: application/json, text/event-stream' -d '${hello}'`,
    model: "/models",
    a2a: "/.well-known/agent-card.json",
  }[route.split("/")[1]];
  const command = `curl -H "authorization: Bearer $(wake token my-agent)" ${url}${route}${rest}`;
  const about = "An agent calls a route with its token as a bearer. To play one, run this in the folder of wake.toml.";
  return h(".first-call", empty("fleet", title, about), copyable(command));
}

function memberRow(member, steps, { fleet, gateway_problem, log_problem }) {
  const { name } = member;
  const ticks = steps
    .slice(0, TICKS)
    .reverse()
    .map((row) =>
      h("a.tick", {
        class: row.valid ? known(row.kind) : "denied",
        href: link("event", { id: row.ref }),
        title: plainDeed(row),
        tabindex: -1,
      }),
    );
  const refusals = link("events", { agent: name, kind: "denied" });
  const cells = [
    h(".named", h("a.agent", { href: link("events", { agent: name }) }, longName(name)), member.sdk && pill("", "SDK")),
    gateway_problem || member.isPast ? pill("", "Unknown") : standing(member, fleet.calls),
    h(".ticks", { "aria-hidden": "true" }, ticks),
    origins(member),
    log_problem ? "–" : number(member.events),
    member.refused ? h("a.alarm", { href: refusals }, number(member.refused)) : h("span.faint", log_problem ? "–" : 0),
    h("span.faint", member.open ? "now" : member.last ? ago(member.last) : "never"),
    action(member),
  ];
  return { key: name, cells };
}

/** Lifts the narrowest halt first, and says so when that frees more than this agent. */
function action({ name, halts }) {
  const breadth = (halt) =>
    halt.fleet ? Infinity : scopeOf(halt).length - halt.agents.includes(name) - (halt.tokens.length > 0);
  const [halt] = (state.brake?.halts.value ?? [])
    .filter((each) => halts.includes(each.id))
    .sort((a, b) => breadth(a) - breadth(b));
  const label = halt && (halt.fleet ? "Lift fleet" : breadth(halt) > 0 ? "Lift group" : "Lift");
  const element = halt
    ? button("small", () => confirmLift(halt), label)
    : button("small danger", () => confirmHalt([name]), "Halt");
  element.dataset.key = `${name} ${halt?.id ?? "halt"}`;
  return element;
}

function origins({ origins, more_origins }) {
  if (!origins.length) return h("span.faint", "–");
  const rest = origins.slice(ORIGINS);
  const more = rest.length > 0 && h("span.faint", { title: rest.join("\n") }, `+${rest.length + more_origins}`);
  return h(".chips", origins.slice(0, ORIGINS).map(originChip), more);
}
