import { svg } from "./dom.js";

const RING = "M12 3a9 9 0 1 0 0 18 9 9 0 0 0 0-18z";
const SHIELD = "M12 3 5 6v6c0 4 3 7.5 7 9 4-1.5 7-5 7-9V6z";
const DRUM = "M5 6c0-4 14-4 14 0S5 10 5 6v12c0 4 14 4 14 0V6M5 12c0 4 14 4 14 0";
const PATHS = {
  fleet: "M4 4h6v6H4zM14 4h6v6h-6zM4 14h6v6H4zM14 14h6v6h-6z",
  events: "M3 12h4l3-7 4 14 3-7h4",
  brake: "M8.5 3h7L21 8.5v7L15.5 21h-7L3 15.5v-7zM10 9v6M14 9v6",
  findings: "M5 21V4h13l-3 4.5 3 4.5H5",
  log: `${SHIELD}M9 12l2 2 4-4`,
  approvals: "M4 13l2.5-8h11L20 13v6H4zM4 13h5l1 2.5h4l1-2.5h5",
  rules: "M4 7h9M17 7h3M4 17h3M11 17h9M13 4.5h4v5h-4zM7 14.5h4v5H7z",
  usage: "M4 4v16h16M9 16v-5M13.5 16V7M18 16v-3",
  damaged: `${SHIELD}M12 8v4.5M12 15.5v.1`,
  tool_call: "M4 5h16v14H4zM8 10l2.5 2L8 14M13 14.5h3",
  model_call: "M12 3c.7 5.5 3.5 8.3 9 9-5.5.7-8.3 3.5-9 9-.7-5.5-3.5-8.3-9-9 5.5-.7 8.3-3.5 9-9z",
  agent_message: "M4 5h16v11h-9l-4 4v-4H4z",
  mcp_message: "M4 8h15l-3-3M20 16H5l3 3",
  memory_read: DRUM,
  memory_write: DRUM,
  tool_listing: "M9 6h11M9 12h11M9 18h11M4.5 6h.1M4.5 12h.1M4.5 18h.1",
  denied: `${RING}M5.7 5.7l12.6 12.6`,
  erasure: "M8 20l-5-5L14 4l7 7-9 9zM8 20h13M8 10l7 7",
  gap: "M3 12h5M16 12h5M10 7l-2 10M16 7l-2 10",
  origin: "M14 4h6v16h-6M3 12h12M11 8l4 4-4 4",
  warning: "M12 4 2.5 20h19zM12 10v4.5M12 17.2v.1",
  check: `${RING}M8 12.5l3 3 5-6`,
  clock: `${RING}M12 7v5l3 2`,
  search: "M11 4a7 7 0 1 0 0 14 7 7 0 0 0 0-14zM16 16l5 5",
  lock: "M5 11h14v10H5zM8 11V7a4 4 0 0 1 8 0v4",
  theme: `${RING}M12 3v18M12 8l5-3M12 13l8-4.5M12 18l8.5-5`,
  plus: "M12 5v14M5 12h14",
  minus: "M5 12h14",
  fit: "M4 9V4h5M20 9V4h-5M4 15v5h5M20 15v5h-5",
  up: "M6 15l6-6 6 6",
  down: "M6 9l6 6 6-6",
  close: "M6 6l12 12M18 6 6 18",
  layers: "M12 4 3 9l9 5 9-5zM3 14.5l9 5 9-5",
};

/** An event's kind is its sender's word, so it may be anything. */
export const known = (name) => (Object.hasOwn(PATHS, name) ? name : "events");

export function icon(name) {
  return svg("svg.icon", { viewBox: "0 0 24 24", "aria-hidden": "true" }, svg("path", { d: PATHS[known(name)] }));
}
