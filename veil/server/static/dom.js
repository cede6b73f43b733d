// Building elements. A string always becomes a text node: nothing on this page parses markup.

/** `h("a.button", {href, onclick}, "Open")`. Attributes and children that are null or false are left out. */
export function h(spec, ...children) {
  const [tag, ...classes] = spec.split(".");
  const element = document.createElement(tag || "div");
  if (classes.length) element.className = classes.join(" ");
  if (children[0]?.constructor === Object) {
    for (const [name, value] of Object.entries(children.shift())) {
      if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
      else if (name === "style") for (const pair of Object.entries(value)) element.style.setProperty(...pair);
      else if (value != null && value !== false) element.setAttribute(name, value === true ? "" : value);
    }
  }
  return append(element, children);
}

function append(element, children) {
  for (const child of children.flat(Infinity)) if (child != null && child !== false) element.append(child);
  return element;
}

/** Replace the children. Whichever had the focus keeps it, if its successor has the same `data-key`. */
export function fill(element, ...children) {
  const key = element.contains(document.activeElement) && document.activeElement.dataset.key;
  element.replaceChildren();
  append(element, children);
  if (key) element.querySelector(`[data-key="${CSS.escape(key)}"]`)?.focus({ preventScroll: true });
}

/** A function that calls `draw` only when its argument has changed, so that polling disturbs nothing. */
export function whenChanged(draw) {
  let last;
  return (value) => {
    const now = JSON.stringify(value);
    if (now === last) return;
    last = now;
    draw(value);
  };
}

let toastTimer;

export function toast(text, tone = "") {
  const box = document.getElementById("toast");
  [box.textContent, box.className] = [text, tone];
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => box.replaceChildren(), 8000);
}

/** An event handler that runs once at a time, and shows its failure. */
export function action(work) {
  let busy = false;
  return async (event) => {
    event?.preventDefault();
    if (busy) return;
    busy = true;
    try {
      await work(event);
    } catch (error) {
      toast(error.message);
    } finally {
      busy = false;
    }
  };
}

export const button = (label, work, spec = "", key = label) =>
  h(`button${spec}`, { type: "button", "data-key": key, onclick: action(work) }, label);

/** A button whose click is hard to take back. `subject` names what it acts on, for clicks.js. */
export function deliberate(label, subject, work, spec = "") {
  const key = `${label} ${subject}`;
  return h(`button${spec}`, { type: work ? "button" : null, "data-key": key, "data-acts": key, onclick: work ? action(work) : null }, label);
}

/** Whether the key belongs to an input method. Safari ends the composition before it reports that key. */
export const composing = (event) => event.isComposing || event.keyCode === 229;

export const empty = (title, ...words) => h(".empty", h("strong", title), h("p", ...words));

export const badge = (status, words = status) => h(`span.badge.${status}`, words);

/** A heading that starts with ">" aligns its column to the right. On a phone, each cell has its own heading. */
export function table(headings, rows) {
  const cell = (tag, index) => tag + (headings[index].startsWith(">") ? ".right" : "");
  const names = headings.map((name) => name.replace(">", ""));
  const head = names.map((name, index) => h(cell("th", index), { scope: "col" }, name));
  const body = rows.map((row) => h("tr", row.map((value, index) => h(cell("td", index), { "data-name": names[index] || null }, value))));
  return h(".scroll", h("table", h("thead", h("tr", head)), h("tbody", body)));
}

export function select(label, options, chosen) {
  const option = ([value, text]) => h("option", { value, selected: value === chosen }, text);
  return h("select", { "aria-label": label, title: label }, options.map(option));
}

export const checkbox = (label, attributes) => h("label.row", h("input", { type: "checkbox", ...attributes }), label);

/** Resolves to whether the user agreed. */
export function confirmed(question, verb, ...fields) {
  const buttons = h(
    ".row.end",
    h("button", { type: "button", onclick: () => dialog.close() }, "Cancel"),
    h("button.primary", { value: "yes", "data-acts": question }, verb),
  );
  const form = h("form", { method: "dialog" }, h("p.text", question), fields, buttons);
  const dialog = h("dialog", { "aria-label": verb }, form);
  document.body.append(dialog);
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.addEventListener("close", () => {
      dialog.remove();
      resolve(dialog.returnValue === "yes");
    });
  });
}
