"""An open session. It sets each turn up from its choices, and keeps its engines and tools between turns."""

from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import asdict, replace
from typing import Any

import anyio
from anyio.to_thread import run_sync

from veil.core.asking import Asker
from veil.core.batches import batch_of
from veil.core.errors import UsageError, describe_bug
from veil.core.events import Listener
from veil.core.messages import Image, Message, user_message
from veil.core.sessions import SessionInfo
from veil.core.tasks import (
    ACTIVE,
    Choices,
    PermissionMode,
    Place,
    Task,
    TaskRequest,
    TurnOptions,
    check_prompt,
    narrowest,
)
from veil.core.tools import Tool, ToolContext
from veil.runtime import askers, routing
from veil.runtime.conversation.compaction import Compactor
from veil.runtime.conversation.log import Log
from veil.runtime.host import Host, WarmEngines
from veil.runtime.routing import Route
from veil.runtime.session_tools import SessionTools
from veil.runtime.stored.tasks import new_task
from veil.runtime.supervisor import SetUp, Supervisor, TurnHandle
from veil.runtime.turn.commands import Command
from veil.runtime.turn.harness import Harness
from veil.runtime.turn.limits import Meter
from veil.runtime.turn.state import RecordingAsker, TurnState
from veil.runtime.turn.turn import Opening, RunningTurn
from veil.runtime.workspace.recording import Recording
from veil.runtime.workspace.snapshots import Folder
from veil.runtime.workspace.undo import UndoLog
from veil.settings.agent import Agent
from veil.settings.loading import Configuration
from veil.store import sessions, tasks
from veil.tools.toolbox import Toolbox


