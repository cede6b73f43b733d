// One session, live.

import { call, follow, get, ignore, post, query } from "./api.js";
import { answer, denial, refreshRequests, requestList, setTitle, watchRequests } from "./approvals.js";
import { changesLink, report, writing } from "./changes.js";
import { Choices } from "./choices.js";
import { SETTLE_MS } from "./clicks.js";
import { Composer } from "./composer.js";
import { badge, button, checkbox, confirmed, deliberate, empty, fill, h, toast, whenChanged } from "./dom.js";
import { Draft, kept, saved } from "./drafts.js";
import { processList } from "./processes.js";
import { refreshProviders } from "./providers.js";
import { openSession, refreshSessions, searchedWords } from "./sidebar.js";
import { Transcript } from "./transcript.js";
import { MODES, RESUMABLE, activity, count, folder, isFork, moment, spent } from "./words.js";

/** The button's word and the empty box's, by what the box is for. */
const OFFERS = {
  message: ["Send", "Message the agent"],
  steering: ["Steer", "Steer the running turn. Esc stops it."],
  question: ["Answer", "Answer the question"],
  approval: ["Deny with this", "Deny the call, and say what to do instead"],
  plan: ["Send back with this", "Say what the plan should do differently"],
};

/** With `seq`, it opens at that message. */
export async function sessionView(signal, typedId, seq) {
  const [page, setup] = await Promise.all([
    get(`/sessions/${typedId}/transcript`),
    get(query("/setup", { session_id: typedId })).catch((error) => error),
  ]);
  if (signal.aborted) return null;
  const view = new SessionView(page, setup, signal);
  if (seq) await view.openAt(Number(seq));
  return view.element;
}

class SessionView {
  #session;
  #task;
  #setup;
  #path;
  #speaker = {};
  /** What the turn last said of itself, until it goes on. */
  #news = null;
  /** The open request that the message box answers, and from when on. */
  #request = null;
  #answersFrom = 0;
  #choosing = Promise.resolve();
  #signal;
  #following = new AbortController();
  #transcript;
  #draft;
  #composer;
  #choices = new Choices((change) => this.#choose(change));
  #header = h("header.heading");
  #status = h(".status", { role: "status" });
  #sent = h(".steers");
  #family = h(".family");
  #changes = h(".changed");
  // A reversed flex column stays at its end while it grows, unless the user has scrolled away.
  #scroller = h(".scroller", { tabindex: 0, "aria-label": "Conversation" });

