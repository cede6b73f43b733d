// The conversation, whichever engines took part in it.

import { post } from "./api.js";
import { CallView, imageOf } from "./calls.js";
import { button, fill, h } from "./dom.js";
import { markdown } from "./markdown.js";
import { colour, engine, moment } from "./words.js";

const folded = (label, text) => h("details.aside", h("summary", label), h("p.text", text));
const texts = (message, type) => message.parts.filter((part) => part.type === type).map((part) => part.text);

/** A reply that is still being written. */
class Draft {
  #text = "";
  #parsed = 0;
  #parsing = false;
  #thought = h("p.text.muted");
  #prose = h(".prose");
  element = h(".draft", this.#thought, this.#prose);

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
      fill(this.#prose, await post("/markdown", { text }).then(markdown, () => text));
      await new Promise((resolve) => setTimeout(resolve, 80 + text.length / 50));
    }
    this.#parsing = false;
  }
}

export class Transcript {
  element = h(".transcript", { role: "log", "aria-label": "Transcript", "aria-live": "off" });
  #cwd;
  #actions;
  #calls = new Map();
  /** The stretch of messages that one provider is adding to. */
  #run = null;
  #speaker = {};
  #draft = null;

  /** `actions` has `fork(seq)` and `rewind(seq, text)`, each with the last message to keep. */
  constructor(cwd, actions) {
    this.#cwd = cwd;
    this.#actions = actions;
  }

  clear() {
    fill(this.element);
    this.#calls.clear();
    [this.#run, this.#draft, this.#speaker] = [null, null, {}];
  }

  add(message, tree) {
    if (message.role === "assistant") this.#addAnswer(message, tree);
    else if (message.role === "tool") this.#calls.get(message.parts[0].call_id)?.finish(message.parts[0]);
    else this.#addBetween(message.role === "user" ? this.#prompt(message) : this.#note(message));
  }

  started(call) {
    this.#calls.get(call.id)?.start();
  }

  /** The reply that `speaker`, a provider and model, is writing. */
  draft(speaker) {
    if (!this.#draft) {
      this.#draft = new Draft();
      this.#runOf(speaker).append(this.#draft.element);
    }
    return this.#draft;
  }

  dropDraft() {
    this.#draft?.element.remove();
    this.#draft = null;
  }

  #runOf({ provider, model }) {
    if (!this.#run || provider !== this.#speaker.provider) {
      this.#run = h("section.run", { style: colour(provider) }, h("header", engine(provider, model)));
      this.element.append(this.#run);
    }
    this.#speaker = { provider, model };
    return this.#run;
  }

  #addBetween(element) {
    this.dropDraft();
    if (this.#run?.childElementCount === 1) this.#run.remove();
    this.#run = null;
    this.element.append(element);
  }

  #addAnswer(message, tree) {
    this.dropDraft();
    const run = this.#runOf(message);
    const thought = texts(message, "reasoning").join("\n\n");
    if (thought.trim()) run.append(folded("Thinking", thought));
    if (tree) run.append(h(".prose", markdown(tree)));
    if (message.partial) run.append(h("p.remark", "The reply broke off here."));
    for (const call of message.parts.filter((part) => part.type === "tool_call")) {
      const view = new CallView(call, this.#cwd);
      this.#calls.set(call.id, view);
      run.append(view.element);
    }
  }

  #prompt(message) {
    const text = texts(message, "text").join("\n\n");
    if (message.automatic) return folded("Added by Veil or a hook", text);
    const { fork, rewind } = this.#actions;
    const header = h(
      "header.row",
      h("b", "You"),
      h("span.grow", moment(message.created_at)),
      button("Fork before", () => fork(message.seq - 1), ".plain"),
      button("Take back", () => rewind(message.seq - 1, text), ".plain"),
    );
    const images = message.parts.filter((part) => part.type === "image").map(imageOf);
    return h("section.prompt", header, h("p.text", text), images);
  }

  #note({ parts: [part], provider, model }) {
    if (part.type === "summary") return folded("Earlier messages were summarised for the model", part.text);
    if (part.kind !== "switch") return h("p.remark", part.text);
    const from = this.#speaker.provider !== provider && this.#speaker.provider;
    const header = h(
      "header.row",
      h("b", from ? "Engine changed" : "Engine"),
      from && [engine(from), h("span", { role: "img", "aria-label": "to" }, "→")],
      engine(provider, from ? null : model),
    );
    return h("section.switch", { style: colour(provider) }, header, h("p", part.text));
  }
}
