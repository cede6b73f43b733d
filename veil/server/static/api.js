// Talking to the server. The token lives in this tab's sessionStorage, and travels only in a header.

export const token = {
  get: () => sessionStorage.getItem("token"),
  // What no header can hold cannot be the token, and would make fetch throw.
  set: (value) => sessionStorage.setItem("token", value.trim().replace(/[^ -~]/g, "?")),
};

const OFFLINE = "The server does not answer. Is veil serve still running?";

/** The error has a `status` if the server refused. Without one, the request may have been carried out. */
async function request(method, path, { body, signal, headers } = {}) {
  headers = { authorization: `Bearer ${token.get()}`, "veil-attended": "true", ...headers };
  let response;
  try {
    response = await fetch(`/v1${path}`, { method, headers, signal, body: JSON.stringify(body) });
  } catch (error) {
    if (signal?.aborted) throw error;
    dispatchEvent(new CustomEvent("connection", { detail: OFFLINE }));
    throw new Error(OFFLINE);
  }
  dispatchEvent(new CustomEvent("connection", { detail: "" }));
  if (response.ok) return response;
  if (response.status === 401) dispatchEvent(new Event("unauthorized"));
  const reply = await response.json().catch(() => null);
  const error = new Error(reply?.error?.message ?? `The server answered ${response.status}.`);
  throw Object.assign(error, { status: response.status, kind: reply?.error?.kind });
}

export const call = async (method, path, body, headers) => (await request(method, path, { body, headers })).json();
export const get = (path) => call("GET", path);

/** A path with those of the parameters that have a value. */
export function query(path, parameters) {
  const given = Object.entries(parameters).filter(([, value]) => value != null && value !== "");
  return `${path}?${new URLSearchParams(given)}`;
}

const unanswered = new Map();

/** If the reply is lost, the same request goes with the same key next time, and the server acts on it once. */
export async function post(path, body, key) {
  if (key) return call("POST", path, body, { "idempotency-key": key });
  const same = JSON.stringify([path, body]);
  key = unanswered.get(same) ?? crypto.randomUUID();
  unanswered.delete(same);
  return post(path, body, key).catch((error) => {
    if (!error.status) unanswered.set(same, key);
    throw error;
  });
}

/** The first `count` items of a paged list, and whether there are more. */
export async function list(path, count = Infinity) {
  const items = [];
  for (;;) {
    const page = `limit=${Math.min(1000, count - items.length)}&offset=${items.length}`;
    const response = await request("GET", `${path}${path.includes("?") ? "&" : "?"}${page}`);
    items.push(...(await response.json()));
    const more = response.headers.has("link");
    if (!more || items.length >= count) return { items, more };
  }
}

export const all = async (path) => (await list(path)).items;

const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

async function visible() {
  while (document.hidden) {
    await new Promise((resolve) => document.addEventListener("visibilitychange", resolve, { once: true }));
  }
}

export const ignore = () => {};

/** Call `work` every few seconds while the tab is in view or, with `always`, even while it is not. */
export async function poll(signal, work, { seconds = 2, always = false } = {}) {
  for (;;) {
    await sleep(seconds * 1000);
    if (!always) await visible();
    if (signal.aborted) return;
    await work().catch(ignore);
  }
}

/** Pass on a session's events after message `after` until `signal` aborts. A lost connection is taken up again. */
export async function follow(sessionId, after, signal, heard, lost) {
  let lastId = String(after);
  while (!signal.aborted) {
    // A browser allows six connections to one server, so a hidden tab gives its own up.
    const hidden = new AbortController();
    const hide = () => document.hidden && hidden.abort();
    document.addEventListener("visibilitychange", hide);
    try {
      // EventSource cannot send a header, and the token must stay out of the URL.
      const response = await request("GET", `/sessions/${sessionId}/events?markdown=true`, {
        headers: { "last-event-id": lastId },
        signal: AbortSignal.any([signal, hidden.signal]),
      });
      for await (const { id, data } of events(response.body)) {
        if (signal.aborted) break;
        lastId = id ?? lastId;
        if (data) heard(JSON.parse(data));
      }
      if (!signal.aborted) lost(new Error("The connection has ended."));
    } catch (error) {
      if (!signal.aborted) lost(error);
    }
    document.removeEventListener("visibilitychange", hide);
    await (document.hidden ? visible() : sleep(1000));
  }
}

async function* events(body) {
  const reader = body.pipeThrough(new TextDecoderStream()).getReader();
  let [fields, rest] = [{}, ""];
  for (let chunk; !(chunk = await reader.read()).done; ) {
    const lines = chunk.value.split("\n");
    lines[0] = rest + lines[0];
    rest = lines.pop();
    for (const line of lines) {
      if (line) {
        const colon = line.indexOf(": ");
        fields[line.slice(0, colon)] = line.slice(colon + 2);
      } else {
        yield fields;
        fields = {};
      }
    }
  }
}
