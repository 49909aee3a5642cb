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

export async function order(name, body) {
  try {
    return await send(`/api/${name}`, { method: "POST", body: JSON.stringify(body) });
  } finally {
    learn(name === "check" ? "log" : "brake");
    changes.dispatchEvent(new Event("order"));
  }
}

export function parameters(query) {
  return new URLSearchParams(Object.entries(query).filter(([, value]) => value || value === 0));
}

async function send(url, options) {
  let reply, text;
  const token = localStorage.getItem("token");
  try {
    reply = await fetch(url, { ...options, headers: { authorization: `Bearer ${token}` } });
    text = await reply.text();
  } catch (error) {
    if (options.signal?.aborted) throw error;
    setLink("closed");
    throw new Failure("wake ui doesn't answer", 0);
  }
  setLink(reply.status === 401 ? "locked" : "open");
  if (reply.ok) return JSON.parse(text);
  throw new Failure(text.startsWith("{") ? JSON.parse(text).error : text, reply.status);
}

function setLink(link) {
  if (link === state.link) return;
  state.link = link;
  if (link !== "open") state.brake = state.log = null;
  changes.dispatchEvent(new Event("state"));
}

const asked = { brake: 0, log: 0 };

async function learn(name) {
  const turn = ++asked[name];
  const answer = await ask(name).catch(() => null);
  // An answer from before a halt may arrive after one from after it.
  if (turn === asked[name]) state[name] = answer;
  changes.dispatchEvent(new Event("state"));
}

/** Runs `step` now, and again after each pause or order, until `signal` aborts. A hidden tab rests. */
export async function repeat(step, signal) {
  while (!signal?.aborted) {
    const done = new AbortController();
    const woken = Promise.withResolvers();
    changes.addEventListener("order", woken.resolve, done);
    await step();
    document.addEventListener("visibilitychange", woken.resolve, done);
    if (!document.hidden) setTimeout(woken.resolve, POLL_MS);
    await woken.promise;
    done.abort();
  }
}

export function watch() {
  repeat(() => learn("brake"));
  repeat(() => learn("log"));
}

export function onState(draw, signal) {
  changes.addEventListener("state", draw, { signal });
  draw();
}
