"""A chat, whatever shows it: the open session, the user's choices, and the running of a turn."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, Protocol

from veil.cli.chat import mentions
from veil.cli.chat.status import Status
from veil.cli.inputs import read_images
from veil.cli.output import Style
from veil.core.asking import Asker
from veil.core.changes import FileChange
from veil.core.engine import ForeignSession
from veil.core.errors import UsageError
from veil.core.events import Event, Recorded
from veil.core.history import prompts
from veil.core.messages import Image, Message
from veil.core.sessions import Branch, SessionInfo
from veil.core.tasks import Choices, Task, TurnOptions
from veil.core.usage import Usage
from veil.core.wording import clock, one_line
from veil.runtime import providers, routing
from veil.runtime.runtime import Runtime
from veil.runtime.session import Session
from veil.runtime.stored.linked import LinkedSessions
from veil.runtime.turn.commands import Command
from veil.tools.todos import Todo

RECENT = 15
"""Sessions that /resume lists."""


class View(Protocol):
    """Every text may come from a model or a tool."""

    def __call__(self, event: Event) -> None: ...

    def opened(self, session: Session) -> None: ...

    def recap(self, session: Session) -> None: ...

    def say(self, text: str) -> None:
        """A command's result."""

    def remark(self, text: str, style: Style = "dim") -> None: ...

    def table(self, rows: Sequence[tuple[str, str]]) -> None: ...

    def todos(self, todos: Sequence[Todo]) -> None: ...

    def diff(self, files: Sequence[FileChange]) -> None: ...

    def aside(self, answer: str, title: str = "by the way") -> None: ...

    def offer(self, text: str) -> None:
        """Something that the user may want to edit and send."""

    def suggest(self, command: str) -> None:
        """What Enter alone runs, or nothing. It is not in the way of anything else that is typed."""


class Pick(Protocol):
    async def __call__(
        self, title: str, options: Mapping[str, str], *, open_ended: bool = False
    ) -> str | None:
        """Has the user choose a key of `options` by its label."""


