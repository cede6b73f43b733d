// Numbers, times and names in a few words.

import { h } from "./dom.js";

const compact = new Intl.NumberFormat("en", { notation: "compact", maximumFractionDigits: 1 });

export const short = (number) => compact.format(number);
export const count = (number, noun) => `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;
export const tokens = (usage) => usage.input_tokens + usage.output_tokens;
export const isFork = (origin) => /^[0-9a-f]{16}$/.test(origin);
export const folder = (path) => path.split("/").findLast(Boolean) ?? "/";

export function dollars(cost) {
  if (cost == null) return "unknown";
  const digits = cost > 0 && cost < 0.1 ? 4 : 2;
  return `$${cost.toLocaleString("en", { minimumFractionDigits: 2, maximumFractionDigits: digits })}`;
}

/** A tilde marks a cost that rests on the price of a similar model. */
export const cost = (usage) => (usage.estimated ? "~" : "") + dollars(usage.cost_usd);

export const spent = (usage) => `${short(tokens(usage))} tokens${usage.cost_usd == null ? "" : ` · ${cost(usage)}`}`;

/** What a task is doing. Its status is "running" also while it asks someone, and while it sleeps. */
export function activity({ status, pending, sleeping_until }) {
  if (status !== "running") return status;
  return pending ? "waiting" : sleeping_until ? "sleeping" : status;
}

export const RESUMABLE = ["interrupted", "limit", "failed", "cancelled"];
export const MODES = { default: "Ask first", acceptEdits: "Accept edits", plan: "Plan only", bypassPermissions: "Never ask" };

export function duration(seconds) {
  const minutes = Math.round(seconds / 60);
  if (seconds < 60) return `${Math.max(0, Math.ceil(seconds))} s`;
  if (minutes < 60) return `${minutes} min`;
  if (minutes < 48 * 60) return `${Math.floor(minutes / 60)} h${minutes % 60 ? ` ${minutes % 60} min` : ""}`;
  return `${Math.round(minutes / 1440)} days`;
}

/** The time if it is today, and otherwise the date. What is still to come has both. */
export function moment(timestamp) {
  const when = new Date(timestamp * 1000);
  const today = when.toDateString() === new Date().toDateString();
  const style = today ? { timeStyle: "short" } : { month: "short", day: "numeric", ...(when > Date.now() && { hour: "numeric", minute: "2-digit" }) };
  return h("time", { datetime: when.toISOString(), title: when.toLocaleString() }, when.toLocaleString([], style));
}

/** Controls that hide or reorder text are spelled out, so that a command reads as it will run. */
export function printable(text) {
  const spelled = (control) => `\\u${control.charCodeAt(0).toString(16).padStart(4, "0")}`;
  return text
    .replace(/\x1b\[[0-9;:]{0,64}m|\r(?=\n)/g, "")
    .replace(/[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]/g, spelled);
}

const colours = new Map();

/** Providers get their colours in the order that they are first met, which is that of the settings. */
export function colour(provider) {
  if (!colours.has(provider)) colours.set(provider, `var(--hue-${colours.size % 6})`);
  return { "--hue": colours.get(provider) };
}

export function engine(provider, model) {
  return provider && h("span.engine", { style: colour(provider) }, provider, model && h("small", model));
}
