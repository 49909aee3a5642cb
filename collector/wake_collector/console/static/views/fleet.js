import { ask, onState, repeat, state } from "../api.js";
import { h, patch, put } from "../dom.js";
import { known } from "../icons.js";
import { confirmHalt, confirmLift } from "../orders.js";
import {
  ago,
  button,
  card,
  counted,
  empty,
  failure,
  heading,
  link,
  number,
  originChip,
  pill,
  plainDeed,
  searchBox,
  tile,
  waiting,
} from "../parts.js";
import { liveList } from "./events.js";

const ACTIVE_SECONDS = 60;
const RECENT = 300;
const TICKS = 24;
const LATEST = 8;
const ORIGINS = 3;

export function fleetView(root, query, signal) {
  const [tiles, agents, latest] = [h(".tiles"), h(".table"), h(".rows")];
  let [answer, error, recent, search, turn] = [null, null, [], "", 0];
  const filter = searchBox("Find an agent", "", ({ target }) => ((search = target.value), load()));
  put(
    root,
    heading("Fleet", "Every agent that calls through Wake, and what has entered it."),
    tiles,
    card("Agents", filter, agents),
    card("Latest events", h("a", { href: link("events") }, "All events"), latest),
  );

  async function load() {
    const mine = ++turn;
    const [got, failed] = await ask("fleet", { search }, signal).then(
      (got) => [got, null],
      (failed) => [null, failed],
    );
    if (mine === turn) [answer, error] = [got, failed];
    draw();
  }

  function draw() {
    patch(tiles, summary(answer));
    patch(agents, error ? failure(error) : answer ? table(answer, recent, search) : waiting());
  }

  onState(draw, signal);
  repeat(load, signal);
  const nothing = () => empty("events", "No events yet", "Each call through the gateway appears here as it is logged.");
  liveList(latest, () => ({ limit: RECENT }), {
    signal,
    shown: LATEST,
    nothing,
    onRows: (rows) => ((recent = rows), draw()),
  });
}

function summary(answer) {
  const gateway = state.brake?.gateway.value;
  const halts = state.brake?.halts.value;
  const refused = answer && !answer.log_problem ? answer.fleet.refused : null;
  const figure = (count) => (Number.isInteger(count) ? number(count) : "–");
  return [
    tile(
      "Agents",
      figure(answer?.fleet.agents),
      gateway?.url ? `${counted(gateway.open_exchanges, "call")} under way` : "known from the log",
    ),
    tile("Events", figure(state.log?.size), "in the signed log"),
    tile("Refused calls", figure(refused), "by halts, rules and charters"),
    tile("Halts", figure(halts?.length), halts ? "in force" : "unknown", halts?.length && "bad"),
  ];
}

function table({ fleet, gateway_problem, log_problem, is_indexing }, recent, search) {
  if (!fleet.members.length) {
    if (search) return empty("search", "No such agent", "No agent with that in its name has called.");
    if (log_problem) return is_indexing ? waiting() : failure({ message: log_problem });
    return empty(
      "fleet",
      "No agent has called yet",
      "Give an agent a token, and point it at a route of the gateway.",
      "wake token my-agent",
    );
  }
  const columns = ["Agent", "State", "Recent steps", "Entered lately", "Events", "Refused", "Last call", ""];
  const rows = fleet.members.map((member) => {
    const steps = recent
      .filter((row) => row.actor === member.name)
      .slice(0, TICKS)
      .reverse();
    return memberRow(member, steps, Boolean(gateway_problem), Boolean(log_problem));
  });
  return [
    h(
      "table.agents",
      h(
        "thead",
        h(
          "tr",
          columns.map((name) => h("th", name)),
        ),
      ),
      h("tbody", rows),
    ),
    fleet.matching > rows.length &&
      h("p.more", `The ${rows.length} last active of ${number(fleet.matching)}. Search to find another.`),
  ];
}

function memberRow(member, steps, isStateUnknown, areCountsUnknown) {
  const { name } = member;
  const halt = state.brake?.halts.value?.find((each) => each.id === member.halts[0]);
  const ticks = steps.map((row) =>
    h("a.tick", {
      class: row.valid ? known(row.kind) : "denied",
      href: link("event", { id: row.ref }),
      title: plainDeed(row),
      tabindex: -1,
    }),
  );
  const action = halt
    ? button("small", () => confirmLift(halt), "Lift")
    : button("small danger", () => confirmHalt([name]), "Halt");
  action.dataset.key = halt?.id ?? "halt";
  return h(
    "tr",
    { "data-key": name },
    h("td", h("a.agent", { href: link("events", { agent: name }), title: name }, name), member.sdk && pill("", "SDK")),
    h("td", isStateUnknown ? pill("", "Unknown") : standing(member)),
    h("td", h(".ticks", { "aria-hidden": "true" }, ticks)),
    h("td", origins(member)),
    h("td", areCountsUnknown ? "–" : number(member.events)),
    h(
      "td",
      member.refused
        ? h("a.alarm", { href: link("events", { agent: name, kind: "denied" }) }, number(member.refused))
        : h("span.faint", areCountsUnknown ? "–" : 0),
    ),
    h("td.faint", member.last ? ago(member.last) : "never"),
    h("td", action),
  );
}

function origins({ origins, more_origins }) {
  if (!origins.length) return h("span.faint", "–");
  const rest = origins.slice(ORIGINS);
  const more = rest.length > 0 && h("span.faint", { title: rest.join("\n") }, `+${rest.length + more_origins}`);
  return h(".chips", origins.slice(0, ORIGINS).map(originChip), more);
}

function standing({ halts, partial_halts, last }) {
  if (halts.length) return pill("bad", "Halted");
  if (partial_halts.length) return pill("warn", "Partly halted");
  return Date.now() / 1000 - last < ACTIVE_SECONDS ? pill("good", "Active") : pill("", "Idle");
}
