"""What the `agent_*` and `task_*` tools may ask of the runtime."""

from collections.abc import Sequence
from typing import Protocol

from veil.core.tasks import Task
from veil.core.tools import ToolContext


class Team(Protocol):
    """The context names the calling agent, which reaches only the sessions of its own tree.

    A request that cannot be met raises `ToolError`. A method that waits returns once the task has
    stopped, for whatever reason, and raises `Postponed` if the task needs an answer that the caller's
    own asker has put off.
    """

    async def consult(self, context: ToolContext, agent: str | None, prompt: str) -> Task:
        """Run a subagent in a new session, and wait."""

    async def message(self, context: ToolContext, session_id: str, text: str) -> Task:
        """Run another turn of a session, and wait."""

    async def send(self, context: ToolContext, session_id: str, text: str) -> Task | None:
        """Leave a message for a session's next step. If it is idle, queue a turn and return that."""

    async def create(self, context: ToolContext, agent: str | None, prompt: str, worktree: bool) -> Task:
        """Queue a task for the workers."""

    async def spawn(self, context: ToolContext, agent: str | None, prompt: str, worktree: bool) -> Task:
        """Run a task and wait. Its questions are for the caller."""

    async def status(self, context: ToolContext, task_id: str | None) -> Sequence[Task]:
        """With no id, all that the caller's session has started."""

    async def respond(self, context: ToolContext, task_id: str, answer: str) -> Task:
        """Answer the question of a task that the caller started, and wait. Never an approval."""

    async def wait(self, context: ToolContext, task_ids: Sequence[str]) -> Sequence[Task]: ...
