// Every view of the console. One with a `title` is listed in the sidebar, and the digit of its place there opens it.
//
//   show(root, query, signal)  draws it into `root`, and stops when `signal` aborts
//   under                      for a view with no title, the listed one that it belongs to
//   count(), tone              the badge beside its title, which every view shows
//   watches                    an endpoint whose answer is kept in `state`, on every view and in a hidden tab too
//   isUrgent                   puts the count in the tab's title

import { state } from "./api.js";
import { approvalsView, waitingCount } from "./views/approvals.js";
import { brakeView } from "./views/brake.js";
import { conversationView } from "./views/conversation.js";
import { eventsView } from "./views/events.js";
import { findingsView } from "./views/findings.js";
import { fleetView } from "./views/fleet.js";
import { logView } from "./views/log.js";
import { rulesView } from "./views/rules.js";
import { traceView } from "./views/trace.js";
import { usageView } from "./views/usage.js";

const inForce = (name) => state.brake?.[name].value?.length ?? 0;

export const VIEWS = [
  { name: "fleet", title: "Fleet", show: fleetView },
  { name: "events", title: "Events", show: eventsView },
  {
    name: "brake",
    title: "Brake",
    show: brakeView,
    count: () => inForce("halts") + inForce("quarantines"),
    tone: "bad",
  },
  {
    name: "findings",
    title: "Findings",
    show: findingsView,
    count: () => state.log?.audit.last?.findings,
    tone: "warn",
  },
  { name: "log", title: "Log", show: logView },
  {
    name: "approvals",
    title: "Approvals",
    show: approvalsView,
    count: waitingCount,
    tone: "warn",
    watches: "approvals",
    isUrgent: true,
  },
  { name: "rules", title: "Rules", show: rulesView },
  { name: "usage", title: "Usage", show: usageView },
  { name: "conversation", under: "events", show: conversationView },
  { name: "event", under: "events", show: traceView("why") },
  { name: "blast", under: "events", show: traceView("blast") },
  { name: "origin", under: "events", show: traceView("origin") },
];

export const LISTED = VIEWS.filter((view) => view.title);
