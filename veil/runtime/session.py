"""An open session: the one door through which turns start, are steered and end."""

from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import replace

import anyio
from sqlalchemy import Connection

from veil.core.asking import Asker
from veil.core.errors import EngineError, SessionBusy, UsageError
from veil.core.events import Listener, TurnEnded
from veil.core.messages import Image, Message, user_message
from veil.core.sessions import SessionInfo
from veil.core.tasks import Order, Place, Task, TurnOptions
from veil.core.transcript import quote
from veil.runtime import askers, orders, router
from veil.runtime.conversation.aside import ask_aside
from veil.runtime.conversation.compaction import reader_for
from veil.runtime.conversation.ledger import Ledger, Write
from veil.runtime.host import Host
from veil.runtime.router import Route
from veil.runtime.turns.conduct import Opening
from veil.runtime.turns.equipment import Equipment
from veil.runtime.turns.lifecycle import Stopper, take_turn
from veil.runtime.turns.turn import TurnState
from veil.settings.loading import Configuration
from veil.settings.sections import McpServer
from veil.store import bindings, sessions, tasks, usage
from veil.store.usage import Payer
from veil.tools.toolbox import Toolbox

_SIDE_QUESTION = (
    "The user asks a side question about the quoted conversation that they are having with an agent. "
    "Answer it briefly from that conversation. You have no tools, and the agent will not see your answer."
)