class Session:
    """Made by `SessionPool.open`. Other processes may hold the same one; one at a time can run a turn."""

    def __init__(
        self,
        host: Host,
        supervisor: Supervisor,
        config: Configuration,
        info: SessionInfo,
        place: Place,
        tools: Sequence[Tool],
        tell: Callable[[str], None],
    ) -> None:
        self.config, self.place = config, place
        self.attended = False
        """A person sees its choices, so a chosen mode holds even if it is wider than the settings' one."""
        self.one_turn = False
        """It closes itself after its next turn, and a fault in stopping an engine fails that turn."""
        self.closing = AsyncExitStack()
        """What is undone when it closes."""
        self._host, self._supervisor = host, supervisor
        self.log, self.redact = Log(host, info), config.redactor()
        self._engines = WarmEngines(host, config.cwd)
        self.tools = SessionTools(self.log, tools, self._caution, self.closing.push_async_callback)
        self._handle: TurnHandle | None = None
        self._last: RunningTurn | None = None
        self._news: list[str] = []
        """For the model, at the next turn."""
        self._tell = tell
        self.warned = set(config.warnings)
        """What it does not warn of again. Whoever loaded the settings has shown theirs."""

    @property
    def id(self) -> str:
        return self.log.session_id

    @property
    def info(self) -> SessionInfo:
        """As of the last `refresh` or the start of the last turn."""
        return self.log.info

    @property
    def messages(self) -> Sequence[Message]:
        return self.log.messages

    @property
    def turn(self) -> RunningTurn | None:
        """The one that this object is running."""
        return self._handle.turn if self._handle and not self._handle.ending else None

    def subscribe(self, listener: Listener) -> Callable[[], None]:
        """Until the session closes, or the function that this returns is called."""
        unsubscribe = self._host.events.subscribe(lambda published: listener(published.event), self.id)
        return self.closing.callback(unsubscribe)

    def start(
        self,
        prompt: str,
        options: TurnOptions | None = None,
        *,
        images: Sequence[Image] = (),
        asker: Asker | None = None,
        listener: Listener | None = None,
        expand: bool = True,
    ) -> TurnHandle:
        """Start a turn. With no `asker`, what needs approval is denied.

        A prompt that starts with the `/name` of one of `commands` runs it, unless `expand` is false.
        Once the turn has begun, its failure is in its task. Before that, this or the handle raises
        `UsageError`, `SessionBusy` or `StoreError`.
        """
        request = TaskRequest(
            prompt=self.redact(prompt),
            expand=expand,
            images=tuple(images),
            options=(options or TurnOptions()).redacted(self.redact),
            place=self.place,
        )
        return self._supervise(self._new_turn(request, asker), listener)

    async def run(
        self,
        prompt: str,
        options: TurnOptions | None = None,
        *,
        images: Sequence[Image] = (),
        asker: Asker | None = None,
    ) -> Task:
        """`start`, and wait for the result."""
        return await self.start(prompt, options, images=images, asker=asker).result()

    def resume(
        self,
        task_id: str,
        options: TurnOptions | None = None,
        *,
        asker: Asker | None = None,
        answer: str | None = None,
        listener: Listener | None = None,
        if_due: bool = False,
    ) -> TurnHandle:
        """Start a queued task of this session, or carry one on from its stored messages.

        `options` override those that it had, and `answer` is for a task that waits. A completed task
        stays as it is. One that a limit stopped gets its own limits anew. With `if_due`, only one that
        is queued or interrupted runs.
        """
        set_up = self._stored_turn(task_id, options or TurnOptions(), asker, answer, if_due)
        return self._supervise(set_up, listener)

    def steer(self, text: str) -> bool:
        """Give the running turn a user message for its next step. False if none is running."""
        check_prompt(text)
        return self._handle is not None and self._handle.steer(text)

    def interrupt(self) -> None:
        """End the running turn, if there is one."""
        if self._handle is not None:
            self._handle.stop()

    def notify(self, text: str) -> None:
        """Tell the model at its next step, in this turn or the next. It keeps no turn going."""
        if self.turn is None or not self.turn.state.steer(text, silent=True):
            self._news.append(text)

    async def note(self, text: str) -> None:
        """Store a message that the model will read, without starting or prolonging a turn."""
        check_prompt(text)
        if self.turn is None or not self.turn.state.steer(text, silent=True):
            await self.save()
            async with self.leased():
                await self.log.commit(user_message(self.redact(text), automatic=True))

    def agent(self) -> Agent:
        """Read afresh, so that an edit takes effect at the next turn."""
        warnings: list[str] = []
        agent = self.config.agent(self.info.agent, self.info.mode, warnings.append)
        for text in warnings:
            (self._caution if text in agent.unenforced else self._warn_once)(text)
        return agent

    def chain(self, options: TurnOptions | None = None) -> list[Route]:
        """The providers that a turn would have, in order. Raises `UsageError`."""
        agent = self.agent()
        return routing.chain(self.config, agent, self._with_choices(agent, options))

    def current_route(self, options: TurnOptions | None) -> Route:
        """The one that has the conversation, unless another is chosen."""
        chain, options = self.chain(options), self._with_choices(self.agent(), options)
        last = next((m.provider for m in reversed(self.messages) if m.role == "assistant"), None)
        kept = (
            route for route in chain if route.provider == last and not (options.provider or options.prefer)
        )
        return next(kept, chain[0])

    def mode(self, options: TurnOptions | None = None) -> PermissionMode:
        """The permission mode of the running turn, or else the one that a turn would have."""
        if self.turn is not None:
            return self.turn.harness.mode
        agent = self.agent()
        return routing.usual_mode(self.config, agent, self._with_choices(agent, options))

    async def choose(self, **changes: Any) -> None:
        """Change fields of its `Choices`. A new mode holds for the running turn too, the rest from the next.

        Raises `UsageError`, and then changes nothing.
        """
        agent, wanted = self.agent(), replace(self.info.choices, **changes)
        routing.chain(self.config, agent, TurnOptions(**asdict(replace(self._usable_choices(), **changes))))
        if self.info.created_at:
            wanted = await self._host.database.run(sessions.choose, self.id, changes)
        self.log.info = replace(self.info, choices=wanted)
        if "permission_mode" in changes and (turn := self.turn) is not None:
            options = self._with_choices(agent, replace(turn.state.request.options, permission_mode=None))
            await turn.harness.set_mode(routing.usual_mode(self.config, agent, options))

    def hand_over(self) -> None:
        """Let the chosen provider have the running turn too, from the next change of its mode or tools."""
        if (turn := self.turn) is not None:
            chosen = self.info.choices
            options = turn.harness.options.overridden(Choices(provider=chosen.provider, prefer=chosen.prefer))
            turn.harness.options = options
            turn.failover.hand_over(routing.chain(self.config, turn.harness.agent, options))

    async def harness(self, options: TurnOptions | None = None) -> Harness:
        """That of the running turn, or else one such as the next turn would have."""
        if self.turn is not None:
            return self.turn.harness
        request = TaskRequest(prompt="", options=options or TurnOptions(), place=self.place)
        return await self._new_harness(request, None)

    async def toolbox(self) -> Toolbox:
        """Connects the agent's MCP servers, if no turn has yet."""
        return (await self.tools.open(self.config, self.agent())).toolbox

    async def commands(self) -> list[Command]:
        """The user's commands and skills, and the prompts of the MCP servers that are connected by now."""
        return await self.tools.commands(self.config, self.agent())

    def tool_context(self, asker: Asker | None = None) -> ToolContext:
        config, log = self.config, self.log
        return ToolContext(
            cwd=config.cwd,
            root=config.root,
            home=config.home,
            agent=self.info.agent,
            session_id=self.id,
            children=self._host.children,
            environ=config.tool_environment(),
            messages=lambda: log.messages,
            asker=asker,
            notify=self.notify,
        )

    @asynccontextmanager
    async def leased(self) -> AsyncIterator[None]:
        """Be its only writer, and up to date. Raises `SessionBusy`."""
        async with self._host.leases.hold(self.id):
            await self.refresh()
            yield

    async def save(self) -> None:
        """Store a new session now. Otherwise its first turn does."""
        if not self.info.created_at:
            self.log.info = await self._host.database.quick(sessions.create, self.info)

    async def refresh(self) -> None:
        """Catch up with other processes, and with a rewind."""
        if self.info.created_at:
            await self.log.refresh()

    async def close(self) -> None:
        """Suspend its turn, and end its engines, MCP servers and processes. It raises nothing."""
        with anyio.CancelScope(shield=True):
            try:
                if self._handle is not None:
                    await self._handle.close()
            finally:
                await self._release()

    async def _release(self) -> None:
        last, self._last = self._last, None
        self.tools.forget()
        with anyio.CancelScope(shield=True):
            try:
                async with self.closing.pop_all() as closing:
                    closing.push_async_callback(self._engines.stop_all)
                    if last is not None and last.harness.agent.mode != "subagent":
                        await last.harness.hooks.fire("SessionEnd", "other", reason="other")
            except Exception as bug:  # noqa: BLE001 - its turns have their results already
                self.log.warn(self.redact(describe_bug(bug)))

    def _supervise(self, set_up: SetUp, listener: Listener | None) -> TurnHandle:
        self._handle = self._supervisor.start(
            self.id, set_up, listener, self._release if self.one_turn else None
        )
        return self._handle

    @asynccontextmanager
    async def _new_turn(self, request: TaskRequest, asker: Asker | None) -> AsyncIterator[RunningTurn]:
        task = new_task(self.info, request)
        # A new session is stored only if its first turn can start.
        turn = None if self.info.created_at else await self._set_up(task, request, asker)
        await self.save()
        async with self.leased():
            yield turn or await self._set_up(task, request, asker)

    @asynccontextmanager
    async def _stored_turn(
        self, task_id: str, options: TurnOptions, asker: Asker | None, answer: str | None, if_due: bool
    ) -> AsyncIterator[RunningTurn | Task]:
        database = self._host.database
        async with self.leased():
            task = await database.quick(tasks.get, task_id, self._host.holder)
            if task.status == "completed" or (if_due and task.status not in (*ACTIVE, "interrupted")):
                yield task
                return
            request, started = await database.quick(tasks.request, task.task_id)
            if started and self.info.task_id != task.task_id:
                raise UsageError(f"The session has moved on since that task. Go on with --session {self.id}.")
            had, chosen = request.options, self.info.choices.permission_mode
            if started and chosen and had.permission_mode:
                mode = chosen if self.attended else narrowest(chosen, had.permission_mode)
                had = replace(had, permission_mode=mode)
            if task.pending and answer is None:
                answer = await database.run(tasks.answer, task.task_id)
            if task.pending and answer is not None:
                asker = askers.Answered(task.pending, answer, asker or askers.Postponing())
            request = replace(request, options=had.overridden(options.redacted(self.redact)))
            in_batch = if_due and batch_of(self.info) is not None
            yield await self._set_up(task, request, asker, stored=True, started=started, in_batch=in_batch)

    async def _set_up(
        self,
        task: Task,
        request: TaskRequest,
        asker: Asker | None,
        *,
        stored: bool = False,
        started: bool = False,
        in_batch: bool = False,
    ) -> RunningTurn:
        """Stores nothing. Raises `UsageError` if the turn cannot start."""
        config, log = self.config, self.log
        state = TurnState(log, task, request, self.redact, self._recording(task, request.options))
        harness = await self._new_harness(request, asker and RecordingAsker(asker, state))
        agent, options = harness.agent, harness.options
        meter = Meter(state, agent, options, config.settings.budget)
        compactor = Compactor(config, log, agent.compaction, harness.hooks, meter.payer, harness.chain, meter)
        first = self._last is None
        opening = Opening(stored=stored, started=started, first=first, last=self.one_turn, in_batch=in_batch)
        while self._news:
            state.steer(self._news.pop(0), silent=True)
        self._last = RunningTurn(state, harness, self._engines, compactor, meter, opening)
        return self._last

    async def _new_harness(self, request: TaskRequest, asker: Asker | None) -> Harness:
        config, log, agent, context = self.config, self.log, self.agent(), self.tool_context(asker)
        options = self._with_choices(agent, request.options)
        belongings = await self.tools.open(config, agent)
        harness = await run_sync(
            Harness, config, agent, options, request, log, context, belongings, self.attended
        )
        belongings.toolbox.mention(options.instructions or "")
        belongings.toolbox.narrow(harness.tool_bounds)
        return harness

    def _recording(self, task: Task, options: TurnOptions) -> Recording:
        handle = self._supervisor.get(self.info.parent_id or "")
        above = handle.turn.state.recording if handle and handle.turn else None
        log = UndoLog(Folder.of(self._host.children, self.config), self.id)
        recording = Recording(log, task.task_id, self._warn_once, above)
        racer = (self.info.origin or "").startswith("race:") and self.info.cwd == self.place.cwd
        if options.race or racer:
            recording.skip()
        return recording

    def _with_choices(self, agent: Agent, options: TurnOptions | None) -> TurnOptions:
        """A caller's options on top of the session's choices. Unattended, a chosen mode can only narrow."""
        choices, options = self._usable_choices(), options or TurnOptions()
        merged = TurnOptions(**asdict(choices)).overridden(options)
        if choices.permission_mode and not (options.permission_mode or self.attended):
            usual = routing.usual_mode(self.config, agent, replace(merged, permission_mode=None))
            return replace(merged, permission_mode=narrowest(usual, choices.permission_mode))
        return merged

    def _usable_choices(self) -> Choices:
        choices = self.info.choices
        if (usable := routing.usable(self.config, choices)) != choices:
            name = (choices.provider or choices.prefer or "").partition("/")[0]
            self._warn_once(f"This session chose the provider {name}, which is no longer in the settings.")
        return usable

    def _warn_once(self, text: str) -> None:
        if text not in self.warned:
            self.warned.add(text)
            self.log.warn(text)

    def _caution(self, text: str) -> None:
        """A script may listen to no event, so it is told as it is of its settings."""
        (self._warn_once if self.attended else self._tell)(text)
