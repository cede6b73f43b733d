"""What sessions and tasks have done to files: showing it, taking it back, and applying a worktree."""

import shutil
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import fields, replace
from pathlib import Path

from anyio.to_thread import run_sync

from veil.core.changes import Changes, readable
from veil.core.errors import NotFound, UsageError
from veil.core.messages import user_message
from veil.core.sessions import Rewind, Rewound, SessionInfo
from veil.core.tasks import ACTIVE, Task
from veil.gate.policy import Policy
from veil.runtime.configurations import Configurations
from veil.runtime.conversation.log import Log
from veil.runtime.host import Host
from veil.runtime.stored.sessions import StoredSessions, rewind_point
from veil.runtime.stored.tasks import StoredTasks
from veil.runtime.workspace.snapshots import Folder
from veil.runtime.workspace.undo import UndoLog
from veil.runtime.workspace.worktrees import Worktrees, no_snapshot
from veil.settings.loading import Configuration
from veil.settings.places import project_of
from veil.store import links

_NAMED = 50
"""Files that the model is told of by name."""


class SessionFiles:
    """Each id may be the start of one. Nothing here needs a provider.

    What writes returns what it wrote, and tells the model. It raises `SessionBusy` while a turn runs, and
    `Conflict`, with no file changed, if later changes are in the way. `force` then overwrites those.
    """

    def __init__(
        self,
        host: Host,
        configurations: Configurations,
        worktrees: Worktrees,
        sessions: StoredSessions,
        tasks: StoredTasks,
    ) -> None:
        self._host, self._configurations, self._worktrees = host, configurations, worktrees
        self._sessions, self._tasks = sessions, tasks

    async def diff(self, session_id: str, *, whole: bool = False) -> Changes:
        """Of the last turn that changed files and is not undone, or of the `whole` session."""
        log = await self._latest_log(info := await self._sessions.get(session_id))
        changes = await log.diff(whole=whole)
        return replace(changes, warnings=(*changes.warnings, *await self._gaps(info, log)))

    async def task_diff(self, task_id: str, racer: str | None = None) -> Changes:
        """What a task changed, what one of its racers did, or all that `apply` would bring."""
        task = await self._tasks.get(task_id)
        info = await self._sessions.get(task.session_id)
        if racer is not None:
            return await (await self.race_log(task)).diff(task.racer(racer).task_id)
        if task.worktree and Path(task.worktree).is_dir():
            config = await self._config(Path(info.cwd))
            log = await self.log(info, config)
            start = log.beside(self._worktrees.start_of(config, Path(task.worktree)).session_id)
            if not start.changed_at:
                raise no_snapshot(task)
            return replace(await start.diff(whole=True), task_id=task.task_id)
        return await (await self._latest_log(info)).diff(task.task_id)

    async def undo(self, session_id: str, *, force: bool = False) -> Changes:
        """Take back the last turn that changed files."""
        async with self._leased(session_id) as info:
            gaps = await self._gaps(info, log := await self._latest_log(info))
            if gaps and not log.changed_at:
                raise UsageError(" ".join(["There is nothing that Veil can undo.", *gaps]))
            changes = await log.undo(force=force)
            return await self._tell(
                info, "The user undid", replace(changes, warnings=(*changes.warnings, *gaps))
            )

    async def redo(self, session_id: str, *, force: bool = False) -> Changes:
        """Take back the last undo."""
        async with self._leased(session_id) as info:
            changes = await (await self._latest_log(info)).redo(force=force)
            return await self._tell(info, "The user brought back", changes)

    async def since(self, session_id: str, to: int | None = None) -> Changes:
        """What `rewind` would take back."""
        info = await self._sessions.get(session_id)
        _, task_ids = await self._turns_after(info, to)
        return await (await self._latest_log(info)).diff(*task_ids) if task_ids else Changes()

    async def rewind(self, session_id: str, to: int | None, what: Rewind, *, force: bool = False) -> Rewound:
        """Take back the turns after message `to`, or else the last. Their files go back as one undo."""
        changes = Changes()
        if what == "conversation":
            await self._sessions.rewind(session_id, to)
        else:
            async with self._leased(session_id) as info:
                end, task_ids = await self._turns_after(info, to)
                changes = await (await self._latest_log(info)).undo(task_ids, force=force)
                if what == "both":
                    await self._sessions.cut(info.session_id, end)
                else:
                    await self._tell(info, "The user undid", changes)
        info = await self._sessions.get(session_id)
        return Rewound(**{field.name: getattr(info, field.name) for field in fields(info)}, changes=changes)

    async def apply(self, task_id: str, *, force: bool = False) -> Changes:
        """Write what changed in a task's worktree to the project, as one step, and remove the worktree."""
        async with self._settling(task_id) as (info, task, config):
            changes = await self._worktrees.apply(config, task, await self.log(info, config), force=force)
            return await self._tell(info, f"The user copied from the worktree to {config.project}", changes)

    async def discard(self, task_id: str) -> Task:
        """Remove a task's worktree and its branch, with all that is in them."""
        async with self._settling(task_id) as (_, task, config):
            await self._worktrees.discard(config, task)
        return await self._tasks.get(task.task_id)

    async def log(self, info: SessionInfo, config: Configuration) -> UndoLog:
        """The session's, in the folder of `config`. Its diffs keep to the agent's rules."""

        def policy() -> Policy:
            with suppress(NotFound):  # an agent that is gone must not stand in the way of an undo
                return Policy.of(config, config.agent(info.agent, info.mode), "default")
            return Policy.of(config, config.agent("default", info.mode), "default")

        hidden = (await run_sync(policy)).restricts_reading
        return UndoLog(Folder.of(self._host.children, config), info.session_id, hidden, config.redactor())

    async def race_log(self, task: Task) -> UndoLog:
        """The one that keeps what its racers changed, also if the race was killed."""
        config = await self._config(Path((await self._tasks.request(task.task_id)).place.cwd))
        await self._worktrees.sweep(config)
        return await self.log(await self._sessions.get(task.session_id), config)

    async def _latest_log(self, info: SessionInfo) -> UndoLog:
        """A session works in its own folder, but goes on elsewhere if that is gone, as a worktree may be."""
        if shutil.which("git") is None:
            raise UsageError("Undo is off, because git is not installed.")
        folders = Path(info.cwd), project_of(Path(info.cwd)), Path(self._configurations.place.cwd)
        configs = [await self._config(folder) for folder in dict.fromkeys(folders) if folder.is_dir()]
        if not configs:
            raise UsageError(f"The session's folder {info.cwd} is not here.")
        return max([await self.log(info, config) for config in configs], key=lambda log: log.changed_at)

    async def _gaps(self, info: SessionInfo, log: UndoLog) -> list[str]:
        """Why the log may lack some of the session's changes."""
        gaps = []
        if not (log.changed_at or project_of(Path(info.cwd)).is_dir()):
            gaps.append(f"The session's folder {info.cwd} is not here. If it was moved, move it back.")
        if await self._host.database.run(links.of, info.session_id):
            gaps.append("Not covered: turns that ran in Claude Code or Codex itself.")
        return gaps

    async def _config(self, folder: Path) -> Configuration:
        if not folder.is_dir():
            raise UsageError(f"The folder {folder} is not here.")
        place = self._configurations.place
        trust = place.trust and folder.is_relative_to(self._configurations.initial.root)
        return await self._configurations.get(replace(place, cwd=str(folder), trust=trust), providers=False)

    async def _turns_after(self, info: SessionInfo, to: int | None) -> tuple[int, set[str]]:
        """The last message that stays, and the tasks after it, also those that were rewound before."""
        history = await self._sessions.messages(info.session_id)
        end = rewind_point(history, to)
        later = {message.task_id for message in history if message.seq > end and message.task_id}
        if split := [m.seq for m in history if m.seq <= end and m.task_id in later]:
            raise UsageError(f"Files go back by whole turns, so keep messages only up to {split[0] - 1}.")
        tasks = await self._tasks.list(None, session_id=info.session_id)
        first = min((task.created_at for task in tasks if task.task_id in later), default=None)
        kept = {message.task_id for message in history} - later
        since = (task for task in tasks if end == 0 or (first is not None and task.created_at >= first))
        return end, {task.task_id for task in since if task.task_id not in kept}

    @asynccontextmanager
    async def _leased(self, session_id: str) -> AsyncIterator[SessionInfo]:
        info = await self._sessions.get(session_id)
        async with self._host.leases.hold(info.session_id):
            yield info

    @asynccontextmanager
    async def _settling(self, task_id: str) -> AsyncIterator[tuple[SessionInfo, Task, Configuration]]:
        """For a block that may remove a task's worktree. Gives the project's settings."""
        task = await self._tasks.get(task_id)
        if task.status in ACTIVE:
            raise UsageError(f"Task {task.task_id} is {task.status}. Wait for it, or cancel it.")
        if task.worktree is None:
            pick = f" It is a race: take a racer's changes with `veil tasks pick {task.task_id} PROVIDER`."
            raise UsageError(f"Task {task.task_id} has no worktree.{pick if task.race else ''}")
        async with self._leased(task.session_id) as info:
            yield info, task, await self._config(project_of(Path(task.worktree)))
            if not Path(task.worktree).exists():
                for each in await self._tasks.list(None, session_id=info.session_id):
                    if each.worktree == task.worktree:
                        await self._tasks.move(each, each.status, worktree=None, branch=None)

    async def _tell(self, info: SessionInfo, who_did: str, changes: Changes) -> Changes:
        if not changes.files:
            return changes
        turns = "the last turns"
        with suppress(NotFound):
            if changes.task_id:
                turns = f"the turn “{(await self._tasks.get(changes.task_id)).title}”"
        lines = [f"- {readable(file.path)}: {file.status}" for file in changes.files[:_NAMED]]
        if len(changes.files) > _NAMED:
            lines.append(f"- and {len(changes.files) - _NAMED:,} more")
        text = (
            f"{who_did} the changes to files of {turns}. That has just changed these, so read them again "
            "before you rely on them, and leave them so unless you are asked:"
        )
        await Log(self._host, info).commit(user_message("\n".join([text, *lines]), automatic=True))
        return changes
