"""A race: one task on several providers at once, each in a copy of the folder, and the choice among them."""

from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import replace

import anyio

from veil.core.changes import Changes, Conflict, some
from veil.core.encoding import dumps
from veil.core.errors import ChainExhausted, NotFound, UsageError, ungrouped
from veil.core.events import Event, ToolFinished
from veil.core.messages import Message, Notice, Summary, user_message
from veil.core.sessions import derived_id
from veil.core.tasks import ACTIVE, Authority, Failure, Place, Racer, Task, narrowest
from veil.core.usage import Usage
from veil.core.wording import call_line
from veil.runtime import routing
from veil.runtime.configurations import Configurations
from veil.runtime.conversation.log import Log
from veil.runtime.files import SessionFiles
from veil.runtime.host import Host
from veil.runtime.pool import SessionPool
from veil.runtime.stored.tasks import StoredTasks, new_task
from veil.runtime.supervisor import TurnHandle
from veil.runtime.team.waiting import passed_up
from veil.runtime.turn.limits import check_allowances
from veil.runtime.turn.turn import Ending, RunningTurn
from veil.runtime.workspace.snapshots import Snapshot
from veil.runtime.workspace.undo import UndoLog
from veil.runtime.workspace.verify import tests_among
from veil.store import messages, sessions, tasks, usage
from veil.store.database import Write, write


class Races:
    def __init__(
        self,
        host: Host,
        configurations: Configurations,
        pool: SessionPool,
        tasks: StoredTasks,
        files: SessionFiles,
    ) -> None:
        self.host, self.configurations, self.pool = host, configurations, pool
        self.tasks, self.files = tasks, files

    async def run(self, turn: RunningTurn) -> Ending:
        """The work of a turn whose options name a race. Its prompt is stored. A resumed one goes on."""
        state = turn.state
        config = await self.configurations.get(state.request.place)
        await self.pool.worktrees.sweep(config)
        return await _Race(self, turn, await self.files.log(state.log.info, config)).run()

    async def pick(self, task_id: str, name: str, *, force: bool = False) -> Changes:
        """Take a racer's changes and its messages, in place of any that were taken before.

        Raises `Conflict` with no file changed, unless `force` is given.
        """
        task = await self.tasks.get(task_id)
        if task.status in ACTIVE:
            raise UsageError(f"Task {task.task_id} is {task.status}. Wait for it, or cancel it.")
        log = Log(self.host, await self.host.database.quick(sessions.get, task.session_id))
        async with self.host.leases.hold(task.session_id):
            task, undo = await self.tasks.get(task.task_id), await self.files.race_log(task)
            command = (await self.tasks.request(task.task_id)).options.verify
            task = _with_racers(task, [await self.measure(racer, undo, command) for racer in task.race])
            await log.refresh()
            log.task_id = task.task_id

            async def store(settled: Task, said: Sequence[Message]) -> None:
                await log.commit(*said, also=[write(tasks.save, settled), _answerer(settled)])

            done = replace(task, status="completed", error=None, resets_at=None)
            return await self.land(done, task.racer(name), undo, log, store, force=force)

    async def measure(self, racer: Racer, undo: UndoLog, command: str | None) -> Racer:
        """The racer as its own task and its changes now stand."""
        try:
            task = await self.tasks.get(racer.task_id)
        except NotFound:  # it never had a worktree, or its session was deleted
            return racer
        files = (await undo.diff(racer.task_id)).files
        return replace(
            racer,
            model=task.model or racer.model,
            status=task.status,
            verified=task.verified,
            usage=task.usage + task.subagent_usage,
            steps=task.steps,
            error=task.error,
            files=len(files),
            added=sum(file.added for file in files),
            removed=sum(file.removed for file in files),
            changed_tests=tests_among([file.path for file in files], command),
        )

    async def land(
        self,
        task: Task,
        racer: Racer,
        undo: UndoLog,
        log: Log,
        store: Callable[[Task, Sequence[Message]], Awaitable[None]],
        *,
        force: bool = False,
    ) -> Changes:
        """Write the racer's files, then `store` the race's task and the messages that its session gains."""
        own = await self.tasks.get(racer.task_id)
        work = [
            message
            for message in await self.host.database.run(messages.read, own.session_id)
            # A summary counts by the numbers of the racer's own session.
            if message.task_id == own.task_id and not any(isinstance(p, Summary) for p in message.parts)
        ]
        copy = (await self.host.database.quick(sessions.get, own.session_id)).cwd
        here = (await self.tasks.request(task.task_id)).place.cwd
        news = []
        if racer.chosen:
            news, work = [f"The user brought back the changes to files of the turn “{task.title}”."], []
        elif any(other.chosen for other in task.race) or log.info.task_id not in (None, task.task_id):
            news = [f"For “{task.title}”, the user took the work that follows, in place of any before it."]
        if _mention(work, copy):
            news.append(f"What follows was done in {copy}, which is gone. Its changes are now in {here}.")
        said = [user_message(" ".join(news), automatic=True)] if news else []
        verdict = Notice("status", f"The changes of {racer.name} are in the working folder.")
        settled = replace(
            task,
            race=tuple(replace(other, chosen=other.name == racer.name) for other in task.race),
            **{name: getattr(own, name) for name in ("output", "model", "attempts", "denied", "verified")},
            provider=racer.provider,
            subagent_denied=own.subagent_denied,
        )
        with anyio.CancelScope(shield=True):  # the files and the conversation go together
            changes = await undo.take(racer.task_id, task.task_id, force=force)
            await store(settled, [*said, *work, Message("note", (verdict,))])
        if racer.changed_tests:
            warning = f"{racer.name} changed tests: {some(racer.changed_tests)}."
            changes = replace(changes, warnings=(warning, *changes.warnings))
        return changes