class Session:
    """Made by `Runtime.session`. Other processes may hold the same session; one at a time can run a turn."""

    def __init__(
        self,
        host: Host,
        ledger: Ledger,
        equipment: Equipment,
        place: Place,
        stored: bool,
        closed: Callable[["Session"], None],
    ) -> None:
        self.place = place
        self.turn: TurnState | None = None
        """The one that this object is running."""
        self._host, self._ledger, self._equipment = host, ledger, equipment
        self._stored = stored
        self._closed: Callable[[Session], None] | None = closed
        self._last: TurnState | None = None
        self._stop: Stopper | None = None

    @property
    def id(self) -> str:
        return self._ledger.session_id

    @property
    def info(self) -> SessionInfo:
        """As of the last `refresh` or the start of the last turn."""
        return self._ledger.info

    @property
    def config(self) -> Configuration:
        return self._equipment.config

    @property
    def messages(self) -> Sequence[Message]:
        return self._ledger.messages

    def subscribe(self, listener: Listener) -> Callable[[], None]:
        """Returns the function that ends the subscription."""
        self._ledger.listeners.append(listener)
        return lambda: self._ledger.listeners.remove(listener)

    async def run(
        self,
        prompt: str,
        options: TurnOptions | None = None,
        *,
        images: Sequence[Image] = (),
        asker: Asker | None = None,
    ) -> Task:
        """Run one turn. With no `asker`, what needs approval is denied.

        Once the turn has started, its failure is in the result. Before that, this raises `UsageError`,
        `SessionBusy` or `StoreError`. If the caller is cancelled, the task is stored as interrupted.
        """
        prompt = self._equipment.redact(prompt)
        order = Order(prompt=prompt, images=tuple(images), options=options or TurnOptions(), place=self.place)
        async with self._stoppable() as stopped:
            turn = await self._equipment.turn(orders.new_task(self.info, order), order, asker)
            await self.save()
            async with self._host.lease(self.id):
                await self.refresh()
                queued = turn.task
                opening = Opening(started=False, first=self._last is None)
                await self._take(turn, opening, stopped, lambda db: tasks.create(db, queued, order))
        self._ledger.publish(TurnEnded(turn.task))
        return turn.task

    async def resume(
        self,
        task_id: str,
        options: TurnOptions | None = None,
        *,
        asker: Asker | None = None,
        answer: str | None = None,
        if_due: bool = False,
    ) -> Task:
        """Start a queued task of this session, or carry one on from its stored messages.

        `options` override those that it had, and `answer` is for a task that waits. A completed task
        is returned as it is. One that a limit stopped gets its own limits anew. With `if_due`, only one
        that is queued or interrupted runs.
        """
        database = self._host.database
        async with self._stoppable() as stopped, self._host.lease(self.id):
            task = await database.quick(tasks.get, task_id, self._host.holder)
            if task.status == "completed" or (
                if_due and task.status not in ("queued", "running", "interrupted")
            ):
                return task
            await self.refresh()
            order, started = await database.quick(tasks.order, task.task_id)
            if started and self.info.task_id != task.task_id:
                raise UsageError(f"The session has moved on since that task. Go on with --session {self.id}.")
            order = replace(order, options=orders.overridden(order.options, options or TurnOptions()))
            if task.pending and answer is None:
                answer = await database.run(tasks.answer, task.task_id)
            if task.pending and answer is not None:
                asker = askers.Answered(task.pending, answer, asker or askers.Postponing())
            turn = await self._equipment.turn(task, order, asker)
            opening = Opening(started, self._last is None, task.pending, task.error)

            def renew_limits(connection: Connection) -> None:
                if task.error is not None and task.error.kind == "limit":
                    usage.renew(connection, task.task_id)

            await self._take(turn, opening, stopped, renew_limits)
        self._ledger.publish(TurnEnded(turn.task))
        return turn.task

    def steer(self, text: str) -> bool:
        """Give the running turn a user message for its next step. False if none is running: use `run`."""
        orders.check_prompt(text)
        return self.turn is not None and self.turn.steering.add(text)

    def interrupt(self) -> None:
        """End the running turn, if there is one. `run` then returns it as interrupted."""
        if self._stop is not None:
            self._stop("interrupted")

    async def note(self, text: str) -> None:
        """Add a message that the model will read, without starting or prolonging a turn."""
        orders.check_prompt(text)
        if self.turn is None or not self.turn.steering.add(text, silent=True):
            await self.save()
            async with self._host.lease(self.id):
                await self.refresh()
                await self._ledger.commit(user_message(self._equipment.redact(text), automatic=True))

    async def aside(self, question: str, options: TurnOptions | None = None) -> str:
        """Ask about the conversation, with no tools and no trace in it. Raises `EngineError`."""
        orders.check_prompt(question)
        route = self._current_route(options)
        reader = reader_for(route, self._host.engine(route, self.config.cwd).capabilities)
        text = f"{quote(self._ledger.view(reader))}\n\nThe side question: {self._equipment.redact(question)}"
        try:
            return await ask_aside(self._host, route, self.config.cwd, self._payer(), _SIDE_QUESTION, text)
        except EngineError as error:
            raise EngineError(error.kind, self._equipment.redact(str(error))) from None

    async def compact(self, options: TurnOptions | None = None) -> bool:
        """Replace the conversation so far, for models, by a summary. False if there is nothing to do."""
        route, agent = self._current_route(options), self._equipment.agent()
        capabilities = self._host.engine(route, self.config.cwd).capabilities
        if capabilities.owns_compaction:
            raise UsageError(f"{route.provider} compacts its own session, so Veil must not summarise it.")
        if not self._stored:
            return False
        hooks = self._equipment.hooks(agent, router.permission_mode(agent, options or TurnOptions(), route))
        compactor = self._equipment.compactor(agent, hooks, self._payer())
        window = route.settings.context_window or capabilities.context_window
        async with self._host.lease(self.id):
            await self.refresh()
            if not await compactor.compact(route, reader_for(route, capabilities), window, "manual"):
                return False
            await self._ledger.commit(also=lambda db: bindings.drop(db, self.id, route.provider))
        return True

    def chain(self, options: TurnOptions | None = None) -> list[Route]:
        """The providers that a turn would have, in order. Raises `UsageError`."""
        return router.chain(self.config, self._equipment.agent(), options or TurnOptions())

    def add_servers(self, servers: Mapping[str, McpServer]) -> None:
        """Give the agent more MCP servers, before its first turn. Of two with one name, its own is used."""
        self._equipment.servers = {**self._equipment.servers, **servers}

    async def toolbox(self) -> Toolbox:
        """Connects the agent's MCP servers, if no turn has yet."""
        return await self._equipment.toolbox(self._equipment.agent())

    async def save(self) -> None:
        """Store a new session now. Otherwise its first turn does."""
        if not self._stored:
            self._ledger.info = await self._host.database.quick(sessions.create, self.info)
            self._stored = True

    async def refresh(self) -> None:
        """Catch up with other processes, and with a rewind."""
        if self._stored:
            await self._ledger.refresh()

    async def close(self) -> None:
        """End its engines and MCP servers."""
        if self._closed is None:
            return
        self._closed(self)
        self._closed, last = None, self._last
        with anyio.CancelScope(shield=True):
            try:
                if last is not None and last.agent.mode != "subagent":
                    await last.hooks.fire("SessionEnd", "other", reason="other")
            finally:
                await self._equipment.close()

    def _current_route(self, options: TurnOptions | None) -> Route:
        """The one that has the conversation, unless the options name another."""
        chain = self.chain(options)
        chosen = options is not None and (options.provider or options.prefer)
        last = next((m.provider for m in reversed(self.messages) if m.role == "assistant"), None)
        return next((route for route in chain if route.provider == last and not chosen), chain[0])

    def _payer(self) -> Payer:
        return Payer(f"aside:{self.id}", self.id, self.info.agent)

    @asynccontextmanager
    async def _stoppable(self) -> AsyncIterator[Stopper]:
        if self._stop is not None:
            raise SessionBusy(f"A turn is running in session {self.id}. Steer it, or wait for it.")
        self._stop = stop = Stopper()
        try:
            yield stop
        finally:
            self._stop = None

    async def _take(self, turn: TurnState, opening: Opening, stop: Stopper, first: Write) -> None:
        self.turn = self._last = turn
        try:
            await take_turn(turn, opening, stop, first)
        finally:
            self.turn = None
