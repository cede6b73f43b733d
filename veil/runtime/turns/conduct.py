"""A turn from its prompt to its outcome."""

import math
from dataclasses import dataclass
from typing import Any

import anyio

from veil.core.asking import Approval, Postponed, Question, asked_about
from veil.core.errors import BudgetSpent, LimitReached, StoreError, VeilError
from veil.core.events import ToolFinished
from veil.core.history import UNKNOWN_OUTCOME, unanswered
from veil.core.messages import Message, ToolCall, ToolResult, user_message
from veil.core.tasks import Failure, Status
from veil.runtime.turns.calls import Calls
from veil.runtime.turns.failover import ChainExhausted, Failover
from veil.runtime.turns.turn import TurnState
from veil.store import tasks

SCHEMA_RETRIES = 2
STOP_HOOK_RETRIES = 8
_UNFINISHED = "length", "refusal"


@dataclass(frozen=True, slots=True)
class Opening:
    """The state in which a turn finds its task and session."""

    started: bool
    """The prompt is stored already."""
    first: bool
    """It is the first turn since this process opened the session."""
    pending: Approval | Question | None = None
    error: Failure | None = None
    """Why it stopped last time."""


@dataclass(frozen=True, slots=True)
class Outcome:
    status: Status
    output: Any = None
    error: Failure | None = None
    pending: Approval | Question | None = None


async def conduct(turn: TurnState, opening: Opening) -> Outcome:
    """Every expected failure becomes an outcome. A cancellation passes through."""
    options = turn.order.options
    timeout = (turn.agent.limits.timeout or math.inf) if options.timeout is None else options.timeout
    try:
        with anyio.move_on_after(timeout):
            return await _open(turn, opening) or await _converse(turn)
        raise LimitReached(f"The task reached its time limit of {timeout:g} s.")
    except Postponed as postponed:
        return Outcome("waiting", pending=postponed.request)
    except LimitReached as error:
        kind = "budget" if isinstance(error, BudgetSpent) else "limit"
        return Outcome("limit", error=Failure(kind, turn.redact(str(error))))
    except ChainExhausted as error:
        return Outcome("failed", error=Failure(error.kind, str(error)))
    except VeilError as error:
        kind = "store" if isinstance(error, StoreError) else "error"
        return Outcome("failed", error=Failure(kind, turn.redact(str(error))))


async def _open(turn: TurnState, opening: Opening) -> Outcome | None:
    """Bring the conversation to where a model can go on, or say why it must not."""
    await _settle_open_calls(turn, opening)
    turn.steering.ring()
    await turn.steering.deliver()
    contexts = []
    if opening.first and turn.agent.mode == "subagent":
        contexts.append(
            (await turn.hooks.fire("SubagentStart", turn.agent.name, agent_type=turn.agent.name)).context
        )
    elif opening.first:
        source = "resume" if turn.ledger.messages else "startup"
        contexts.append((await turn.hooks.fire("SessionStart", source, source=source)).context)
    if opening.started:
        if opening.error and opening.error.kind in _UNFINISHED:
            await _tell_model(turn, "Your last answer broke off. Go on.")
        return None
    prompt = turn.order.prompt
    said = await turn.hooks.fire("UserPromptSubmit", prompt=prompt)
    if said.blocked or said.halt:
        reason = turn.redact(f"A hook blocked the prompt: {said.reason if said.blocked else said.halt}")
        return Outcome("failed", error=Failure("blocked", reason))
    added = [user_message(turn.redact(text), automatic=True) for text in (*contexts, said.context) if text]
    task = turn.task
    await turn.ledger.commit(
        *added, user_message(prompt, *turn.order.images), also=lambda db: tasks.mark_started(db, task)
    )
    return None


async def _settle_open_calls(turn: TurnState, opening: Opening) -> None:
    """A call that waited for an answer runs now, and a resumable one goes on. None is ever replayed."""
    waiting, pending = list[ToolCall](), opening.pending
    for call in unanswered(turn.ledger.messages):
        tool = turn.toolbox.get(call.name)
        if pending and call.id == asked_about(pending):
            waiting.insert(0, call)  # before another can stop the turn, and the answer be lost
        elif opening.started and tool is not None and tool.spec.resumable:
            waiting.append(call)
        else:
            result = ToolResult(call.id, UNKNOWN_OUTCOME, is_error=True)
            await turn.ledger.commit(Message("tool", (result,)))
            turn.ledger.publish(ToolFinished(call, result))
    calls = Calls(turn)
    calls.stored(waiting)
    try:
        for call in waiting:
            await calls.run(call)
    finally:
        await calls.close()


async def _converse(turn: TurnState) -> Outcome:
    """Let the model work until it has given an answer that nobody sends back."""
    failover = Failover(turn)
    silences = misfits = objections = 0
    while True:
        stop = await failover.carry() if turn.ledger.answer() is None else "done"
        text = turn.ledger.answer()
        if turn.steering.wants_answer and await turn.steering.deliver():
            continue
        if stop == "length":
            return Outcome(
                "limit", text, Failure(stop, "The answer was cut off at the model's output limit.")
            )
        if stop == "refusal":
            return Outcome("failed", text, Failure(stop, "The model refused. Put the request another way."))
        if text is None:
            if (silences := silences + 1) > 1:
                raise LimitReached("The model stopped twice without an answer.")
            await _tell_model(turn, "You stopped without an answer. Finish the work, or say where it stands.")
            continue
        try:
            output = turn.answer.read(text) if turn.answer else text
        except ValueError as fault:
            if (misfits := misfits + 1) > SCHEMA_RETRIES:
                return Outcome(
                    "failed", error=Failure("schema", f"The answer does not fit the schema. {fault}")
                )
            await _tell_model(turn, f"{fault}\nAnswer again with only the JSON that the schema asks for.")
            continue
        if objection := await _objection(turn, text, objections):
            objections += 1
            await _tell_model(turn, objection)
        elif not turn.steering.wants_answer:
            return Outcome("completed", output)


async def _objection(turn: TurnState, answer: str, earlier: int) -> str | None:
    """What a Stop hook wants done before the turn may end."""
    said = await turn.hooks.fire(
        "SubagentStop" if turn.agent.mode == "subagent" else "Stop",
        turn.agent.name,
        agent_type=turn.agent.name,
        stop_hook_active=earlier > 0,
        last_assistant_message=answer,
    )
    if not said.blocked or said.halt:
        return None
    if earlier >= STOP_HOOK_RETRIES:
        raise LimitReached(f"A Stop hook sent the agent back {earlier} times: {said.reason}")
    return f"A hook does not let you stop yet: {said.reason}"


async def _tell_model(turn: TurnState, text: str) -> None:
    await turn.ledger.commit(user_message(turn.redact(text), automatic=True))
