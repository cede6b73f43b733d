// The list of tasks and batches, and the box that queues a task.

import { list, post, query } from "./api.js";
import { setTitle } from "./approvals.js";
import { batchCard } from "./batches.js";
import { freshChoices } from "./choices.js";
import { Composer } from "./composer.js";
import { action, checkbox, empty, fill, h, select, table } from "./dom.js";
import { Draft, kept } from "./drafts.js";
import { live } from "./live.js";
import { standing, stopOrResume } from "./task.js";
import { cost, engine, moment } from "./words.js";

function taskTable(tasks, refresh) {
  const row = (task) => {
    const href = task.race.length || task.worktree ? `#/tasks/${task.task_id}` : `#/sessions/${task.session_id}`;
    return [
      standing(task),
      [h("a", { href, "data-key": task.task_id }, task.title || task.task_id), task.error && h("p.muted", task.error.message)],
      engine(task.provider),
      String(task.steps),
      task.steps > 0 && cost(task.usage),
      moment(task.created_at),
      stopOrResume(task, refresh),
    ];
  };
  return table(["Status", "Task", "Provider", ">Steps", ">Cost", ">Created", ">"], tasks.map(row));
}

async function taskBox(queued) {
  const [draft, label, racers] = [Draft.named("task"), "A job for the background", h(".row")];
  const verify = kept(h("input.grow", { "aria-label": "Check", placeholder: "A command that must pass, such as pytest" }), "verify");
  const worktree = checkbox("In a worktree");
  const choices = await freshChoices("choices:task", "task", ({ providers }) => {
    if (providers.length > 1 && !racers.hasChildNodes()) fill(racers, "Race:", providers.map((value) => checkbox(value, { value })));
  });
  const deliver = async ({ text, images, key }) => {
    const { agent, options } = choices.read();
    const race = [...racers.querySelectorAll(":checked")].map(({ value }) => value);
    if (race.length === 1) throw new Error("Choose at least two providers to race, or none.");
    const more = { ...(verify.value.trim() && { verify: verify.value }), ...(race.length > 0 && { race, prefer: null }) };
    await post("/tasks", { prompt: text, images: images.map(({ data }) => data), agent, worktree: worktree.control.checked, ...options, ...more }, key);
    queued();
  };
  const handlers = { send: () => draft.send(deliver), commands: choices.commands };
  const composer = new Composer(draft, label, handlers, choices.controls).offer("Queue", label);
  composer.element.append(h(".row.more", verify, worktree, racers));
  await choices.load();
  return composer.element;
}

export async function tasksView(signal) {
  setTitle("Tasks");
  const none = () => empty("No tasks yet", "Queue one above, or run veil task in a terminal.");
  const whose = select("Whose tasks", [["true", "Yours"], ["false", "All, with batches and sub-agents"]]);
  const [box, batches, tasks] = await Promise.all([
    taskBox(() => action(tasks.refresh)()).catch((error) => h("p.bad.text", error.message)),
    live(
      signal,
      (count) => list("/batches", count),
      ({ items }, refresh) => items.length > 0 && [h("h2", "Batches"), items.map((one) => batchCard(one, refresh))],
      { step: 3 },
    ),
    live(
      signal,
      (count) => list(query("/tasks", { top_level: whose.value }), count),
      ({ items }, refresh) => (items.length ? taskTable(items, refresh) : none()),
    ),
  ]);
  whose.addEventListener("change", () => action(tasks.refresh)());
  return h(".report", h("h1", "Tasks"), box, batches.element, h(".row.titled", h("h2.grow", "Latest"), whose), tasks.element);
}
