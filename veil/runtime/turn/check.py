"""The user's check: a task is done when it passes, and a provider that keeps failing it loses the turn."""

from collections import Counter

from veil.core.errors import VeilError
from veil.core.messages import Message, Notice, user_message
from veil.core.tasks import Failure
from veil.core.wording import count, one_line
from veil.runtime.turn.failover import Failover
from veil.runtime.turn.harness import Harness
from veil.runtime.turn.state import TurnState
from veil.runtime.workspace.verify import not_started, run_command
from veil.settings.places import worktree_of

_SENT_BACK = """\
The task is not done: the user's check failed. Find the cause and fix it, without weakening the check.

$ {command}
<output>
{output}
</output>"""
_NOT_STARTED = """

The check could not start. If it is part of your task to make or install what is missing, do that. \
If it looks mistyped, say so and change nothing: never make up a stand-in for it."""
_NOT_COPIED = "It runs in a worktree, which has ignored files only by worktree.copy_files or worktree.setup. "


class BrokenCheck(VeilError):
    """The check cannot start, and the model has had its chance to supply what is missing."""


class Check:
    def __init__(self, state: TurnState, harness: Harness, failover: Failover) -> None:
        self._state, self._harness, self._failover = state, harness, failover
        self._failures = Counter[int]()
        """By attempt."""
        self._missing: str | None = None
        """Why its last run could not start."""

    def command(self, *, changed: bool = False) -> str | None:
        """An agent's own does not run in plan mode, nor after a turn of a chat that `changed` nothing."""
        harness = self._harness
        if harness.options.verify:
            return harness.options.verify
        idle = harness.gate.planning or (harness.agent.mode == "chat" and not changed)
        return None if idle else harness.agent.verify or None

    async def passes(self, *, resumed: bool) -> bool:
        """True also if there is no check. If it fails, the model has been told. Raises `BrokenCheck`."""
        state = self._state
        if (command := self.command(changed=resumed or state.recording.may_have_changed)) is None:
            return True
        name = f"`{one_line(state.redact(command))}`"
        state.change(verified=False)
        state.log.publish(Notice("status", f"Checking with {name}."))
        await state.recording.before_change()
        output = await run_command(command, await self._harness.gate.shell_context())
        if output is None:
            self._missing = None
            state.change(verified=True)
            await state.save(Message("note", (Notice("status", f"The check {name} passed."),)))
            return True
        before, self._missing = self._missing, not_started(output)
        if self._missing and self._missing == before:
            why = one_line(state.redact(self._missing), 200)
            lacks = _NOT_COPIED if worktree_of(self._harness.config.cwd) else ""
            raise BrokenCheck(
                f"The check {name} cannot start: {why}. {lacks}Mend that, or resume with another --verify."
            )
        told = _SENT_BACK.format(command=command, output=output) + (_NOT_STARTED if self._missing else "")
        self._failures[attempt := len(state.task.attempts)] += 1
        tries, most = self._failures[attempt], self._harness.agent.limits.verify_tries
        ending = one_line(" ".join(state.redact(output).splitlines()[-2:]), 200)
        await state.save(
            Message("note", (Notice("retry", f"The check failed (try {tries} of {most}): {ending}"),)),
            user_message(state.redact(told), automatic=True),
        )
        if tries >= most:
            await self._failover.dismiss(Failure("verify", f"{name} failed {count(tries, 'time')}: {ending}"))
        return False
