// The form around a draft: its keys, its buttons, and the list of slash commands.

import { button, composing, fill, h, toast } from "./dom.js";

const COMMANDS_SHOWN = 8;

/** Offers the commands that fit, while the box holds nothing but the start of one. */
class CommandMenu {
  element = h(".commands", { role: "listbox", "aria-label": "Commands" });
  #draft;
  #load;
  /** Loaded each time that a command is begun. */
  #commands = null;
  #fitting = [];
  #chosen = 0;

  constructor(draft, load) {
    [this.#draft, this.#load] = [draft, load];
  }

  async update() {
    const typed = /^\/(\S*)$/.exec(this.#draft.box.value)?.[1].toLowerCase();
    if (typed == null) return this.close();
    const [text, commands] = [this.#draft.box.value, await (this.#commands ??= this.#load().catch(() => []))];
    if (text !== this.#draft.box.value) return;
    const place = ({ name }) => name.toLowerCase().indexOf(typed);
    const fitting = commands.filter((command) => place(command) >= 0);
    this.#show(fitting.sort((a, b) => place(a) - place(b) || a.name.localeCompare(b.name)).slice(0, COMMANDS_SHOWN));
  }

  /** Whether it has used the key. Enter on a whole name is left to send it. */
  handles({ key, shiftKey }) {
    const [fitting, step] = [this.#fitting, { ArrowDown: 1, ArrowUp: -1 }[key]];
    if (!fitting.length || shiftKey) return false;
    const command = fitting[this.#chosen];
    if (step) this.#show(fitting, (this.#chosen + step + fitting.length) % fitting.length);
    else if (key === "Escape") this.close();
    else if (key === "Tab" || (key === "Enter" && this.#draft.box.value !== `/${command.name}`)) this.#take(command);
    else return false;
    return true;
  }

  close() {
    this.#commands = null;
    this.#show([]);
  }

  #take({ name }) {
    this.#draft.text = `/${name} `;
    this.#draft.box.focus();
    this.close();
  }

  #show(fitting, chosen = 0) {
    if (!fitting.length && !this.#fitting.length) return;
    [this.#fitting, this.#chosen] = [fitting, chosen];
    const option = (command, index) =>
      h(
        ".row",
        { role: "option", "aria-selected": String(index === chosen), onclick: () => this.#take(command) },
        h("code", `/${command.name} ${command.argument_hint ?? ""}`.trim()),
        h("span.muted.grow", command.description),
      );
    fill(this.element, fitting.map(option));
  }
}

export class Composer {
  #draft;
  #menu;
  #stop;
  #submit = h("button.primary");

  /** `send()` sends the draft, `stop()` stops the turn, and `commands()` loads them. `controls` go below the box. */
  constructor(draft, label, { send, stop, commands }, ...controls) {
    this.#draft = draft;
    this.#menu = new CommandMenu(draft, commands);
    this.#stop = button("Stop", stop, ".danger");
    draft.box.ariaLabel = label;
    const picker = h("input", { type: "file", accept: "image/png,image/jpeg,image/gif,image/webp", multiple: true, hidden: true });
    picker.addEventListener("change", () => {
      draft.attach([...picker.files]);
      picker.value = "";
    });
    const onsubmit = (event) => {
      event.preventDefault();
      this.#menu.close();
      send().catch((error) => toast(error.message));
    };
    const events = { onsubmit, oninput: () => this.#menu.update(), onkeydown: (event) => this.#press(event) };
    const attach = button("Attach", () => picker.click(), ".plain");
    const row = h(".row", h(".row.grow", controls), h(".row", picker, attach, this.#stop, this.#submit));
    this.element = h("form.composer", events, this.#menu.element, draft.element, row);
  }

  /** What sending will do, as the button's word and the empty box's. */
  offer(verb, hint, { stoppable = false } = {}) {
    if (this.#submit.textContent !== verb) this.#submit.textContent = verb;
    this.#draft.box.placeholder = hint;
    this.#stop.hidden = !stoppable;
    return this;
  }

  #press(event) {
    if (event.target !== this.#draft.box || composing(event)) return;
    if (this.#menu.handles(event)) return event.preventDefault();
    if (event.key === "Escape" && !this.#stop.hidden) this.#stop.click();
    if (event.key !== "Enter" || event.shiftKey) return;
    event.preventDefault();
    this.element.requestSubmit();
  }
}