class _Race:
    """One run of a race."""

    def __init__(self, races: Races, turn: RunningTurn, undo: UndoLog) -> None:
        self._races, self._turn, self._undo = races, turn, undo
        self._state, self._log = turn.state, turn.state.log
        self._command = turn.check.command(changed=True)
        self._handles: list[TurnHandle] = []
        self._preparing: list[anyio.CancelScope] = []
        self._winner: Racer | None = None

    async def run(self) -> Ending:
        state = self._state
        if any(racer.chosen for racer in state.task.race):  # all was stored but the task's ending
            own = await self._races.tasks.get(next(r.task_id for r in state.task.race if r.chosen))
            state.change(verified=own.verified)
            return Ending("completed", own.output)
        await self._enter_racers()
        if self._winner is None:
            async with self._undo.folder.repository.locked():
                snapshot = await self._undo.folder.snapshot()
            with ungrouped():
                async with anyio.create_task_group() as group:
                    for racer in state.task.race:
                        if racer.status == "running":
                            group.start_soon(self._run_one, racer, snapshot)
            await self._warn_of_changes(snapshot)
        if self._winner is not None:
            return await self._crown(state.task.racer(self._winner.name))
        below = await self._races.tasks.list(None, parent_id=state.task.task_id)
        state.change(subagent_denied=tuple(d for task in below for d in task.denied + task.subagent_denied))
        if not self._command and any(racer.status == "completed" for racer in state.task.race):
            news = Notice("status", "The race is over. Pick a racer to take its changes.")
            await state.save(Message("note", (news,)))
            return Ending("completed")
        return await self._lost(below)

    async def _warn_of_changes(self, before: Snapshot) -> None:
        folder = self._undo.folder
        with suppress(UsageError):  # the racers' work counts all the same
            async with folder.repository.locked():
                patch, _ = await folder.changes(before, await folder.snapshot())
            if patch.files:
                self._log.warn(
                    "These changed in your folder during the race, by you or by a racer that left its "
                    f"worktree, and undo does not cover them: {some(list(patch.files))}."
                )

    async def _enter_racers(self) -> None:
        state, racers = self._state, []
        earlier = {racer.name: racer for racer in state.task.race}
        for name in self._turn.harness.options.race or ():
            provider, _, model = name.partition("/")
            id = derived_id(state.task.task_id, name)
            fresh = Racer(name=name, provider=provider, model=model or None, task_id=id)
            racer = await self._races.measure(earlier.get(name, fresh), self._undo, self._command)
            if racer.status != "completed" or (self._command and not racer.verified):
                unchecked = False if self._command else None
                racer = replace(racer, status="running", error=None, verified=unchecked)
            elif self._command:
                self._winner = self._winner or racer
            racers.append(racer)
        state.task = _with_racers(state.task, racers)
        await state.save()

    async def _run_one(self, racer: Racer, snapshot: Snapshot) -> None:
        """A racer's failure is its own. However this ends, its worktree is gone and its changes are kept."""
        races, state, began = self._races, self._state, anyio.current_time()
        outcome = replace(racer, status="interrupted")
        try:
            config = await races.configurations.get(state.request.place)
            place = races.pool.worktrees.place(config, state.request.place, racer.task_id, None)
            with anyio.CancelScope() as preparing:
                self._preparing.append(preparing)
                if self._winner is not None:
                    preparing.cancel()
                config = await races.configurations.get(place)
                source = self._undo.folder
                async with races.pool.worktrees.temporary(
                    config, source, snapshot, self._undo, racer.task_id
                ):
                    task = await self._store(racer, place)
                    await anyio.lowlevel.checkpoint()
                    self._preparing.remove(preparing)
                    await self._compete(racer, task, place)
            outcome = replace(racer, status="cancelled")
        except (UsageError, Conflict) as error:
            outcome = replace(racer, status="failed", error=Failure("error", state.redact(str(error))))
        finally:
            with anyio.CancelScope(shield=True):
                with suppress(NotFound):
                    if (task := await races.tasks.get(racer.task_id)).status == "queued":  # it never began
                        await races.tasks.move(task, outcome.status, error=outcome.error)
                measured = await races.measure(outcome, self._undo, self._command)
                if outcome.error:
                    measured = replace(measured, status="failed", error=outcome.error)
                measured = replace(measured, seconds=round(racer.seconds + anyio.current_time() - began, 1))
                racers = [measured if other.name == racer.name else other for other in state.task.race]
                state.task = _with_racers(state.task, racers)
                await state.save()

    async def _compete(self, racer: Racer, task: Task, place: Place) -> None:
        handle = await self._races.pool.one_turn(
            lambda session: session.resume(task.task_id, listener=lambda e: self._report(racer, place, e)),
            task.session_id,
            place=place,
        )
        self._handles.append(handle)
        if self._winner is not None:
            handle.stop("cancelled")
        task = await handle.result()
        if task.status == "completed" and task.verified and self._winner is None:
            self._winner = racer
            for other in self._handles:
                other.stop("cancelled")
            for scope in self._preparing:
                scope.cancel()

    async def _store(self, racer: Racer, place: Place) -> Task:
        """Its task, ready to run, in a session that has all that this one has."""
        state, harness, log = self._state, self._turn.harness, self._log
        agent, options = harness.agent, harness.options
        mode = narrowest(*(routing.permission_mode(agent, options, route) for route in harness.chain))
        above = Authority(agent.name, agent.mode, mode, log.session_id, options.allow, options.deny)
        request = replace(
            state.request,
            images=(),
            options=replace(
                options, race=None, provider=racer.name, permission_mode=mode, verify=self._command
            ),
            place=place,
            ancestors=(*state.request.ancestors, above),
            allowances=self._turn.meter.allowances,
        )
        with suppress(NotFound):
            task = await self._races.tasks.get(racer.task_id)
            await log.commit(
                also=[write(tasks.requeue, task, request, None), write(usage.renew, task.task_id)]
            )
            return task
        info = replace(
            log.info,
            session_id=derived_id(racer.task_id),
            title=f"Racer {racer.name}: {state.task.title}",
            mode="task",
            cwd=place.cwd,
            parent_id=log.session_id,
            origin=f"race:{state.task.task_id}",
            task_id=racer.task_id,
            rewinds=0,
        )
        task = new_task(info, request, racer.task_id, state.task.task_id)
        task = replace(task, title=info.title, worktree=None, branch=None)
        history, here = list(log.messages), state.request.place.cwd
        if _mention(history, here):
            moved = f"For this turn you work in {place.cwd}, a copy of {here}. Change files only in the copy."
            history.append(replace(user_message(moved, automatic=True), seq=log.last_seq + 1))
        writes = write(sessions.create, info, history), write(tasks.create, task, request)
        await log.commit(also=[*writes, write(tasks.mark_started, task)])
        return task

    def _report(self, racer: Racer, place: Place, event: Event) -> None:
        match event:
            case ToolFinished(call, result):
                failed = " failed" if result.is_error else ""
                self._log.publish(Notice("status", f"{racer.name}: {call_line(call, place.cwd)}{failed}"))
            case _ if notice := passed_up(racer.name, event):
                self._log.publish(notice)

    async def _crown(self, winner: Racer) -> Ending:
        state = self._state

        async def store(settled: Task, said: Sequence[Message]) -> None:
            state.task = settled
            await state.save(*said, also=[_answerer(settled)])

        try:
            changes = await self._races.land(state.task, winner, self._undo, self._log, store)
        except Conflict as conflict:
            pick = f"veil tasks pick {state.task.task_id} {winner.name}"
            text = f"{winner.name} won. {conflict} To take its changes, run: {pick}"
            return Ending("failed", error=Failure("conflict", state.redact(text)))
        for warning in changes.warnings:
            self._log.warn(warning)
        return Ending("completed", state.task.output)

    async def _lost(self, below: Sequence[Task]) -> Ending:
        """Raises `LimitReached` or `ChainExhausted` where a later resume can go on."""
        task = self._state.task
        errors = [racer.error or Failure(racer.status, f"It was {racer.status}.") for racer in task.race]
        if any(racer.status == "limit" for racer in task.race):
            await check_allowances(self._log.host.database, task.task_id, self._turn.meter.allowances)
        lines = [f"{racer.name}: {error.message}" for racer, error in zip(task.race, errors, strict=True)]
        text = "\n- ".join(["No racer passed the check." if self._command else "No racer finished.", *lines])
        resets = [own.resets_at for own in below]
        if len(resets) == len(errors) and all(resets):
            raise ChainExhausted(errors[-1].kind, text, min(filter(None, resets)))
        kind = "verify" if any(error.kind == "verify" for error in errors) else errors[-1].kind
        limited = all(racer.status == "limit" for racer in task.race)
        return Ending("limit" if limited else "failed", error=Failure(kind, text))


def _with_racers(task: Task, racers: Sequence[Racer]) -> Task:
    """A race costs what all its racers do."""
    spent, steps = sum((racer.usage for racer in racers), Usage()), sum(racer.steps for racer in racers)
    return replace(task, race=tuple(racers), usage=spent, steps=steps)


def _answerer(task: Task) -> Write:
    return write(tasks.note_answerer, task.session_id, task.provider or "", task.model)


def _mention(history: Sequence[Message], folder: str) -> bool:
    spelled = dumps(folder)[1:-1]
    return any(spelled in dumps(message.parts) for message in history)