class Chat:
    def __init__(self, runtime: Runtime, view: View, options: TurnOptions, asker: Asker | None) -> None:
        self.runtime, self.view, self.options = runtime, view, options
        """`options` are the flags that no choice has replaced since."""
        self.status = Status()
        self.recent: Sequence[SessionInfo] = ()
        self._foreign: dict[str, tuple[routing.Route, ForeignSession]] = {}
        """This folder's other sessions."""
        self.servers: Sequence[str] = ()
        self.commands: Sequence[Command] = ()
        """The user's own, as of the last turn."""
        self.failures: dict[str, Task] = {}
        """The turns that did not complete and have not been carried on since, by id."""
        self.leaving = False
        self.pick: Pick | None = None
        """None without a terminal."""
        self._asker = asker
        self._session: Session | None = None
        self._prompt_seen = False

    @property
    def session(self) -> Session:
        assert self._session is not None, "`enter` comes first"
        return self._session

    async def enter(self, session_id: str | None, agent: str | None = None, *, recap: bool = True) -> None:
        """Go to a stored session or a new one. If that fails, the chat stays where it was."""
        session = await self.runtime.open_session(session_id, agent, "chat", attended=self._asker is not None)
        try:
            session.chain(self.options)
            if self._session is not None and session.info.choices == Choices():
                await session.choose(**asdict(self._session.info.choices))
        except UsageError:
            await session.close()
            raise
        previous, self._session = self._session, session
        if previous is not None:
            self._leave(previous)
            await previous.close()
        session.subscribe(self._hear)
        self.view.opened(session)
        mode = self.options.permission_mode
        await self.choose(**({"permission_mode": mode} if mode else {}))
        self.status.estimate(session.messages)
        await self.tally()
        await self.list_recent()
        self.commands = await session.commands()
        if recap and session.messages:
            self.view.recap(session)
            if task := await self.unfinished():
                self.view.remark(
                    f"The last turn did not finish ({task.status}). /retry carries it on.", "yellow"
                )

    async def choose(self, **changes: Any) -> None:
        """Change the session's `Choices`. Raises `UsageError`, and then changes nothing."""
        session, status = self.session, self.status
        if changes:
            await session.choose(**changes)
        # With no status line to show it, a stored mode only narrows, so a wider one must stay a flag.
        flags: dict[str, Any] = {
            n: v if n == "permission_mode" and not session.attended else None for n, v in changes.items()
        }
        self.options = replace(self.options, **flags)
        first, agent = session.chain(self.options)[0], session.agent()
        self.servers = list(agent.mcp_servers)
        if (status.provider, status.model) != (first.provider, first.model) and session.turn is None:
            status.provider, status.model = first.provider, first.model
            status.window = first.settings.context_window
        status.agent, status.effort, status.mode = agent.name, first.effort, session.mode(self.options)

    def pictures(self, text: str) -> list[Path]:
        return mentions.pictures(text, self.session.config.cwd)

    async def send(self, text: str) -> None:
        images = self._attach(text)
        self._prompt_seen = False
        await self._settle(await self.session.run(text, self.options, images=images, asker=self._asker))

    async def carry_on(self, wait: bool | None = None) -> None:
        """With `wait`, it sleeps until a spent provider is due again."""
        task = await self.unfinished()
        if task is None:
            raise UsageError("There is no unfinished turn to carry on.")
        self._prompt_seen = True
        options = self._spelled_out()
        turn = self.session.resume(
            task.task_id, replace(options, wait=wait or options.wait), asker=self._asker
        )
        await self._settle(await turn.result())

    def _spelled_out(self) -> TurnOptions:
        """With the provider and the mode named, since a stored task would otherwise keep those it had."""
        session = self.session
        options = TurnOptions(**asdict(session.info.choices)).overridden(self.options)
        usual = routing.configured(session.config.settings, session.info.agent)[0]
        return replace(options, prefer=options.prefer or usual, permission_mode=session.mode(self.options))

    def prompts(self) -> dict[str, Message]:
        """The message that began each turn, by how many turns back it is."""
        return {str(n): message for n, message in enumerate(reversed(prompts(self.session.messages)), 1)}

    async def prompt_back(self, turns: str) -> Message:
        await self.session.refresh()
        if not (numbered := self.prompts()):
            raise UsageError("There is no message to take back.")
        if turns not in numbered:
            raise UsageError(f"Give how many of your turns to take back, from 1 to {len(numbered)}.")
        return numbered[turns]

    async def unfinished(self) -> Task | None:
        await self.session.refresh()
        if self.session.info.task_id is None:
            return None
        task = await self.runtime.tasks.get(self.session.info.task_id)
        return None if task.status in ("completed", "running") else task

    async def tally(self) -> None:
        """Read what the session has cost, which covers side questions, summaries and other agents."""
        stored = self.session.info.created_at
        self.status.usage = _total(await self.runtime.sessions.tree(self.session.id)) if stored else Usage()
        await self.read_plans()

    async def read_plans(self) -> None:
        """Any process may learn more of a plan, or clear what is known."""
        found = await providers.statuses(self.runtime.host, self.session.config)
        self.status.plans = {provider.name: provider.quota for provider in found}

    async def list_recent(self, *, clis: bool = False) -> None:
        """With `clis`, also the sessions of Claude Code and Codex that Veil does not have yet."""
        cwd, linked = self.runtime.place.cwd, LinkedSessions(self.runtime.host, self.runtime.config)
        found = list(await self.runtime.sessions.list(RECENT + 1, cwd=cwd, top_level=True))
        self._foreign = {}
        for route, each in await linked.recent(cwd, RECENT) if clis else ():
            if await linked.find(id := each.external_id) is None:
                self._foreign[id], title = (route, each), f"[{route.provider}] {each.title}"
                found.append(SessionInfo(session_id=id, title=title, cwd=cwd, updated_at=each.updated_at))
        found.sort(key=lambda session: session.updated_at, reverse=True)
        self.recent = [s for s in found if s.session_id != self.session.id][:RECENT]

    async def stored(self, id: str) -> str:
        """The id of a Veil session. If `id` starts that of a CLI's session in the list, that is imported."""
        named = [pair for external_id, pair in self._foreign.items() if external_id.startswith(id)]
        if len(named) != 1 or len(id) < 4:
            return id
        linked = LinkedSessions(self.runtime.host, self.runtime.config)
        link = await linked.bring(*named[0])
        await linked.note_limit(link, named[0][0])
        await linked.open_turn(link.session_id, self.runtime.place)
        return link.session_id

    def farewell(self) -> None:
        if self._session is not None and self._session.info.created_at:
            self._leave(self._session)
            self.view.remark(f"Resume with: veil chat --session {self.session.id}")

    def _leave(self, session: Session) -> None:
        for process in session.tools.processes():
            if process.running:
                self.view.remark(f"This ends with the session: {one_line(process.command)}", "yellow")

    def _attach(self, text: str) -> list[Image]:
        found = []
        for path in self.pictures(text):
            if os.path.isfile(path):  # noqa: PTH113 - Path's own raises on a name that is too long
                found.append(path)
            else:
                self.view.remark(f"There is no file {path}, so it is not attached.", "yellow")
        images = read_images(found)
        if images:
            self.view.remark(f"Attached {', '.join(path.name for path in found)}.")
        return images

    def _hear(self, event: Event) -> None:
        self.status.follow(event)
        turn = self.session.turn
        if turn is not None:
            self.status.mode = turn.harness.mode  # another front end may have changed it
            if turn.failover.handed_over:  # the choice that came with a plan takes the place of the flags
                self.options = replace(self.options, provider=None, prefer=None, model=None)
        if isinstance(event, Recorded) and turn is not None and not self._prompt_seen:
            self._prompt_seen = (
                event.message.role == "user" and event.message.text == turn.state.request.prompt
            )
            if self._prompt_seen:
                return  # the user has just typed it
        self.view(event)

    async def _settle(self, task: Task) -> None:
        self.failures.pop(task.task_id, None)
        self.view.suggest("/wait" if task.resets_at is not None else "")
        if task.status != "completed":
            self.failures[task.task_id] = task
            reason = task.error.message if task.error else f"{task.status.capitalize()}."
            self.view.remark(reason, "red" if task.status == "failed" else "yellow")
            if task.resets_at is not None:
                self.view.remark(f"/wait goes on by itself at {clock(task.resets_at)}. /retry tries now.")
            elif task.error is None or task.error.kind != "blocked":
                self.view.remark("/retry carries the turn on, or type what to do instead.")
        await self.tally()
        self.commands = await self.session.commands()


def _total(branch: Branch) -> Usage:
    return sum(map(_total, branch.children), branch.spend.usage)
