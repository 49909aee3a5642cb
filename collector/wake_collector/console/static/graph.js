// Draws a picture of provenance: dagre places it, events are buttons, and edges are curves beneath them.

import { h, svg } from "./dom.js";
import { icon } from "./icons.js";
import { badge, counted, deed, moment, plainDeed } from "./parts.js";
import { Graph, layout } from "./vendor/dagre.js";

const SIZES = { event: [276, 60], origin: [240, 44], fold: [176, 40], missing: [200, 40] };
const LABEL = { height: 20, padding: 22, longest: 46 };
const MARGIN = 24;
// A picture that would have to be smaller than `readable` to fit is scrolled instead.
const ZOOM = { least: 0.15, readable: 0.9, most: 1.6, step: 1.25 };

export const lookOf = ({ edge }) => (!edge ? "plain" : !edge.sure ? "lead" : edge.derived ? "derived" : "declared");

export function graph(picture, onSelect, signal) {
  const placed = place(picture);
  const { width, height } = placed.graph();
  const onPath = new Set(picture.links.filter((link) => link.on_path).flatMap((link) => [link.source, link.target]));
  const inReadingOrder = picture.nodes.toSorted(
    (a, b) => placed.node(a.id).y - placed.node(b.id).y || placed.node(a.id).x - placed.node(b.id).x,
  );
  const buttons = new Map(
    inReadingOrder.map((node) => {
      const looks = [
        node.shape,
        onPath.has(node.id) && "on-path",
        node.id === picture.root && "root",
        node.is_possible && "possible",
      ];
      const element = h(
        "button.node",
        { class: looks, onclick: (event) => select(node.id, event), title: node.row && plainDeed(node.row) },
        face(node),
      );
      return [node.id, at(element, placed.node(node.id))];
    }),
  );
  const links = picture.links
    .toSorted((a, b) => a.on_path - b.on_path)
    .map((link) => [link, placed.edge(link.source, link.target)]);
  const labels = links
    .filter(([link]) => link.edge)
    .map(([link, box]) => {
      const attributes = {
        class: link.on_path && "on-path",
        title: link.edge.quote || link.edge.evidence,
        onclick: (event) => select(link.target, event),
      };
      return at(h("span.label", attributes, labelOf(link)), box);
    });
  const sheet = h(
    ".sheet",
    svg(
      "svg.edges",
      { width, height, "aria-hidden": "true" },
      links.map(([link]) => curve(link, placed)),
    ),
    labels,
    [...buttons.values()],
  );
  const extent = h(".extent", sheet);
  const viewport = h(".viewport", { role: "group", "aria-label": "Provenance graph" }, extent);
  let [scale, chosen] = [1, null];

  function zoom(wanted) {
    const centre = [viewport.scrollLeft + viewport.clientWidth / 2, viewport.scrollTop + viewport.clientHeight / 2];
    const ratio = Math.min(Math.max(wanted, ZOOM.least), ZOOM.most) / scale;
    scale *= ratio;
    sheet.style.transform = `scale(${scale})`;
    Object.assign(extent.style, { width: `${width * scale}px`, height: `${height * scale}px` });
    viewport.scrollTo(centre[0] * ratio - viewport.clientWidth / 2, centre[1] * ratio - viewport.clientHeight / 2);
  }

  function fit(least = ZOOM.readable) {
    zoom(Math.max(Math.min((viewport.offsetWidth - 2) / width, (viewport.offsetHeight - 2) / height, 1), least));
    reveal(chosen ?? picture.root);
  }

  function reveal(id) {
    const { x, y } = placed.node(id);
    viewport.scrollTo(x * scale - viewport.clientWidth / 2, y * scale - viewport.clientHeight / 2);
  }

  /** `click` is there if the operator chose it. Choosing null gives the focus back to the box. */
  function select(id, click) {
    if (id === null) buttons.get(chosen)?.focus();
    chosen = id;
    for (const [each, element] of buttons) element.setAttribute("aria-pressed", each === id);
    onSelect(
      picture.nodes.find((node) => node.id === id),
      click,
    );
    if (id === null) return;
    const [box, frame] = [buttons.get(id), viewport].map((each) => each.getBoundingClientRect());
    if (box.top < frame.top || box.bottom > frame.bottom || box.left < frame.left || box.right > frame.right)
      reveal(id);
  }

  viewport.onpointerdown = (event) => {
    if (event.pointerType === "mouse" && !event.target.closest(".node, .label"))
      viewport.setPointerCapture(event.pointerId);
  };
  viewport.onpointermove = (event) => {
    if (event.pointerType === "mouse" && viewport.hasPointerCapture(event.pointerId))
      viewport.scrollBy(-event.movementX, -event.movementY);
  };
  const onWheel = (event) => {
    if (!event.ctrlKey && !event.metaKey) return;
    event.preventDefault();
    zoom(scale * Math.exp(-event.deltaY / 300));
  };
  viewport.addEventListener("wheel", onWheel, { passive: false, signal });

  const control = (name, label, onclick) =>
    h("button.button.square", { "aria-label": label, title: label, onclick }, icon(name));
  const controls = h(
    ".zoom",
    control("plus", "Zoom in", () => zoom(scale * ZOOM.step)),
    control("minus", "Zoom out", () => zoom(scale / ZOOM.step)),
    control("fit", "Fit to the window", () => fit(ZOOM.least)),
  );
  return { element: h(".graph", viewport, controls), fit, select };
}

