// One session, live, and the view that starts a new one.

import { all, call, follow, get, post } from "./api.js";
import { refreshApprovals, requestList } from "./approvals.js";
import { Composer, keepChoices } from "./composer.js";
import { badge, button, confirmed, empty, fill, h, select, toast, whenChanged } from "./dom.js";
import { refreshProviders } from "./providers.js";
import { refreshSessions } from "./sidebar.js";
import { Transcript } from "./transcript.js";
import { count, engine, folder, moment, spent } from "./words.js";

const RESUMABLE = ["interrupted", "limit", "failed", "cancelled"];
const ignore = () => {};

function open(sessionId) {
  location.hash = sessionId ? `#/sessions/${sessionId}` : "#/";
  refreshSessions().catch(ignore);
}

export async function newSessionView() {
  const agents = await all("/agents");
  const agent = select("Agent", agents.map(({ name }) => [name, `Agent: ${name}`]), "default");
  const about = h(".about");
  const describe = () => {
    const { description, chain, error } = agents.find(({ name }) => name === agent.value);
    const engines = chain.map((route, index) => [index > 0 && "→", engine(route.split("/")[0])]);
    fill(about, h(".row", engines), h(error ? "p.bad" : "p.muted", error ?? description));
  };
  agent.addEventListener("change", describe);
  describe();
  const send = async (body) => {
    const { session_id } = await post("/sessions", { agent: agent.value });
    try {
      await post(`/sessions/${session_id}/messages`, body);
    } catch (error) {
      await call("DELETE", `/sessions/${session_id}`).catch(ignore);
      throw error;
    }
    keepChoices("new", session_id);
    open(session_id);
  };
  const composer = new Composer("new", { send }, agents.length > 1 && agent);
  return h(".start", h("h1", "One conversation, any engine"), about, composer.element);
}

export async function sessionView(signal, typedId) {
  const { session } = await get(`/sessions/${typedId}/tree`);
  return new SessionView(session, signal).element;
}

class SessionView {
  #session;
  #path;
  #task = null;
  #speaker = {};
  #asking;
  #transcript;
  #composer;
  #header = h("header.heading");
  #status = h(".status", { role: "status" });
  #steers = h(".steers");
  #family = h(".family");
  #closed = new AbortController();

