// The commands that a session's agent has left running, such as a dev server.

import { get, post } from "./api.js";
import { block } from "./calls.js";
import { deliberate, h } from "./dom.js";
import { live } from "./live.js";
import { printable } from "./words.js";

export async function processList(signal, sessionPath) {
  const unfolded = new Set();
  const view = ({ id, command, started_at, running, exit_status, recent_output, state }, refresh) => {
    const name = `process ${id} ${started_at}`;
    const stop = () => post(`${sessionPath}/processes/${id}/stop`).then(refresh);
    const outcome = h(`span.outcome${exit_status ? ".bad" : ""}`, state);
    const summary = h("summary", { "data-key": name }, h("code", printable(command.slice(0, 300))), outcome);
    const ontoggle = ({ target }) => (target.open ? unfolded.add(name) : unfolded.delete(name));
    const details = h("details.call.grow", { open: unfolded.has(name), ontoggle }, summary, block(recent_output || "No output yet."));
    return h(".row", details, running && deliberate("End", name, stop, ".danger"));
  };
  const draw = (found, refresh) => found.length > 0 && [h("b", "In the background"), found.map((one) => view(one, refresh))];
  const { element } = await live(signal, () => get(`${sessionPath}/processes`), draw);
  element.className = "processes";
  return element;
}