function place({ nodes, links }) {
  const ruler = h("canvas").getContext("2d");
  ruler.font = `500 11px ${getComputedStyle(document.body).fontFamily}`;
  const placed = new Graph().setGraph({ nodesep: 24, edgesep: 14, ranksep: 38, marginx: MARGIN, marginy: MARGIN });
  for (const { id, shape } of nodes) placed.setNode(id, { width: SIZES[shape][0], height: SIZES[shape][1] });
  for (const link of links) {
    const label = link.edge && {
      width: ruler.measureText(labelOf(link)).width + LABEL.padding,
      height: LABEL.height,
      labelpos: "c",
    };
    placed.setEdge(link.source, link.target, { weight: link.on_path ? 8 : 1, ...label });
  }
  layout(placed);
  return placed;
}

function labelOf(link) {
  if (lookOf(link) === "declared") return "declared";
  const { sure, evidence, quote } = link.edge;
  const [words, end] =
    link.on_path && quote ? [`derived from “${quote}`, "”"] : [`${sure ? "derived" : "possible"}: ${evidence}`, ""];
  const letters = [...words];
  return (letters.length > LABEL.longest ? `${letters.slice(0, LABEL.longest - 1).join("")}…` : words) + end;
}

function at(element, { x, y, width, height }) {
  Object.assign(element.style, {
    left: `${x - width / 2}px`,
    top: `${y - height / 2}px`,
    width: `${width}px`,
    height: `${height}px`,
  });
  return element;
}

function face({ shape, row, origins, count }) {
  if (shape === "fold") return [icon("layers"), counted(count, "more event")];
  if (shape === "missing") return [icon("warning"), `${counted(count, "parent")} not followed`];
  if (shape === "origin") return [icon("origin"), h("span.clip", origins[0])];
  const outside = origins.find((origin) => !origin.startsWith("agent:"));
  return [
    badge(row),
    h("span.lines", h("span.deed", deed(row)), h("span.gist", row.gist || moment(row.at))),
    outside && h("span.entrance", icon("origin"), h("span.clip", outside)),
  ];
}

/** The point on a box's top or bottom that is nearest to `toward`, clear of its corners. */
function port({ x, y, width, height }, toward) {
  const reach = width / 2 - 24;
  return { x: Math.min(Math.max(toward.x, x - reach), x + reach), y: y + (Math.sign(toward.y - y) * height) / 2 };
}

/** Leaves and meets each point upright, so that an arrow always points straight at its event. */
function curve(link, placed) {
  const between = placed.edge(link.source, link.target).points.slice(1, -1);
  const start = port(placed.node(link.source), between[0]);
  const end = port(placed.node(link.target), between.at(-1));
  const back = end.y >= between.at(-1).y ? -7 : 7;
  const points = [start, ...between, { x: end.x, y: end.y + back }];
  const steps = points.slice(1).map((to, at) => {
    const [from, middle] = [points[at], (points[at].y + to.y) / 2];
    return `C${from.x},${middle} ${to.x},${middle} ${to.x},${to.y}`;
  });
  return svg(
    "g.edge",
    { class: [lookOf(link), link.on_path && "on-path"] },
    svg("path", { d: `M${points[0].x},${points[0].y}${steps.join("")}` }),
    svg("path.head", { d: `M${end.x},${end.y}l-4.5,${back}h9z` }),
  );
}
