// What waits for the user: calls to approve and questions to answer. The tab's title says so too.

import { all, call, get, ignore, post, query } from "./api.js";
import { argumentsOf, diffOf, subject } from "./calls.js";
import { action, button, deliberate, empty, fill, h, select } from "./dom.js";
import { kept, saved } from "./drafts.js";
import { markdown } from "./markdown.js";
import { printable } from "./words.js";

const watchers = new Set();
let pending = [];
let [asked, answered] = [0, 0];
let title = null;

export function setTitle(name) {
  title = name;
  document.title = [pending.length > 0 && `(${pending.length}) Waiting`, name, "Veil"].filter(Boolean).join(" · ");
}

export async function refreshRequests() {
  const mine = ++asked;
  const found = await all("/approvals?elsewhere=true");
  if (mine < answered) return;
  [pending, answered] = [found, mine];
  for (const mark of document.querySelectorAll(".waiting-count")) {
    mark.hidden = !pending.length;
    if (mark.textContent !== String(pending.length)) mark.textContent = pending.length;
  }
  setTitle(title);
  for (const watcher of watchers) watcher(pending);
}

/** Give `watcher` the open requests, now and after each look at them. */
export function watchRequests(signal, watcher) {
  if (signal.aborted) return;
  watchers.add(watcher);
  signal.addEventListener("abort", () => watchers.delete(watcher));
  watcher(pending);
}

/** By the call, since a request that is put again after a restart has a new id. */
const draftName = (kind, { task_id, request }) => `${kind}:${task_id}:${request.call?.id ?? request.call_id}`;

/** A plan goes with the edits that the user has made to it. */
export async function answer(item, text, { key, provider } = {}) {
  const body = { answer: text, plan: saved.get(draftName("plan", item)), provider };
  await post(`/approvals/${item.approval_id}`, body, key).finally(() => refreshRequests().catch(ignore));
  for (const kind of ["answer", "plan"]) saved.set(draftName(kind, item), null);
}

/** The prefix keeps a reason such as "ok" from being read as a yes. */
export const denial = (reason) => (reason ? `No: ${reason}` : "no");

/** A plan to read or to edit, and a choice of who carries it out. */
function planParts(item) {
  const [prose, who] = [h(".prose"), h("span")];
  const editor = kept(h("textarea", { "aria-label": "The plan", rows: 16, hidden: true }, item.request.plan), draftName("plan", item));
  const render = async () => fill(prose, await call("POST", "/markdown", { text: editor.value }).then(markdown, () => editor.value));
  const flip = async () => {
    if (!editor.hidden) await render();
    [prose.hidden, editor.hidden, edit.textContent] = editor.hidden ? [true, false, "Preview"] : [false, true, "Edit"];
    editor.focus();
  };
  const edit = button("Edit", flip, ".plain");
  const offer = ({ providers }) => {
    const options = [["", "On the same provider"], ...providers.map((name) => [name, `On ${name}`])];
    if (providers.length > 1) fill(who, select("Who carries it out", options));
  };
  render();
  get(query("/setup", { session_id: item.session_id })).then(offer, ignore);
  return { body: [prose, editor], controls: [who, edit], provider: () => who.firstChild?.value || null };
}

function card(item, withLink) {
  const { approval_id, session_id, title, request, elsewhere } = item;
  const plan = request.plan && planParts(item);
  const give = async (text) => {
    await answer(item, text, { provider: plan ? plan.provider() : null });
    document.querySelector(".composer textarea")?.focus();
  };
  const choice = (label, text, spec) => deliberate(label, approval_id, () => give(text), spec);
  const form = ({ heading, body, field, choices, submit, read }) => {
    const input = kept(h("input.grow", { "aria-label": field, placeholder: field, required: !read }), draftName("answer", item));
    const onsubmit = action(() => give((read ?? String)(input.value.trim())));
    const controls = elsewhere ? h("p.muted", "Answer it in the terminal or editor that runs this turn.") : h(".row", choices, input, submit);
    const link = withLink && h("a", { href: `#/sessions/${session_id}` }, title || session_id);
    return h("form.request", { onsubmit, "aria-label": request.type }, link, body, h("footer", heading, controls));
  };
  if (request.type === "question") {
    return form({
      body: [h("b", "The agent asks"), h("p.text", printable(request.text))],
      field: "Your answer",
      choices: request.options.map((option) => choice(option, option)),
      submit: deliberate("Answer", approval_id, null, ".primary"),
    });
  }
  if (plan) {
    return form({
      body: [h("p.muted", printable(request.reason)), plan.body],
      heading: h(".row", h("b.grow", "Carry out this plan?"), !elsewhere && plan.controls),
      field: "What should change",
      choices: [choice("Yes, asking first", "once", ".primary"), choice("Yes, accepting edits", "session")],
      submit: deliberate("Send back", approval_id, null),
      read: denial,
    });
  }
  const { diff, grant, savable } = request;
  return form({
    body: [h("p.muted", printable(request.reason)), diff ? diffOf(diff) : argumentsOf(request.call)],
    heading: [
      h("p.asked", h("b", `Allow ${printable(request.call.name)}?`), h("code", printable(subject(request.call).slice(0, 1000)))),
      grant && !elsewhere && h("p.muted", `For the session${savable ? ", or always" : ""}, this allows `, h("code", printable(grant)), "."),
    ],
    field: "Reason, if you deny",
    choices: [choice("Allow once", "once", ".primary"), grant && choice("Allow for the session", "session"), savable && choice("Allow always", "save")],
    submit: deliberate("Deny", approval_id, null, ".danger"),
    read: denial,
  });
}

/** Those of one session, or all. A card stays as it is while it is open, with whatever is typed in it. */
export function requestList(signal, sessionId) {
  const element = h(".requests", { "aria-live": "polite" });
  const cards = new Map();
  watchRequests(signal, (open) => {
    const shown = open.filter((item) => !sessionId || item.session_id === sessionId);
    for (const [id, old] of cards) {
      if (shown.some((item) => item.approval_id === id)) continue;
      old.remove();
      cards.delete(id);
    }
    for (const item of shown.filter(({ approval_id }) => !cards.has(approval_id))) {
      cards.set(item.approval_id, element.appendChild(card(item, !sessionId)));
    }
  });
  return element;
}

export function approvalsView(signal) {
  const none = empty("Nothing is waiting", "Calls that need approval, and agents' questions, come here.");
  setTitle("Approvals");
  return h(".report", h("h1", "Approvals"), requestList(signal), none);
}
