// What the user has typed or attached stays in the browser until the server has it.

import { ignore } from "./api.js";
import { button, fill, h, toast } from "./dom.js";

/** Any value in localStorage. Saving null removes it. */
export const saved = {
  get: (name) => JSON.parse(localStorage.getItem(`draft:${name}`)),
  set(name, value) {
    try {
      if (value == null) localStorage.removeItem(`draft:${name}`);
      else localStorage.setItem(`draft:${name}`, JSON.stringify(value));
    } catch {
      toast("The browser has no room to keep this text over a reload.");
    }
  },
};

/** Have a field keep its text under this name, until `saved.set(name, null)`. */
export function kept(field, name) {
  field.value = saved.get(name) ?? field.value;
  field.addEventListener("input", () => saved.set(name, field.value || null));
  return field;
}

const outcome = (request) =>
  new Promise((resolve, reject) => {
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });

let database;

/** Images are too large for localStorage. */
async function imageStore(use) {
  const open = () => {
    const opening = indexedDB.open("drafts");
    opening.onupgradeneeded = () => opening.result.createObjectStore("images");
    return outcome(opening);
  };
  const transaction = (await (database ??= open())).transaction("images", "readwrite");
  return outcome(use(transaction.objectStore("images")));
}

async function imageIn(file) {
  const reader = new FileReader();
  await new Promise((resolve, reject) => {
    [reader.onload, reader.onerror] = [resolve, () => reject(reader.error)];
    reader.readAsDataURL(file);
  });
  return { name: file.name, media_type: file.type, data: reader.result.split(",")[1] };
}

const drafts = new Map();
const joined = (texts) => texts.filter(Boolean).join("\n");
const likeness = ({ text, images }) => JSON.stringify([text, images.map(({ data }) => data.length)]);

/** A message box with its images. It outlives the views that show it. */
export class Draft {
  box = h("textarea", { rows: 1 });
  #attached = h(".attachments");
  #sizer = h(".sizer", this.box);
  element = h("div", this.#attached, this.#sizer);
  #name;
  #images = [];
  /** The messages that have left the box, and that the server has not confirmed. */
  #outbox = [];
  /** The key of the last message that may have arrived although no reply did. */
  #unsure;
  #reading;
  #sending = Promise.resolve();

  static named(name) {
    if (!drafts.has(name)) drafts.set(name, new Draft(name));
    return drafts.get(name);
  }

  constructor(name) {
    this.#name = name;
    const { text = "", unsure } = saved.get(name) ?? {};
    [this.#unsure, this.box.value, this.#sizer.dataset.text] = [unsure, text, text];
    const show = (images) => images && this.#setImages([...images, ...this.#images]);
    this.#reading = imageStore((store) => store.get(name)).then(show, ignore);
    this.box.addEventListener("input", () => this.#saveText());
    this.box.addEventListener("paste", (event) => this.#take(event, event.clipboardData.files));
    this.box.addEventListener("drop", (event) => this.#take(event, event.dataTransfer.files));
  }

  /** It goes on under another name, and the old one is free. */
  rename(name) {
    this.forget();
    drafts.set((this.#name = name), this);
    this.#saveText();
    this.#setImages(this.#images);
  }

  forget() {
    const name = this.#name;
    drafts.delete(name);
    saved.set(name, null);
    imageStore((store) => store.delete(name)).catch(ignore);
  }

  set text(text) {
    this.box.value = text;
    this.#saveText();
  }

  attach(files) {
    const read = Promise.all(files.map(imageIn));
    const add = async () => this.#setImages([...this.#images, ...(await read)]);
    this.#reading = this.#reading.then(add).catch((error) => toast(`The image cannot be read: ${error.message}`));
  }

  /** Put a message before whatever is there already. */
  restore({ text, images }) {
    this.text = joined([text, this.box.value]);
    this.#setImages([...images, ...this.#images]);
  }

  /** Empty the box, and pass `{text, images, key}` to `deliver` after the earlier ones. If that fails, it all comes back. */
  async send(deliver, { withImages = true } = {}) {
    await this.#reading;
    const message = { text: this.box.value, images: withImages ? this.#images : [] };
    if (!message.text.trim() && !message.images.length) return;
    message.key = this.#unsure?.likeness === likeness(message) ? this.#unsure.key : crypto.randomUUID();
    this.#outbox.push(message);
    this.text = "";
    if (withImages) this.#setImages([]);
    const sent = this.#sending.then(() => this.#deliver(message, deliver));
    this.#sending = sent.catch(ignore);
    return sent;
  }

  async #deliver(message, deliver) {
    if (!this.#outbox.includes(message)) return;
    this.#unsure = { key: message.key, likeness: likeness(message) };
    this.#saveText();
    try {
      await deliver(message);
    } catch (error) {
      if (error.status) this.#unsure = undefined;
      for (const unsent of this.#outbox.splice(0).reverse()) this.restore(unsent);
      throw error;
    }
    this.#outbox.shift();
    this.#unsure = undefined;
    this.#saveText();
    this.#setImages(this.#images);
  }

  #take(event, files) {
    const images = [...files].filter((file) => file.type.startsWith("image/"));
    if (!images.length) return;
    // A spreadsheet's cells come as both text and a picture.
    if (!event.clipboardData?.getData("text/plain")) event.preventDefault();
    this.attach(images);
  }

  #saveText() {
    const text = joined([...this.#outbox.map((message) => message.text), this.box.value]);
    this.#sizer.dataset.text = this.box.value.slice(0, 5000);
    saved.set(this.#name, text || this.#unsure ? { text, unsure: this.#unsure } : null);
  }

  #setImages(images) {
    this.#images = images;
    const without = (image) => () => this.#setImages(images.filter((other) => other !== image));
    fill(this.#attached, images.map((image) => button(`${image.name ?? "Image"} ×`, without(image))));
    const [name, all] = [this.#name, [...this.#outbox.flatMap((message) => message.images), ...images]];
    imageStore((store) => (all.length ? store.put(all, name) : store.delete(name))).catch(ignore);
  }
}
