// The view that starts a session.

import { call, ignore, post } from "./api.js";
import { freshChoices } from "./choices.js";
import { Composer } from "./composer.js";
import { fill, h } from "./dom.js";
import { Draft, saved } from "./drafts.js";
import { openSession } from "./sidebar.js";
import { engine } from "./words.js";

export async function startView(signal) {
  const [draft, about] = [Draft.named("new"), h(".about")];
  const choices = await freshChoices("choices:new", "chat", ({ chain }, { description }, { prefer }) => {
    const names = new Set([prefer, ...chain].filter(Boolean).map((route) => route.split("/")[0]));
    fill(about, h(".row", [...names].map((name, index) => [index > 0 && "→", engine(name)])), h("p.muted", description));
  });
  let path;
  const deliver = async ({ text, images, key }) => {
    const { agent, options, chosen } = choices.read();
    const send = (path) => post(`${path}/messages`, { prompt: text, images: images.map(({ data }) => data), steer: true, ...options }, key);
    if (path) return send(path); // it was written before the first one had arrived
    const { session_id } = await post("/sessions", { agent }, key);
    const made = `/sessions/${session_id}`;
    try {
      await call("PATCH", made, { choices: chosen });
      await send(made);
    } catch (error) {
      if (error.status) await call("DELETE", made).catch(ignore);
      throw error;
    }
    path = made;
    draft.rename(session_id);
    saved.set("choices:new", null);
    if (!signal.aborted) openSession(session_id);
  };
  const composer = new Composer(draft, "Message", { send: () => draft.send(deliver), commands: choices.commands }, choices.controls);
  await choices.load();
  return h(".start", h("h1", "One conversation, any engine"), about, composer.offer("Send", "Message the agent").element);
}
