// An event's payload: each value as it was signed, opened at the text that was carried.

import { download, lookUp } from "./api.js";
import { h, put } from "./dom.js";
import { button, counted, failure, notice, prose } from "./parts.js";
import { markStepper, textView } from "./text.js";

const PAGE = 1000;

/** `quotes` are the ones that `detail` was asked for with. Call `open` once the element is on the page. */
export function payloadView(detail, quotes, signal) {
  const { fields, payload_problem, erased, redacted, row } = detail;
  const plain = (element) => ({ element, open() {} });
  if (erased) return plain(notice("", "erasure", "The payload is erased.", `It was ${erased}`));
  if (payload_problem) return plain(notice("bad", "warning", "The payload is lost.", payload_problem));
  if (!fields.length) return plain(h("p.faint", "This event has none."));

  const stops = [];
  const [parts, tools] = [h(".parts"), h(".marks")];
  const stepper = markStepper(() => stops.length, show);

  function show(at, by) {
    parts.querySelector("mark.current")?.classList.remove("current");
    stops[at].view.showMark(stops[at].at).scrollIntoView({ block: by ? "center" : "nearest" });
  }

  function page({ fields, skipped, has_more_fields }, toward = 0) {
    const shown = fields.map(({ part, label, text, marks }) => ({
      part,
      label,
      marks,
      view: textView(text, marks, false),
    }));
    const found = shown.flatMap(({ view, marks }) => marks.map(([, , quote], at) => ({ view, at, quote })));
    stops.splice(toward < 0 ? 0 : stops.length, 0, ...found);
    put(tools, stops.length > 0 && stepper.element);
    stepper.move(toward < 0 ? found.length : 0);
    const end = skipped + fields.length;
    return [
      toward <= 0 &&
        skipped > 0 &&
        pager(skipped - PAGE, -1, `Show more of the ${counted(skipped, "value")} before these`),
      [...Map.groupBy(shown, (each) => each.part)].map(([name, inside]) => part(name, inside)),
      toward >= 0 && has_more_fields && pager(end, 1, `Show more than these ${counted(end, "value")}`),
    ];
  }

  function pager(skip, toward, words) {
    const holder = h(".parts", button("small", load, words));
    async function load({ currentTarget }) {
      currentTarget.onclick = null;
      const next = await lookUp("event", { id: `@${row.index}`, quotes, skip }, signal).catch((error) => error);
      put(holder, next instanceof Error ? failure(next) : page(next, toward));
    }
    return holder;
  }

  put(parts, page(detail));
  const best = stops.reduce((found, stop, at) => (stop.quote < stops[found].quote ? at : found), 0);
  return {
    element: [tools, parts, redacted.length > 0 && h("p.faint", `Redacted before logging: ${redacted.join(", ")}`)],
    /** With `isWanted`, the page scrolls to the mark too. */
    open(isWanted) {
      if (!stops.length) return;
      stepper.move(best);
      if (isWanted) show(best, 0);
      else stops[best].view.showMark(stops[best].at);
    },
  };
}

/** MCP's bookkeeping is tucked away, unless it holds text that was passed on. */
export function part(name, values) {
  const { plain = [], meta } = Object.groupBy(values, ({ label, marks }) =>
    label.startsWith("_meta.") && !marks?.length ? "meta" : "plain",
  );
  const pair = ({ label, view }) => h(".pair", label && h("span.name", label), view);
  return h(
    ".part",
    name && h("h4", name),
    plain.map(pair),
    meta && h("details", h("summary", `_meta: ${counted(meta.length, "value")}`), meta.map(pair)),
  );
}

/** The digest that was signed is the payload's own or, for one in parts, that of its list of parts. */
export function downloads({ row, fields, is_in_parts }) {
  const problem = h("p.alarm", { role: "alert" });
  const saver = (words, name, whole) => {
    const query = { id: `@${row.index}`, whole: String(whole) };
    const save = () => download(`${name}-${row.index}.json`, "payload", query);
    return button("small", () => save().catch((error) => put(problem, prose(error.message))), words);
  };
  return (
    fields.length > 0 && [
      saver("Download payload", "payload", true),
      is_in_parts && saver("Download its signed list of parts", "parts", false),
      problem,
    ]
  );
}
