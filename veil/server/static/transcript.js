// The conversation, whichever engines took part in it. It starts with its end, and the rest comes as it is needed.

import { call, get, query } from "./api.js";
import { CallView, imageOf } from "./calls.js";
import { action, button, fill, h } from "./dom.js";
import { markdown } from "./markdown.js";
import { colour, engine, moment } from "./words.js";

const BEFORE_A_MATCH = 6;

const folded = (label, text) => h("details.aside", h("summary", label), h("p.text", text));
const partsOf = (message, type) => message.parts.filter((part) => part.type === type);
const textOf = (message, type) => partsOf(message, type).map((part) => part.text).join("\n\n");
const run = ({ provider, model }, ...children) =>
  h("section.run", { style: colour(provider), "data-provider": provider, "data-model": model }, h("header", engine(provider, model)), children);

/** A reply that is still being written. */
class Reply {
  #text = "";
  #parsed = 0;
  #parsing = false;
  #thought = h("p.text.muted");
  #prose = h(".prose");

  constructor(speaker) {
    this.element = run(speaker, h(".draft", this.#thought, this.#prose));
  }

  think(text) {
    if (!this.#text) this.#thought.textContent = (this.#thought.textContent + text).slice(-400);
  }

  async write(text) {
    this.#text += text;
    this.#thought.remove();
    if (this.#parsing) return;
    this.#parsing = true;
    while (this.#parsed < this.#text.length && this.element.isConnected) {
      const text = this.#text;
      this.#parsed = text.length;
      fill(this.#prose, await call("POST", "/markdown", { text }).then(markdown, () => text));
      await new Promise((resolve) => setTimeout(resolve, 80 + text.length / 50));
    }
    this.#parsing = false;
  }
}

/** Draw what depends on the elements before this one: whether it needs its header, and whom it took over from. */
function link(element) {
  const { provider, model } = element.dataset;
  let earlier = element.previousElementSibling;
  if (element.matches(".run")) {
    const same = earlier?.matches(".run") && earlier.dataset.provider === provider && earlier.dataset.model === model;
    element.classList.toggle("continued", Boolean(same));
  } else if (element.matches(".switch")) {
    while (earlier && !earlier.matches(".gap, [data-provider]")) earlier = earlier.previousElementSibling;
    const from = earlier?.dataset.provider !== provider && earlier?.dataset.provider;
    const arrow = h("span", { role: "img", "aria-label": "to" }, "→");
    fill(element.firstChild, h("b", from ? "Engine changed" : "Engine"), from && [engine(from), arrow], engine(provider, from ? null : model));
  }
}

/** Where the first of the words stands in the element, if it does. */
function rangeOf(element, words) {
  const walker = document.createTreeWalker(element, NodeFilter.SHOW_TEXT);
  const pattern = new RegExp(words.split(/\s+/)[0].replace(/[\\^$.*+?()[\]{}|]/g, "\\$&"), "i");
  while (words && walker.nextNode()) {
    const found = !walker.currentNode.parentElement.closest("header") && pattern.exec(walker.currentNode.data);
    if (!found) continue;
    const range = new Range();
    range.setStart(walker.currentNode, found.index);
    range.setEnd(walker.currentNode, found.index + found[0].length);
    return range;
  }
}

export class Transcript {
  element = h(".transcript", { role: "log", "aria-label": "Transcript", "aria-live": "off" });
  #session;
  #scroller;
  #actions;
  #reply = null;
  /** By `seq`: the element that shows a message, or the `CallView` that shows a result. */
  #shown = new Map();
  /** The calls and results that are here without their other half, each as `{id, seq}` with a `view` or a `result`. */
  #unpaired = [];
  #calls = new Map();
  /** By element: the ranges of messages that are not loaded, as `{after, before}`. */
  #gaps = new Map();
  #nearby;

  /** `page` is the server's last one. `actions` has `fork(seq)` and `rewind(seq, draft)`. */
  constructor(page, scroller, actions) {
    [this.#session, this.#scroller, this.#actions] = [page.session, scroller, actions];
    const load = (entries) => entries.forEach((entry) => entry.isIntersecting && entry.target.click());
    this.#nearby = new IntersectionObserver(load, { root: scroller, rootMargin: "400px" });
    if (page.more) this.element.append(this.#gap(0, page.entries[0].message.seq));
    this.#insert(page, null);
  }

  add(entry) {
    if (entry.message.role !== "tool") this.dropReply();
    this.#insert({ entries: [entry], denied: [] }, this.#reply?.element);
  }

  /** The view of a call that has no result yet. */
  running(callId) {
    return this.#unpaired.findLast(({ id, view }) => view && id === callId)?.view;
  }

  deny(taskId, callId) {
    this.#calls.get(`${taskId} ${callId}`)?.deny();
  }

  /** The reply that `speaker`, a provider and model, is writing. */
  reply(speaker) {
    if (!this.#reply) {
      this.#reply = new Reply(speaker);
      link(this.element.appendChild(this.#reply.element));
    }
    return this.#reply;
  }

  dropReply() {
    this.#reply?.element.remove();
    this.#reply = null;
  }

  /** Load the messages around number `seq`. */
  async reach(seq) {
    const [gap, range] = [...this.#gaps].find(([, { after, before }]) => after < seq && seq < before) ?? [];
    if (!gap) return;
    const cut = seq - BEFORE_A_MATCH;
    if (cut > range.after) gap.before(this.#gap(range.after, cut + 1));
    range.after = Math.max(range.after, cut);
    await this.#load(gap, true);
  }

  /** Scroll to a message that is loaded, and mark the words in it. */
  reveal(seq, words) {
    const shown = this.#shown.get(seq);
    if (!shown) return;
    const element = shown.element ?? shown;
    shown.unfold?.();
    element.classList.add("found");
    const range = rangeOf(element, words);
    const holder = range?.startContainer.parentElement;
    if (holder?.closest("details.aside")) holder.closest("details").open = true;
    element.scrollIntoView({ block: "center" });
    if (!range) return;
    CSS.highlights?.set("found", new Highlight(range));
    for (const box of [holder.closest("pre, .text"), this.#scroller].filter(Boolean)) {
      box.scrollTop += range.getBoundingClientRect().top - box.getBoundingClientRect().top - box.clientHeight / 2;
    }
  }

  #gap(after, before) {
    // The end of a gap that the reader comes to is filled first.
    const forward = () => after > 0 && gap.getBoundingClientRect().top > innerHeight / 2;
    const gap = h("button.plain.gap", { type: "button", onclick: action(() => this.#load(gap, forward())) }, "Show more messages");
    this.#gaps.set(gap, { after, before });
    this.#nearby.observe(gap);
    return gap;
  }

  async #load(gap, forward) {
    const { after, before } = this.#gaps.get(gap);
    const page = await get(query(`/sessions/${this.#session.session_id}/transcript`, { after, before, forward }));
    const anchor = forward ? gap.previousElementSibling : gap.nextElementSibling;
    const top = anchor?.getBoundingClientRect().top;
    const seqs = page.entries.map(({ message }) => message.seq);
    const rest = page.more && (forward ? this.#gap(seqs.at(-1), before) : this.#gap(after, seqs[0]));
    if (rest) gap[forward ? "after" : "before"](rest);
    const next = gap.nextElementSibling;
    this.#gaps.delete(gap);
    this.#nearby.unobserve(gap);
    gap.remove();
    this.#insert(page, next);
    if (anchor) this.#scroller.scrollTop += anchor.getBoundingClientRect().top - top;
  }

  #insert({ entries, denied }, next) {
    for (const { message, markdown } of entries) {
      if (message.role === "tool") {
        this.#pair({ id: message.parts[0].call_id, seq: message.seq, result: message.parts[0] });
        continue;
      }
      const element = message.role === "assistant" ? this.#answer(message, markdown) : message.role === "user" ? this.#prompt(message) : this.#note(message);
      this.#shown.set(message.seq, element);
      link(this.element.insertBefore(element, next ?? null));
    }
    for (const [taskId, callId] of denied) this.deny(taskId, callId);
    while (next && !next.matches(".gap, [data-provider]")) next = next.nextElementSibling;
    if (next) link(next);
  }

  #pair(half) {
    const fits = (other) => other.id === half.id && (half.view ? other.result && other.seq > half.seq : other.view && other.seq < half.seq);
    const index = this.#unpaired.findLastIndex(fits);
    if (index < 0) return this.#unpaired.push(half);
    const [other] = this.#unpaired.splice(index, 1);
    const [{ view }, { seq, result }] = half.view ? [half, other] : [other, half];
    view.finish(result);
    this.#shown.set(seq, view);
  }

  #answer(message, tree) {
    const thought = textOf(message, "reasoning");
    const calls = partsOf(message, "tool_call").map((call) => {
      const view = new CallView(call, this.#session.cwd);
      this.#calls.set(`${message.task_id} ${call.id}`, view);
      this.#pair({ id: call.id, seq: message.seq, view });
      return view.element;
    });
    const broken = message.partial && h("p.remark", "The reply broke off here.");
    return run(message, thought.trim() !== "" && folded("Thinking", thought), tree && h(".prose", markdown(tree)), broken, calls);
  }

  #prompt(message) {
    const [text, images] = [textOf(message, "text"), partsOf(message, "image")];
    if (message.automatic) return folded(`Added by Veil or a hook: ${text.slice(0, 200)}`, text);
    const { fork, rewind } = this.#actions;
    const header = h(
      "header.row",
      h("b", "You"),
      h("span.grow", moment(message.created_at)),
      message.task_id && h("a.button.plain", { href: `#/tasks/${message.task_id}` }, "Diff"),
      button("Fork before", () => fork(message.seq - 1), ".plain"),
      button("Take back", () => rewind(message.seq - 1, { text, images }), ".plain"),
    );
    return h("section.prompt", header, h("p.text", text), images.map(imageOf));
  }

  #note({ parts: [part], provider, model }) {
    if (part.type === "summary") return folded(`A summary of messages 1 to ${part.through}`, part.text);
    if (part.kind !== "switch") return h("p.remark.text", part.text);
    return h("section.switch", { "data-provider": provider, "data-model": model }, h("header.row"), h("p", part.text));
  }
}