  constructor(session, signal) {
    this.#session = session;
    this.#path = `/sessions/${session.session_id}`;
    this.#transcript = new Transcript(session.cwd, {
      fork: (at) => this.#fork(at),
      rewind: (to, text) => this.#rewind(to, text),
    });
    this.#composer = new Composer(session.session_id, {
      send: (body) => this.#send(body),
      steer: (text) => this.#steer(text),
      stop: () => post(`${this.#path}/stop`),
    });
    const requests = requestList(signal, session.session_id);
    const column = h(".column", this.#transcript.element, this.#steers, requests, this.#family, this.#status);
    // A reversed flex column stays at its end while it grows, unless the user has scrolled away.
    this.scroller = h(".scroller", { tabindex: 0, "aria-label": "Conversation" }, column);
    this.element = h(".session", this.#header, this.scroller, h(".column", this.#composer.element));
    const either = AbortSignal.any([signal, this.#closed.signal]);
    follow(session.session_id, either, (event) => this.#hear(event), (error) => this.#lose(error));
  }

  #hear(event) {
    switch (event.type) {
      case "message":
        if (event.message.role === "user" && !event.message.automatic) this.#steers.firstChild?.remove();
        if (event.message.role !== "user") this.#drawStatus();
        // The gate asks a moment after the call is stored.
        if (event.message.parts.some((part) => part.type === "tool_call")) this.#expectRequest();
        return this.#transcript.add(event.message, event.markdown);
      case "text_delta":
        return this.#transcript.draft(this.#speaker).write(event.text);
      case "reasoning_delta":
        return this.#transcript.draft(this.#speaker).think(event.text);
      case "attempt_started":
        this.#speaker = event;
        return this.#transcript.dropDraft();
      case "tool_started":
        return this.#transcript.started(event.call);
      case "notice":
        return event.kind === "warning" ? toast(event.text) : this.#drawStatus(event.text);
      case "sleeping":
        return this.#drawStatus([event.reason, " Sleeping until ", moment(event.until), "."]);
      case "state":
        return this.#update(event);
      case "reset":
        return this.#transcript.clear();
      case "deleted":
        return this.#lose({ status: 404 });
    }
  }

  #expectRequest() {
    clearTimeout(this.#asking);
    this.#asking = setTimeout(() => refreshApprovals().catch(ignore), 200);
  }

  #lose(error) {
    this.#transcript.dropDraft();
    if (error.status !== 404) {
      this.#showStatus(null);
      return fill(this.#status, h("span.bad", "The connection is lost. Trying again…"));
    }
    this.#closed.abort();
    fill(this.element, empty("This session has been deleted"));
  }

  #update({ session, task }) {
    const moved = task?.status !== this.#task?.status || task?.task_id !== this.#task?.task_id;
    [this.#session, this.#task] = [session, task];
    if (task?.provider) this.#speaker = task;
    this.#composer.running = task?.status === "running";
    if (task?.status !== "running") {
      this.#transcript.dropDraft();
      fill(this.#steers);
    }
    this.#drawHeader([session.title, session.agent]);
    this.#drawStatus();
    if (!moved) return;
    Promise.all([refreshSessions(), refreshApprovals(), refreshProviders(), this.#drawFamily()]).catch(ignore);
  }

  #drawHeader = whenChanged(([title, agent]) => {
    const { cwd, session_id, parent_id } = this.#session;
    const parent = parent_id && [" · ", h("a", { href: `#/sessions/${parent_id}` }, "started by another agent")];
    const facts = h("p.muted", `${agent} · `, h("span", { title: cwd }, folder(cwd)), ` · ${session_id}`, parent);
    document.title = `${title || "New session"} · Veil`;
    fill(
      this.#header,
      h(".grow", h("h1", title || "New session"), facts),
      button("Rename", () => this.#rename(), ".plain"),
      button("Fork", () => this.#fork(null), ".plain"),
      button("Delete", () => this.#delete(), ".plain"),
    );
  });

  #drawStatus(news = null) {
    if (news) {
      this.#showStatus(null);
      fill(this.#status, badge("running"), h("span.grow", news));
    } else this.#showStatus({ task: this.#task });
  }

  #showStatus = whenChanged((state) => {
    const task = state?.task;
    if (!task) return fill(this.#status);
    const resume = () => post(`/tasks/${task.task_id}/resume`, this.#composer.options);
    fill(
      this.#status,
      badge(task.status),
      h("span.grow", task.steps > 0 && `${count(task.steps, "step")} · ${spent(task.usage)}`),
      RESUMABLE.includes(task.status) && button("Resume", resume),
      task.error && h("p.text.bad", task.error.message),
    );
  });

  async #drawFamily() {
    const branch = ({ session, spend, children }) => {
      const link = h("a", { href: `#/sessions/${session.session_id}` }, `${session.agent}: ${session.title}`);
      return h("li", link, h("span.muted", ` ${spent(spend.usage)}`), h("ul", children.map(branch)));
    };
    const { children } = await get(`${this.#path}/tree`);
    fill(this.#family, children.length > 0 && [h("b", "Sub-agents"), h("ul", children.map(branch))]);
  }

  async #send(body) {
    await post(`${this.#path}/messages`, body);
    this.scroller.scrollTop = 0;
  }

  /** False if the turn has ended meanwhile. */
  async #steer(text) {
    const shown = h("p.remark.text", `For the next step: ${text}`);
    this.#steers.append(shown);
    try {
      return await post(`${this.#path}/steer`, { text });
    } catch (error) {
      shown.remove();
      if (error.kind === "idle") return false;
      throw error;
    }
  }

  async #fork(at) {
    open((await post(`${this.#path}/fork`, { at })).session_id);
  }

  async #rewind(to, text) {
    if (!(await confirmed("Take back this message and all after it? Files stay as they are.", "Take back"))) return;
    await post(`${this.#path}/rewind`, { to });
    this.#composer.restore(text);
  }

  async #rename() {
    const input = h("input", { "aria-label": "Title", value: this.#session.title, maxlength: 200, required: true });
    if (!(await confirmed("Rename this session", "Rename", input))) return;
    await call("PATCH", this.#path, { title: input.value });
    await refreshSessions();
  }

  async #delete() {
    if (!(await confirmed("Delete this session, with its messages and tasks?", "Delete"))) return;
    await call("DELETE", this.#path);
    open(null);
  }
}
