// Tasks and batches, with their progress.

import { get, list, poll, post } from "./api.js";
import { action, badge, button, confirmed, empty, fill, h, table, whenChanged } from "./dom.js";
import { dollars, engine, moment, short } from "./words.js";

const PAGE = 50;
const UNFINISHED = ["queued", "running", "waiting"];

function taskTable(tasks, refresh) {
  const row = ({ task_id, session_id, status, title, error, provider, steps, usage, created_at }) => {
    const verb = UNFINISHED.includes(status) ? "Cancel" : status !== "completed" && "Resume";
    const change = () => post(`/tasks/${task_id}/${verb.toLowerCase()}`).then(refresh);
    const link = h("a", { href: `#/sessions/${session_id}`, "data-key": task_id }, title || task_id);
    return [
      badge(status),
      [link, error && h("p.muted", error.message)],
      engine(provider),
      String(steps),
      steps > 0 && dollars(usage.cost_usd, usage.estimated),
      moment(created_at),
      verb && button(verb, change, "", `${task_id}-change`),
    ];
  };
  return table(["Status", "Task", "Provider", ">Steps", ">Cost", ">Created", ">"], tasks.map(row));
}

function batchCard({ batch_id, title, total, done, counts, tokens, cost_usd, providers }, refresh) {
  const cancel = async () => {
    if (!(await confirmed(`Cancel the ${total - done} unfinished tasks of this batch?`, "Cancel them"))) return;
    await post(`/batches/${batch_id}/cancel`).then(refresh);
  };
  const started = Object.entries(counts).filter(([status]) => status !== "queued");
  const share = ([status, count]) => h(`i.${status}`, { style: { width: `${(100 * count) / total}%` } });
  const meter = { role: "progressbar", "aria-label": title, "aria-valuemax": total, "aria-valuenow": done };
  return h(
    "section.batch",
    h(
      ".row",
      h("a.grow", { href: `#/batches/${batch_id}`, "data-key": batch_id }, h("b", title)),
      `${done} of ${total}`,
      done < total && button("Cancel", cancel, ".plain", `${batch_id}-cancel`),
    ),
    h(".progress", meter, started.sort().map(share)),
    h(
      ".row.muted",
      Object.entries(counts).map(([status, count]) => h(`span.badge.${status}`, `${count} ${status}`)),
      h(".row.grow", providers.map((provider) => engine(provider))),
      `${short(tokens)} tokens${cost_usd == null ? "" : ` · ${dollars(cost_usd)}`}`,
    ),
  );
}

/** A part of a view that stays current. `load(count)` gives a page, which `draw(page, refresh)` shows. */
async function live(signal, step, load, draw) {
  const element = h("div");
  let wanted = step;
  const showMore = () => {
    wanted += step;
    return refresh();
  };
  const show = whenChanged((page) => fill(element, draw(page, refresh), page.more && button("Show more", showMore, ".plain")));
  const refresh = async () => show(await load(wanted));
  await refresh();
  poll(signal, refresh);
  return { element, refresh };
}

export async function tasksView(signal) {
  const none = () => empty("No tasks yet", "Queue one above, or run veil task in a terminal.");
  const [batches, tasks] = await Promise.all([
    live(
      signal,
      5,
      (count) => list("/batches", count),
      ({ items }, refresh) => items.length > 0 && [h("h2", "Batches"), items.map((one) => batchCard(one, refresh))],
    ),
    live(
      signal,
      PAGE,
      (count) => list("/tasks", count),
      ({ items }, refresh) => (items.length ? [h("h2", "Latest"), taskTable(items, refresh)] : none()),
    ),
  ]);
  const label = "A job for the background";
  const input = h("input.grow", { "aria-label": label, placeholder: label, required: true });
  const onsubmit = action(async () => {
    await post("/tasks", { prompt: input.value });
    input.value = "";
    await tasks.refresh();
  });
  const form = h("form.row", { onsubmit }, input, h("button.primary", "Queue"));
  return h(".report", h("h1", "Tasks"), form, batches.element, tasks.element);
}

export async function batchView(signal, id) {
  const { element } = await live(
    signal,
    PAGE,
    async (count) => ({ batch: await get(`/batches/${id}`), ...(await list(`/batches/${id}/tasks`, count)) }),
    ({ batch, items }, refresh) => [batchCard(batch, refresh), items.length > 0 && taskTable(items, refresh)],
  );
  return h(".report", h("h1", "Batch"), element);
}
