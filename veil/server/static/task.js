// One task, to review: its changes, or its racers side by side.

import { get, post } from "./api.js";
import { setTitle } from "./approvals.js";
import { fileList, report, writing } from "./changes.js";
import { badge, button, confirmed, deliberate, fill, h } from "./dom.js";
import { live } from "./live.js";
import { RESUMABLE, activity, duration, engine, moment, spent } from "./words.js";

const UNFINISHED = ["queued", "running", "waiting"];

const checked = (verified) => verified != null && badge(verified ? "completed" : "failed", verified ? "check passed" : "check failed");

export const standing = (task) =>
  h(".standing", badge(activity(task)), task.sleeping_until && h("small.muted", "until ", moment(task.sleeping_until)), checked(task.verified));

export function stopOrResume({ task_id, status }, refresh) {
  const verb = UNFINISHED.includes(status) ? "Cancel" : RESUMABLE.includes(status) && "Resume";
  return verb && deliberate(verb, task_id, () => post(`/tasks/${task_id}/${verb.toLowerCase()}`).then(refresh));
}

/** It is filled in once the task has stopped. */
function changesOf({ task_id, status }) {
  const element = h("div");
  const show = (changes) => fill(element, fileList(changes), !changes.files.length && h("p.muted", "No files changed."));
  if (!UNFINISHED.includes(status)) get(`/tasks/${task_id}/diff`).then(show, (error) => fill(element, h("p.bad", error.message)));
  return element;
}

function racerView(task, racer, refresh) {
  const { provider, status, verified, usage, seconds, session_id, files, tests, error } = racer;
  const pick = async () => {
    report(`Took ${provider}'s changes to`, await writing(`/tasks/${task.task_id}/pick`, { provider }));
    await refresh();
  };
  const chosen = task.provider === provider;
  const canPick = !chosen && files > 0 && !UNFINISHED.includes(task.status);
  return h(
    "section.racer",
    { "aria-label": provider },
    h(".row", engine(provider), badge(status), checked(verified), h("span.grow"), chosen && badge("completed", "taken"), canPick && deliberate("Pick", racer.task_id, pick, ".primary")),
    h("p.muted", `${duration(seconds ?? 0)} · ${spent(usage)} · `, h("a", { href: `#/sessions/${session_id}` }, "Transcript")),
    tests?.length > 0 && h("p.warn", `It changed tests: ${tests.join(", ")}`),
    error && h("p.bad.text", error.message ?? error),
    changesOf(racer),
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
      task.race.length ? h(".race", task.race.map((racer) => racerView(task, racer, refresh))) : changesOf(task),
    ];
  };
  return h(".report.wide", (await live(signal, () => get(`/tasks/${id}`), draw)).element);
}
