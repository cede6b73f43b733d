// What turns did to files, as a diff, and taking that back.

import { get, post } from "./api.js";
import { setTitle } from "./approvals.js";
import { diffOf, lineCounts } from "./calls.js";
import { action, confirmed, deliberate, empty, fill, h, select, toast } from "./dom.js";
import { count, printable } from "./words.js";

const OPEN_LINES = 1500;

const total = (files, key) => files.reduce((sum, file) => sum + file[key], 0);
const summary = (files) => [`${count(files.length, "file")} changed `, lineCounts(total(files, "added"), total(files, "removed"))];

/** The first files are open. Only what is open is built. */
export function fileList({ files, warnings }) {
  let lines = 0;
  const view = ({ path, status, added, removed, diff }) => {
    const heading = h("summary", h("code", printable(path)), h("span.muted", status), h("span.outcome", lineCounts(added, removed)));
    const build = () => element.childElementCount === 1 && element.append(diffOf(diff));
    const element = h("details.call.file", { open: (lines += added + removed + 10) < OPEN_LINES, ontoggle: build }, heading);
    if (element.open) build();
    return element;
  };
  return h(".files", files.length > 0 && h("p.muted", summary(files)), warnings.map((text) => h("p.warn", text)), files.map(view));
}

/** A request that writes files. Where that would overwrite later changes, it asks first. Null if the user declines. */
export async function writing(path, body = {}) {
  try {
    return await post(path, body);
  } catch (error) {
    if (error.kind !== "conflict") throw error;
    return (await confirmed(error.message.replace(/--force .*/, "Overwrite them?"), "Overwrite")) ? post(path, { ...body, force: true }) : null;
  }
}

export function report(verb, changes) {
  if (changes) toast([`${verb} ${count(changes.files.length, "file")}.`, ...changes.warnings].join("\n"), "good");
}

/** A line for below a turn, if it changed anything. */
export async function changesLink({ task_id, session_id, worktree }) {
  const { files } = await get(`/tasks/${task_id}/diff`);
  return files.length > 0 && [summary(files), " ", h("a", { href: worktree ? `#/tasks/${task_id}` : `#/changes/${session_id}` }, "Review")];
}

export async function changesView(signal, id) {
  const { session } = await get(`/sessions/${id}/tree`);
  const path = `/sessions/${session.session_id}`;
  const scope = select("Which changes", [["false", "The last turn that changed files"], ["true", "The whole session"]]);
  const [controls, body] = [h(".row"), h("div")];
  const draw = async () => {
    const last = await get(`${path}/diff`);
    const changes = scope.value === "true" ? await get(`${path}/diff?all=true`) : last;
    const step = (verb, done) => async () => {
      // Another tab or a terminal may have run a turn, or undone this one, since it was drawn.
      const current = verb === "redo" || (await get(`${path}/diff`)).task_id === last.task_id;
      if (current) report(done, await writing(`${path}/${verb}`));
      else toast("The session has gone on, so nothing was undone. These are its changes now.");
      await draw();
    };
    const undo = last.files.length > 0 && deliberate("Undo the last turn", last.task_id, step("undo", "Undid the changes to"));
    fill(controls, undo, deliberate("Redo", last.task_id, step("redo", "Redid the changes to")));
    fill(body, fileList(changes), !changes.files.length && empty("No changes", "What a turn does to files shows here."));
  };
  scope.addEventListener("change", () => action(draw)());
  await draw();
  setTitle(`Changes · ${session.title}`);
  const back = h("a", { href: `#${path}` }, session.title || "New session");
  return h(".report", h(".row", h("h1.grow", "Changes"), scope, controls), h("p", back), body);
}