  constructor(page, setup, signal) {
    const id = page.session.session_id;
    [this.#path, this.#signal, this.#draft] = [`/sessions/${id}`, signal, Draft.named(id)];
    // Steering text and answers are taken as they are.
    const commands = async () => (this.#request || this.#task?.status === "running" ? [] : get(`${this.#path}/commands`));
    const handlers = { send: () => this.#submit(), stop: () => post(`${this.#path}/stop`), commands };
    this.#composer = new Composer(this.#draft, "Message", handlers, this.#choices.element);
    this.#open(page);
    [this.#session, this.#task] = [page.session, page.task];
    this.#showSetup(setup);
    this.#update(page);
    this.#scroller.append(h(".column", this.#transcript.element, this.#sent, requestList(signal, id), this.#family, this.#changes, this.#status));
    this.element = h(".session", this.#header, this.#scroller, h(".column", this.#composer.element));
    watchRequests(signal, (open) => this.#offer(open.find((item) => item.session_id === id && !item.elsewhere)));
    this.#drawWork().catch(ignore);
    processList(signal, this.#path).then((list) => this.#changes.before(list), ignore);
  }

  async openAt(seq) {
    await this.#transcript.reach(seq);
    this.element.addEventListener("shown", () => this.#transcript.reveal(seq, searchedWords()));
  }

  /** Show the session's last page, and follow it from there. */
  #open(page) {
    const [old, actions] = [this.#transcript, { fork: (at) => this.#fork(at), rewind: (to, message) => this.#rewind(to, message) }];
    this.#transcript = new Transcript(page, this.#scroller, actions);
    old?.element.replaceWith(this.#transcript.element);
    this.#following = new AbortController();
    const signal = AbortSignal.any([this.#signal, this.#following.signal]);
    follow(page.session.session_id, page.entries.at(-1)?.message.seq ?? 0, signal, (event) => this.#hear(event), (error) => this.#lose(error));
  }

  /** After a rewind, the stream would send all that is left from its start. */
  #reopen() {
    this.#following.abort();
    const retry = (error) => (error.status === 404 ? this.#lose(error) : this.#signal.aborted || setTimeout(() => this.#reopen(), 1000));
    get(`${this.#path}/transcript`).then((page) => this.#open(page), retry);
  }

  #hear(event) {
    switch (event.type) {
      case "message":
        if (event.message.role === "user" && !event.message.automatic) this.#sent.firstChild?.remove();
        if (event.message.role !== "user") this.#tell(null);
        return this.#transcript.add(event);
      case "text_delta":
        return this.#transcript.reply(this.#speaker).write(event.text);
      case "reasoning_delta":
        return this.#transcript.reply(this.#speaker).think(event.text);
      case "attempt_started":
        this.#speaker = event;
        return this.#transcript.dropReply();
      case "tool_started":
        return this.#transcript.running(event.call.id)?.start();
      case "tool_output":
        return this.#transcript.running(event.call_id)?.print(event.text);
      case "subagent_call":
        return event.result || this.#transcript.running(event.call_id)?.print(`${event.agent}: ${event.call.name}\n`);
      case "notice":
        return event.kind === "warning" ? toast(event.text) : this.#tell(event.text);
      case "sleeping":
        return this.#tell(event.reason);
      case "state":
        return this.#update(event);
      case "reset":
        return this.#reopen();
      case "deleted":
        return this.#lose({ status: 404 });
    }
  }

  #lose(error) {
    this.#transcript.dropReply();
    if (error.status !== 404) return this.#showStatus({ lost: true });
    this.#following.abort();
    const typed = this.#draft.box.value;
    fill(this.element, empty("This session has been deleted", typed && ["You had typed:", h("span.text", typed)]));
  }

  #update({ session, task }) {
    const differs = (of) => JSON.stringify(of(session, task)) !== JSON.stringify(of(this.#session, this.#task));
    const moved = differs((_, task) => [task?.task_id, task?.status, task?.pending, task?.sleeping_until]);
    const chose = differs((session) => session.choices);
    const stopped = task?.status !== "running";
    const settled = stopped && (moved || differs((session) => session.last_seq));
    [this.#session, this.#task] = [session, task];
    if (task?.provider) this.#speaker = task;
    for (const { call } of task?.denied ?? []) this.#transcript.deny(task.task_id, call.id);
    if (stopped) {
      this.#news = null;
      this.#transcript.dropReply();
      fill(this.#sent);
    }
    this.#drawHeader([session.title, session.agent]);
    this.#drawStatus();
    this.#offer(this.#request);
    if (moved || chose) this.#refreshSetup();
    if (moved) Promise.all([refreshSessions(), refreshRequests(), refreshProviders()]).catch(ignore);
    if (moved || settled) this.#drawWork().catch(ignore);
  }

  /** In order, so that an older answer never replaces a newer one. */
  #refreshSetup(first = ignore) {
    const done = this.#choosing.then(first).then(async () => {
      this.#showSetup(await get(query("/setup", { session_id: this.#session.session_id })).catch((error) => error));
    });
    this.#choosing = done.catch(ignore);
    return done;
  }

  #choose(choices) {
    return this.#refreshSetup(() => call("PATCH", this.#path, { choices }));
  }

  /** A session whose folder or agent is gone has no setup, and can still be read. */
  #showSetup(setup) {
    if (setup instanceof Error) return setup.status && !this.#setup && fill(this.#choices.element, h("span.bad", setup.message));
    this.#setup = setup;
    this.#choices.show(setup, setup.choices);
    this.#drawStatus();
  }

  #drawHeader = whenChanged(([title, agent]) => {
    const { cwd, session_id, parent_id, origin } = this.#session;
    const link = (href, words) => [" · ", h("a", { href }, words)];
    const from = isFork(origin) ? link(`#/sessions/${origin}`, `forked from ${origin.slice(0, 8)}`) : origin?.startsWith("batch:") && link(`#/batches/${origin.slice(6)}`, "part of a batch");
    const parent = parent_id && link(`#/sessions/${parent_id}`, "started by another agent");
    const facts = h("p.muted", `${agent} · `, h("span", { title: cwd }, folder(cwd)), from, parent, ` · ${session_id}`);
    setTitle(title || "New session");
    fill(
      this.#header,
      h(".grow", h("h1", title || "New session"), facts),
      h("a.button.plain", { href: `#/changes/${session_id}` }, "Changes"),
      button("Rename", () => this.#rename(), ".plain"),
      button("Fork", () => this.#fork(null), ".plain"),
      button("Delete", () => this.#delete(), ".plain"),
    );
  });

  #tell(news) {
    this.#news = news;
    this.#drawStatus();
  }

  #drawStatus() {
    this.#showStatus({ task: this.#task, news: this.#news, setup: this.#setup });
  }

  #showStatus = whenChanged(({ task, news, setup, lost }) => {
    if (lost) return fill(this.#status, h("span.bad", "The connection is lost. Trying again…"));
    if (!task) return fill(this.#status);
    const resumable = RESUMABLE.includes(task.status);
    // A turn may have been given a mode and a provider of its own. Resuming it replaces only what is chosen here.
    const own = setup?.turn?.task_id === task.task_id ? setup.turn : null;
    const mode = own && !resumable && own.permission_mode !== setup.permission_mode && MODES[own.permission_mode];
    const route = own && own.chain[0] !== setup.chain[0] && !(resumable && setup.choices.prefer) && own.chain[0];
    const racing = task.race.length > 0 && { prefer: null, model: null };
    const resume = () => this.#choosing.then(() => post(`/tasks/${task.task_id}/resume`, { ...this.#choices.options, ...racing }));
    const facts = [
      task.sleeping_until && ["until ", moment(task.sleeping_until)],
      resumable && task.resets_at && ["a provider is due at ", moment(task.resets_at)],
      news,
      mode && h("b.warn", `This turn: ${mode}`),
      route && !resumable && `This turn starts on ${route}`,
      task.steps > 0 && `${count(task.steps, "step")} · ${spent(task.usage)}`,
      task.verified != null && h(task.verified ? "span.good" : "span.bad", task.verified ? "check passed" : "check failed"),
      task.race.length > 0 && h("a", { href: `#/tasks/${task.task_id}` }, "Compare the racers"),
    ];
    fill(
      this.#status,
      badge(activity(task)),
      h("span.grow", facts.filter(Boolean).map((fact, index) => [index > 0 && " · ", fact])),
      resumable && deliberate(route ? `Resume on ${route}` : "Resume", task.task_id, resume),
      ["queued", "waiting"].includes(task.status) && deliberate("Cancel", task.task_id, () => post(`/tasks/${task.task_id}/cancel`)),
      task.error && h("p.text.bad", task.error.message),
    );
  });

  /** What the session has brought about: sub-agents, and changes to files. */
  async #drawWork() {
    const branch = ({ session, spend, children }) => {
      const link = h("a", { href: `#/sessions/${session.session_id}` }, `${session.agent}: ${session.title}`);
      return h("li", link, h("span.muted", ` ${spent(spend.usage)}`), h("ul", children.map(branch)));
    };
    const { children } = await get(`${this.#path}/tree`);
    fill(this.#family, children.length > 0 && [h("b", "Started from here"), h("ul", children.map(branch))]);
    fill(this.#changes, this.#task && this.#task.status !== "running" && (await changesLink(this.#task)));
  }

  /** Say what the message box will do. An approval of a turn that still runs leaves it free for steering. */
  #offer(item) {
    const running = this.#task?.status === "running";
    const request = item?.request.type === "question" || item?.request.plan || this.#task?.status === "waiting" ? item : null;
    // What was being typed when the request came is not its answer, until the user has had time to see it.
    if (request && request.approval_id !== this.#request?.approval_id) this.#answersFrom = this.#draft.box.value ? performance.now() + SETTLE_MS : 0;
    this.#request = request;
    const purpose = request ? (request.request.plan ? "plan" : request.request.type) : running ? "steering" : "message";
    this.#composer.offer(...OFFERS[purpose], { stoppable: running });
  }

  async #submit() {
    const request = this.#request;
    if (!request) return this.#draft.send((message) => this.#send(message));
    if (performance.now() < this.#answersFrom) return;
    const worded = request.request.type === "question" ? String : denial;
    return this.#draft.send(({ text, key }) => answer(request, worded(text.trim()), { key }), { withImages: false });
  }

  /** The server steers with it if a turn runs by then. */
  async #send({ text, images, key }) {
    const shown = this.#sent.appendChild(h("p.remark.text", `${this.#task?.status === "running" ? "For the next step" : "Sending"}: ${text}`));
    try {
      await this.#choosing;
      const body = { prompt: text, images: images.map(({ data }) => data), steer: true, ...this.#choices.options };
      const task = await post(`${this.#path}/messages`, body, key);
      if (task.task_id === this.#task?.task_id && this.#task.status !== "running") shown.remove();
    } catch (error) {
      shown.remove();
      throw error;
    }
    this.#scroller.scrollTop = 0;
  }

  async #fork(at) {
    openSession((await post(`${this.#path}/fork`, { at })).session_id);
  }

  async #rewind(to, message) {
    const files = checkbox("Also undo what those turns did to files");
    if (!(await confirmed("Take back this message and all after it?", "Take back", files))) return;
    const rewound = await writing(`${this.#path}/rewind`, { to, what: files.control.checked ? "both" : "conversation" });
    if (!rewound) return;
    if (files.control.checked) report("Undid the changes to", rewound.changes);
    this.#draft.restore(message);
    this.#draft.box.focus();
  }

  async #rename() {
    const name = `title:${this.#session.session_id}`;
    const input = kept(h("input", { "aria-label": "Title", value: this.#session.title, maxlength: 200, required: true }), name);
    if (await confirmed("Rename this session", "Rename", input)) await call("PATCH", this.#path, { title: input.value });
    saved.set(name, null);
    await refreshSessions();
  }

  async #delete() {
    if (!(await confirmed("Delete this session, with its messages and tasks?", "Delete"))) return;
    await call("DELETE", this.#path);
    this.#draft.forget();
    openSession(null);
  }
}
