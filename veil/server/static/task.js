// One task, to review: its changes, or its racers side by side.

import { get, ignore, post, query } from "./api.js";
import { setTitle } from "./approvals.js";
import { fileList, report, writing } from "./changes.js";
import { badge, button, confirmed, deliberate, fill, h } from "./dom.js";
import { live } from "./live.js";
import { RESUMABLE, activity, duration, engine, moment, printable, spent } from "./words.js";

const UNFINISHED = ["queued", "running", "waiting"];

const checked = (verified) => verified != null && badge(verified ? "completed" : "failed", verified ? "check passed" : "check failed");

export function standing(task) {
  const until = task.sleeping_until && h("small.muted", "until ", moment(task.sleeping_until));
  const undecided = task.status === "completed" && task.race.length > 0 && !task.provider;
  return h(".standing", undecided ? badge("waiting", "awaits a pick") : badge(activity(task)), until, checked(task.verified));
}

export function stopOrResume({ task_id, status }, refresh) {
  const verb = UNFINISHED.includes(status) ? "Cancel" : RESUMABLE.includes(status) && "Resume";
  return verb && deliberate(verb, task_id, () => post(`/tasks/${task_id}/${verb.toLowerCase()}`).then(refresh));
}

/** It is filled in once the task has stopped. */
function changesOf(taskId, { status, name }) {
  const element = h("div");
  const show = (changes) => fill(element, fileList(changes), !changes.files.length && h("p.muted", "No files changed."));
  if (!UNFINISHED.includes(status)) get(query(`/tasks/${taskId}/diff`, { provider: name })).then(show, (error) => fill(element, h("p.bad", error.message)));
  return element;
}

function answerOf({ task_id }) {
  const element = h("div");
  const show = ({ output, session_id }) => {
    const text = typeof output === "string" ? output : output != null && JSON.stringify(output);
    fill(element, text && h("p.text.answer", text), h("a", { href: `#/sessions/${session_id}` }, "Transcript"));
  };
  get(`/tasks/${task_id}`).then(show, ignore);
  return element;
}

function racerView(task, racer, refresh) {
  const { name, provider, model, status, verified, usage, seconds, files, changed_tests, chosen, error } = racer;
  const pick = async () => {
    report(`Took ${name}'s changes to`, await writing(`/tasks/${task.task_id}/pick`, { provider: name }));
    await refresh();
  };
  const canPick = !chosen && (files > 0 || status === "completed") && !UNFINISHED.includes(task.status);
  return h(
    "section.racer",
    { "aria-label": name },
    h(".row", engine(provider, model), badge(status), checked(verified), h("span.grow"), chosen && badge("completed", "taken"), canPick && deliberate("Pick", racer.task_id, pick, ".primary")),
    h("p.muted", `${duration(seconds)} · ${spent(usage)}`),
    answerOf(racer),
    changed_tests.length > 0 && h("p.warn", `It changed tests: ${printable(changed_tests.join(", "))}`),
    error && h("p.bad.text", error.message),
    changesOf(task.task_id, racer),
  );
}

function worktreeButtons({ task_id, worktree, status }, refresh) {
  const apply = async () => {
    report("Applied the changes to", await writing(`/tasks/${task_id}/apply`));
    await refresh();
  };
  const discard = async () => {
    if (await confirmed("Delete this task's worktree, with its changes?", "Discard")) await post(`/tasks/${task_id}/discard`).then(refresh);
  };
  return worktree && !UNFINISHED.includes(status) && [deliberate("Apply", task_id, apply, ".primary"), button("Discard", discard, ".danger")];
}

export async function taskView(signal, id) {
  const draw = (task, refresh) => {
    setTitle(task.title);
    return [
      h(".row", h("h1.grow", task.title), stopOrResume(task, refresh), !task.race.length && worktreeButtons(task, refresh)),
      h(".row.muted", standing(task), engine(task.provider), spent(task.usage), h("a", { href: `#/sessions/${task.session_id}` }, "Transcript")),
      task.error && h("p.bad.text", task.error.message),
      task.race.length ? h(".race", task.race.map((racer) => racerView(task, racer, refresh))) : changesOf(task.task_id, task),
    ];
  };
  return h(".report.wide", (await live(signal, () => get(`/tasks/${id}`), draw)).element);
}
