// Talks to `wake ui`, and holds what every view needs to know.

const POLL_MS = 2000;

/** `link` is "open", "closed" (wake ui doesn't answer) or "locked" (it doesn't know this browser). */
export const state = { link: "open", brake: null, log: null };
export const changes = new EventTarget();

export class Failure extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

export async function redeem(ticket) {
  const reply = await fetch("/api/session", { method: "POST", headers: { authorization: `Bearer ${ticket}` } });
  if (reply.ok) localStorage.setItem("token", (await reply.json()).token);
}

export function ask(name, query = {}, signal) {
  return send(`/api/${name}?${parameters(query)}`, { signal });
}

/** Like `ask`, for a question that is too long for an address. */
export function lookUp(name, body, signal) {
  return send(`/api/${name}`, { method: "POST", body: JSON.stringify(body), signal });
}

/** Saves the bytes that an endpoint answers with, as a file. */
export async function download(file, name, query) {
  const href = URL.createObjectURL(await send(`/api/${name}?${parameters(query)}`, {}));
  Object.assign(document.createElement("a"), { href, download: file }).click();
  URL.revokeObjectURL(href);
}

export async function order(name, body) {
  try {
    return await send(`/api/${name}`, { method: "POST", body: JSON.stringify(body) });
  } finally {
    learn("brake");
    learn("log");
    changes.dispatchEvent(new Event("order"));
  }
}

export function parameters(query) {
  return new URLSearchParams(Object.entries(query).filter(([, value]) => value || value === 0));
}

async function send(url, options) {
  let reply, body;
  const token = localStorage.getItem("token");
  try {
    reply = await fetch(url, { ...options, headers: { authorization: `Bearer ${token}` } });
    body = await (reply.headers.get("content-type") === "application/octet-stream" ? reply.blob() : reply.text());
  } catch (error) {
    if (options.signal?.aborted) throw error;
    setLink("closed");
    throw new Failure("wake ui doesn't answer", 0);
  }
  setLink(reply.status === 401 ? "locked" : "open");
  if (reply.ok) return body instanceof Blob ? body : JSON.parse(body);
  throw new Failure(body.startsWith("{") ? JSON.parse(body).error : body, reply.status);
}

function setLink(link) {
  if (link === state.link) return;
  state.link = link;
  if (link !== "open") for (const name of Object.keys(asked)) state[name] = null;
  changes.dispatchEvent(new Event("state"));
}

const asked = {};

async function learn(name) {
  const turn = (asked[name] = (asked[name] ?? 0) + 1);
  const answer = await ask(name).catch(() => null);
  // An answer from before a halt may arrive after one from after it.
  if (turn === asked[name]) state[name] = answer;
  changes.dispatchEvent(new Event("state"));
}

/** Runs `step` now, and again after each pause or order, until `signal` aborts. A hidden tab rests by default. */
export async function repeat(step, signal, { whileHidden = false } = {}) {
  while (!signal?.aborted) {
    const done = new AbortController();
    const woken = Promise.withResolvers();
    changes.addEventListener("order", woken.resolve, done);
    await step();
    document.addEventListener("visibilitychange", woken.resolve, done);
    if (whileHidden || !document.hidden) setTimeout(woken.resolve, POLL_MS);
    await woken.promise;
    done.abort();
  }
}

/** Keeps `state` up to date: the brake, the log, and the endpoints in `always`. */
export function watch(always) {
  repeat(() => learn("brake"));
  repeat(() => learn("log"));
  for (const name of always) repeat(() => learn(name), null, { whileHidden: true });
}

export function onState(draw, signal) {
  changes.addEventListener("state", draw, { signal });
  draw();
}

/** Asks again whenever it is called, and drops any answer that a later question has overtaken. */
export function latest(question, onAnswer) {
  let turn = 0;
  return async () => {
    const mine = ++turn;
    const answer = await question().catch((error) => error);
    if (mine === turn) onAnswer(answer);
  };
}
