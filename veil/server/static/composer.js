// The box that sends a message, steers a running turn, or stops it.

import { all } from "./api.js";
import { action, button, fill, h, select, toast } from "./dom.js";

const MODES = [
  ["", "Mode: as configured"],
  ["default", "Ask first"],
  ["acceptEdits", "Accept edits"],
  ["plan", "Plan only"],
  ["bypassPermissions", "Never ask"],
];

/** What was typed and chosen, by session, so that it survives a look at another view. */
const kept = new Map();

export const keepChoices = (from, to) => kept.set(to, { ...kept.get(from), text: "" });

const base64 = (file) =>
  new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result.split(",")[1]);
    reader.onerror = () => reject(reader.error);
    reader.readAsDataURL(file);
  });

export class Composer {
  #running = false;
  #files = [];
  #attached = h(".row");
  #submit = h("button.primary");
  #box = h("textarea", { rows: 1, "aria-label": "Message" });
  #stop;
  #choices;
  #kept;

  /** `handlers` has `send(body)` and, for a stored session, `steer(text)` and `stop()`. */
  constructor(key, handlers, ...moreChoices) {
    if (!kept.has(key)) kept.set(key, { text: "" });
    this.#kept = kept.get(key);
    this.#box.value = this.#kept.text;
    this.#stop = button("Stop", () => handlers.stop(), ".danger");
    this.#choices = h(".row.grow", moreChoices, this.#choice("Permission mode", "permission_mode", MODES));
    const onsubmit = action(() => this.#send(handlers));
    const controls = h(".row", this.#choices, this.#stop, this.#submit);
    this.element = h("form.composer", { onsubmit }, this.#attached, this.#box, controls);
    this.#box.addEventListener("input", () => (this.#kept.text = this.#box.value));
    this.#box.addEventListener("paste", (event) => this.#attach(event, event.clipboardData.files));
    this.#box.addEventListener("drop", (event) => this.#attach(event, event.dataTransfer.files));
    this.#box.addEventListener("keydown", (event) => {
      if (event.key === "Escape" && this.#running) this.#stop.click();
      if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
      event.preventDefault();
      this.element.requestSubmit();
    });
    this.running = false;
    this.#offerProviders().catch((error) => error.kind === "settings" || toast(error.message));
  }

  set running(running) {
    this.#running = running;
    this.#stop.hidden = !running;
    this.#submit.textContent = running ? "Steer" : "Send";
    this.#box.placeholder = running ? "Steer the running turn. Esc stops it." : "Message the agent";
  }

  get options() {
    return { prefer: this.#kept.prefer || null, permission_mode: this.#kept.permission_mode || null };
  }

  focus() {
    this.#box.focus();
  }

  /** Put text before whatever is typed already. */
  restore(text) {
    this.#kept.text = this.#box.value = [text, this.#box.value].filter(Boolean).join("\n");
    this.focus();
  }

  #choice(label, name, options) {
    const element = select(label, options, this.#kept[name]);
    element.addEventListener("change", () => (this.#kept[name] = element.value));
    return element;
  }

  async #offerProviders() {
    const providers = (await all("/providers")).map(({ name }) => [name, `${name} first`]);
    const options = [["", "Providers: as configured"], ...providers];
    if (providers.length > 1) this.#choices.append(this.#choice("Provider", "prefer", options));
  }

  #attach(event, files) {
    const images = [...files].filter((file) => file.type.startsWith("image/"));
    if (!images.length) return;
    event.preventDefault();
    this.#setFiles([...this.#files, ...images]);
  }

  #setFiles(files) {
    this.#files = files;
    const without = (file) => () => this.#setFiles(files.filter((other) => other !== file));
    fill(this.#attached, files.map((file) => button(`${file.name} ×`, without(file))));
  }

  async #send({ send, steer }) {
    const prompt = this.#box.value;
    if (!prompt.trim()) return;
    this.#kept.text = this.#box.value = "";
    try {
      if (this.#running && (await steer(prompt))) return;
      await send({ prompt, images: await Promise.all(this.#files.map(base64)), ...this.options });
      this.#setFiles([]);
    } catch (error) {
      this.restore(prompt);
      throw error;
    }
  }
}
