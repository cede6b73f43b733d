"""A program's callbacks as the one who answers for a turn, and a task's answer as a pydantic model."""

import inspect
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import TypeVar, get_args, get_type_hints

from pydantic import BaseModel, ValidationError

from veil.core.asking import Approval, Decision, Question
from veil.core.encoding import dumps
from veil.core.errors import ToolError, VeilError
from veil.core.tasks import Task

M = TypeVar("M", bound=BaseModel)
OnApproval = Callable[[Approval], bool | Decision | Awaitable[bool | Decision]]
OnQuestion = Callable[[Question], str | Awaitable[str]]


class NoAnswer(VeilError):
    """The task did not end with a valid answer. `task` says how it did end."""

    def __init__(self, task: Task, message: str) -> None:
        super().__init__(message)
        self.task = task


@dataclass(frozen=True, slots=True)
class CallbackAsker:
    """An `Asker`."""

    on_approval: OnApproval | None
    on_question: OnQuestion | None
    raised: list[Exception] = field(default_factory=list)

    @contextmanager
    def answering(self) -> Iterator["CallbackAsker | None"]:
        """The asker for one run. What a callback raises fails the task, and then comes out of this block."""
        own = replace(self, raised=[])
        yield own if self.on_approval or self.on_question else None
        if own.raised:
            raise own.raised[0]

    @contextmanager
    def _watched(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not isinstance(error, ToolError | VeilError):
                self.raised.append(error)
            raise

    async def approve(self, approval: Approval) -> Decision:
        if self.on_approval is None:
            return Decision("deny", "Nobody is here to approve it.")
        with self._watched():
            answer = self.on_approval(approval)
            answer = await answer if inspect.isawaitable(answer) else answer
            if isinstance(answer, Decision) and answer.answer in get_args(get_type_hints(Decision)["answer"]):
                return answer
            if isinstance(answer, bool):
                return Decision("once" if answer else "deny")
            raise TypeError(f"on_approval must return True, False or a Decision, not {answer!r}.")

    async def ask(self, question: Question) -> str:
        if self.on_question is None:
            raise ToolError("Nobody is there to answer. Use your best judgement, and say what you assumed.")
        with self._watched():
            answer = self.on_question(question)
            return await answer if inspect.isawaitable(answer) else answer


def as_model(model: type[M], task: Task) -> M:
    if task.status != "completed":
        raise NoAnswer(task, task.error.message if task.error else f"The task is {task.status}.")
    try:
        return model.model_validate_json(dumps(task.output))
    except ValidationError as error:  # a validator can ask for more than a schema can say
        raise NoAnswer(task, str(error)) from error
