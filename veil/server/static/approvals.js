// What waits for the user: calls to approve and questions to answer.

import { all, post } from "./api.js";
import { argumentsOf, diffOf } from "./calls.js";
import { action, button, empty, h } from "./dom.js";
import { printable } from "./words.js";

const lists = new Set();
let pending = [];

export async function refreshApprovals() {
  pending = await all("/approvals");
  const mark = document.getElementById("waiting");
  mark.hidden = !pending.length;
  mark.textContent = pending.length;
  for (const draw of lists) draw();
}

function card({ approval_id, session_id, title, request }, withLink) {
  const answer = async (text) => {
    await post(`/approvals/${approval_id}`, { answer: text }).finally(refreshApprovals);
    document.querySelector("main textarea")?.focus();
  };
  const link = withLink && h("a", { href: `#/sessions/${session_id}` }, title || session_id);
  const form = (label, attributes, submit, content) => {
    const input = h("input.grow", { "aria-label": label, placeholder: label, ...attributes });
    const onsubmit = action(() => submit(input.value.trim()));
    return h("form.request", { onsubmit, "aria-label": request.type }, link, content(input));
  };
  if (request.type === "question") {
    const options = request.options.map((option) => button(option, () => answer(option)));
    return form("Your answer", { required: true }, answer, (input) => [
      h("b", "The agent asks"),
      h("p.text", printable(request.text)),
      h(".row", options, input, h("button.primary", "Answer")),
    ]);
  }
  // The prefix keeps a reason such as "ok" from being read as a yes.
  const deny = (reason) => answer(reason ? `No: ${reason}` : "no");
  const { call, diff, grant } = request;
  return form("Reason, if you deny", {}, deny, (input) => [
    h("b", `Allow ${printable(call.name)}?`),
    h("p.muted", printable(request.reason)),
    diff ? [h("code", printable(String(call.arguments.path ?? ""))), diffOf(diff)] : argumentsOf(call),
    grant && h("p.muted", "For the session, this allows ", h("code", printable(grant)), "."),
    h(
      ".row",
      button("Allow once", () => answer("once"), ".primary"),
      grant && button("Allow for the session", () => answer("session")),
      input,
      h("button.danger", "Deny"),
    ),
  ]);
}

/** Those of one session, or all. A card stays as it is while it is open, with whatever is typed in it. */
export function requestList(signal, sessionId) {
  const element = h(".requests", { "aria-live": "polite" });
  const cards = new Map();
  const draw = () => {
    const shown = pending.filter((item) => !sessionId || item.session_id === sessionId);
    for (const [id, old] of cards) {
      if (shown.some((item) => item.approval_id === id)) continue;
      old.remove();
      cards.delete(id);
    }
    for (const item of shown.filter(({ approval_id }) => !cards.has(approval_id))) {
      cards.set(item.approval_id, element.appendChild(card(item, !sessionId)));
    }
  };
  lists.add(draw);
  signal.addEventListener("abort", () => lists.delete(draw));
  draw();
  return element;
}

export function approvalsView(signal) {
  const none = empty("Nothing is waiting", "Calls that need approval, and agents' questions, come here.");
  return h(".report", h("h1", "Approvals"), requestList(signal), none);
}
