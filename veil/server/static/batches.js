// A batch's progress, and its rows.

import { get, list, post, query } from "./api.js";
import { setTitle } from "./approvals.js";
import { badge, button, confirmed, deliberate, h, table } from "./dom.js";
import { live } from "./live.js";
import { standing, stopOrResume } from "./task.js";
import { cost, count, engine, printable, short } from "./words.js";

const INPUT_CHARACTERS = 300;

/** Each count is a link to its rows. */
export function batchCard({ batch_id, title, total, done, counts, tokens, cost_usd, estimated, providers, paused, pause_reason, sleeping_until }, refresh, chosen) {
  const cancel = async () => {
    if (!(await confirmed(`Cancel the ${count(total - done, "unfinished task")} of this batch?`, "Cancel them"))) return;
    await post(`/batches/${batch_id}/cancel`).then(refresh);
  };
  const started = Object.entries(counts).filter(([status]) => status !== "queued");
  const share = ([status, count]) => h(`i.${status}`, { style: { width: `${(100 * count) / total}%` } });
  const meter = { role: "progressbar", "aria-label": title, "aria-valuemax": total, "aria-valuenow": done };
  const filter = ([status, count]) => {
    const attributes = { href: `#/batches/${batch_id}/${status}`, "data-key": batch_id + status, "aria-current": status === chosen && "true" };
    return h(`a.badge.${status}`, attributes, `${count} ${paused && status === "queued" ? "not started" : status}`);
  };
  return h(
    "section.batch",
    h(
      ".row",
      h("a", { href: `#/batches/${batch_id}`, "data-key": batch_id }, h("b", title)),
      h(".grow", paused ? badge("paused") : sleeping_until && standing({ status: "running", sleeping_until })),
      `${done} of ${total}`,
      paused && deliberate("Resume", batch_id, () => post(`/batches/${batch_id}/resume`).then(refresh)),
      done < total && button("Cancel", cancel, ".plain", `${batch_id}-cancel`),
    ),
    h(".progress", meter, started.sort().map(share)),
    paused && pause_reason && h("p.muted.text", pause_reason),
    h(
      ".row.muted",
      Object.entries(counts).map(filter),
      h(".row.grow", providers.map((provider) => engine(provider))),
      `${short(tokens)} tokens${cost_usd == null ? "" : ` · ${cost({ cost_usd, estimated })}`}`,
    ),
  );
}

/** Rows are made from one template, so their inputs tell them apart, and their titles do not. */
function inputOf({ input }) {
  const text = (value) => (typeof value === "string" ? value : JSON.stringify(value));
  const whole = input?.constructor === Object ? Object.entries(input).map(([name, value]) => `${name}: ${text(value)}`).join(", ") : text(input);
  // Prompts that were given whole differ in their ends, too.
  const half = INPUT_CHARACTERS / 2;
  return printable(whole.length > INPUT_CHARACTERS ? `${whole.slice(0, half)} … ${whole.slice(-half)}` : whole);
}

export async function batchView(signal, id, status) {
  const rows = (items, paused, refresh) => {
    const row = (task) => [
      String(task.row),
      paused && task.status === "queued" ? badge("paused") : standing(task),
      [h("a", { href: `#/sessions/${task.session_id}`, "data-key": task.task_id }, inputOf(task)), task.error && h("p.muted", task.error.message)],
      engine(task.provider),
      task.steps > 0 && cost(task.usage),
      stopOrResume(task, refresh),
    ];
    return table([">Row", "Status", "Input", "Provider", ">Cost", ">"], items.map(row));
  };
  const { element } = await live(
    signal,
    async (count) => ({ batch: await get(`/batches/${id}`), ...(await list(query(`/batches/${id}/tasks`, { status }), count)) }),
    ({ batch, items }, refresh) => [
      batchCard(batch, refresh, status),
      status && h("p.muted.filtered", `${items.length ? "Only the" : "There are no"} ${status} rows. `, h("a", { href: `#/batches/${id}` }, "Show all")),
      items.length > 0 && rows(items, batch.paused, refresh),
    ],
  );
  setTitle("Batch");
  return h(".report", h("h1", "Batch"), element);
}
