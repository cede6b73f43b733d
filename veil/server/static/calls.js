// A tool call: one line while it is folded, and its arguments, diff and result when it is open.

import { button, fill, h } from "./dom.js";
import { count, printable } from "./words.js";

const SUBJECTS = ["command", "pattern", "path", "url", "query", "question", "plan", "name", "agent", "scope", "seconds"];
const DIFF_LINES = 400;
const OPEN_DIFF_LINES = 30;
const LIVE_CHARACTERS = 4000;

const json = (value) => JSON.stringify(value, null, 2);
export const block = (text, spec = "") => h(`pre${spec}`, { tabindex: 0 }, printable(text));

export function subject(call, cwd) {
  if (call.malformed != null) return call.malformed;
  if (Array.isArray(call.arguments.todos)) return count(call.arguments.todos.length, "item");
  const key = SUBJECTS.find((name) => name in call.arguments);
  if (!key) return Object.keys(call.arguments).length ? JSON.stringify(call.arguments) : "";
  const value = call.arguments[key];
  const text = typeof value === "string" ? value : json(value);
  return key === "path" && text.startsWith(`${cwd}/`) ? text.slice(cwd.length + 1) : text;
}

/** All that the call was given, with nothing cut. */
export function argumentsOf(call) {
  if (call.malformed != null) return block(call.malformed);
  if (call.name === "present_plan") return block(String(call.arguments.plan));
  const { command, ...rest } = call.arguments;
  if (typeof command !== "string") return block(json(call.arguments));
  const others = Object.entries(rest).map(([name, value]) => `${name}: ${JSON.stringify(value)}`);
  return [block(command, ".command"), others.length > 0 && block(others.join(", "))];
}

/** Without the two lines that name the file. */
const changedLines = (diff) => diff.slice(diff.indexOf("\n@@") + 1).replace(/\n$/, "").split("\n");

export function diffOf(diff) {
  const lines = changedLines(diff);
  const kinds = { "+": ".inserted", "-": ".deleted", "@": ".hunk" };
  const line = (text) => h(`span${kinds[text[0]] ?? ""}`, `${printable(text)}\n`);
  const box = h("pre.diff", { tabindex: 0 }, lines.slice(0, DIFF_LINES).map(line));
  const showAll = () => fill(box, lines.map(line));
  if (lines.length > DIFF_LINES) box.append(button(`Show all ${count(lines.length, "line")}`, showAll));
  return box;
}

export function imageOf({ media_type, data }) {
  const known = /^image\/(png|jpeg|gif|webp)$/.test(media_type);
  return known && h("img.attached", { src: `data:${media_type};base64,${data}`, alt: "An attached image" });
}

export const lineCounts = (added, removed) => [h("span.good", `+${added}`), " ", h("span.bad", `-${removed}`)];

function outcome(call, result, denied) {
  if (denied) return h("span.warn", "denied");
  if (result.is_error) return h("span.bad", call.name === "bash" ? lastLine(result.text) : "failed");
  if (call.name === "present_plan") return result.text.startsWith("The user approved") ? "approved" : "sent back";
  if (result.diff) {
    const lines = changedLines(result.diff);
    const signed = (sign) => lines.filter((line) => line[0] === sign).length;
    return lineCounts(signed("+"), signed("-"));
  }
  if (result.images.length) return count(result.images.length, "image");
  if (call.name === "bash") return lastLine(result.text) || "no output";
  const lines = result.text.trim().split("\n").length;
  return lines > 1 ? count(lines, "line") : "done";
}

const lastLine = (text) => printable(text.trim().split("\n").pop().slice(0, 100));

export class CallView {
  #call;
  #result = null;
  #denied = false;
  #output = "";
  #outcome = h("span.outcome", "no result yet");
  #body = h(".body");

  constructor(call, cwd) {
    this.#call = call;
    const about = h("code", printable(subject(call, cwd).slice(0, 300)));
    const summary = h("summary", h("b", printable(call.name)), about, this.#outcome);
    this.element = h("details.call", { ontoggle: () => this.#toggled() }, summary, this.#body);
  }

  start() {
    this.#outcome.textContent = "running…";
  }

  /** More of what it prints while it runs. */
  print(text) {
    if (this.#result) return;
    this.#output = (this.#output + text).slice(-LIVE_CHARACTERS);
    this.#outcome.textContent = lastLine(this.#output) || "running…";
    this.#draw();
  }

  deny() {
    this.#denied = true;
    this.#outcome.replaceChildren(outcome(this.#call, this.#result, true));
  }

  finish(result) {
    this.#result = result;
    fill(this.#outcome, outcome(this.#call, result, this.#denied));
    if (result.diff && changedLines(result.diff).length <= OPEN_DIFF_LINES) this.element.open = true;
    this.#draw();
  }

  #toggled() {
    if (this.element.open !== this.#body.hasChildNodes()) this.#draw();
  }

  unfold() {
    this.element.open = true;
    this.#draw();
  }

  /** Only what is open is built, which keeps a long session light. */
  #draw() {
    const result = this.#result;
    if (!this.element.open) return fill(this.#body);
    if (result?.diff && !result.is_error) return fill(this.#body, diffOf(result.diff));
    const text = result ? result.text : this.#output;
    fill(this.#body, argumentsOf(this.#call), text ? block(text) : null, result?.images.map(imageOf));
  }
}
