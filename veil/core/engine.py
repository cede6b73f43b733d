"""The contract between the runtime and an engine."""

from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Protocol, runtime_checkable

from veil.core.messages import JsonObject, Message, ToolCall, ToolResult
from veil.core.tools import ToolSpec, Verdict
from veil.process.children import Children

if TYPE_CHECKING:  # `veil claude` starts its UI without them
    from veil.core.events import EngineEvent

Stop = Literal["done", "length", "refusal"]
"""Why the model stopped. None of these fails over."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Capabilities:
    images: bool = True
    tools: bool = True
    """It can offer Veil's tools to the model."""
    gated: bool = True
    """In a `guarded` run, the model can do nothing that does not pass `call_tool` or `authorize`."""
    unseen_tools: bool = False
    """In a run that is not `guarded`, it may keep tools that pass neither."""
    toolless: bool = True
    """It can run with no tool at all, as a side question needs."""
    compacts: bool = False
    """It keeps its own session within the window."""
    owns_compaction: bool = False
    """Veil must never summarise for it."""
    sums_usage: bool = False
    """A `Used` may cover several requests, so it does not show the size of the context."""
    metered: bool = True
    """False if a subscription is expected to pay, so that the daily cap does not hold it back."""
    context_window: int | None = None


@dataclass(frozen=True, slots=True)
class Site:
    """Where an engine works."""

    provider: str
    """The name of its settings entry."""
    cwd: Path
    children: Children


@dataclass(frozen=True, slots=True, kw_only=True)
class Brief:
    """What the model is to work with. It may differ from one `run` to the next."""

    system_prompt: str
    tools: tuple[ToolSpec, ...] = ()
    """An engine offers no tool of its own whose twin is missing here."""
    model: str | None = None
    effort: str | None = None
    output_schema: JsonObject | None = None
    """In OpenAI's strict form, for an engine that can enforce it. The prompt states it too."""
    ephemeral: bool = False
    """A side question: the engine must leave no session behind."""
    guarded: bool = False
    """A tool that does not pass the gate would break the policy. An engine that has any switches them off."""


@dataclass(frozen=True, slots=True)
class Binding:
    """The last checkpoint of an engine's own session."""

    external_id: str
    seen_seq: int
    state: JsonObject
    clean: bool
    """False unless the last run ended on this checkpoint. The engine's session may then hold more than
    the checkpoint: roll it back, or start another from `Turn.history`."""


class Turn(Protocol):
    """All that an engine may ask of Veil.

    Call it only from tasks that `Engine.run` owns, so that an interrupt reaches them. Any coroutine here
    may raise a `VeilError` that ends the turn (a limit, a lost lease): let it out of `run`.
    """

    @property
    def brief(self) -> Brief:
        """Fixed for the run. If the tools change, the runtime ends it between steps and starts another."""

    @property
    def binding(self) -> Binding | None: ...

    def history(self) -> Sequence[Message]:
        """The whole conversation, made fit for this provider.

        It starts with a user message and, when a run begins, ends with one or with a tool result. Each
        call has a unique id and is followed by its result. No message is empty or a `note`, and other
        models' reasoning is left out. A message that has not changed is the same object each time.
        """

    def unseen(self) -> Sequence[Message]:
        """What came after `binding`, in the same form. With no binding, the whole history."""

    async def journal(self) -> Sequence[JsonObject]:
        """The entries of this binding's `Bound` events, in order."""

    async def steering(self) -> Sequence[Message]:
        """Call this between steps: after the tools have run, before the model can be asked again.

        The runtime checks its limits here. The user messages returned are stored and in `history`
        already, and the model must see them in its next step.
        """

    async def emit(self, *events: "EngineEvent") -> None:
        """Durable events are committed together before this returns."""

    async def call_tool(self, call: ToolCall) -> ToolResult:
        """Have Veil gate and run a call that was emitted in a `Said`. The result is committed on return.

        Calls may overlap. The runtime runs them side by side only where that is safe, else in order.
        """

    async def authorize(self, call: ToolCall) -> Verdict:
        """Ask before running a tool of the engine's own, emitted in a `Said` under its twin's name.

        A refusal is committed as the call's result. An allowed call is followed by `observe`.
        """

    async def observe(self, call: ToolCall, result: ToolResult) -> ToolResult:
        """Commit the result of a tool of the engine's own, and get what the model should see instead."""


@dataclass(frozen=True, slots=True)
class Finding:
    """One line of `veil doctor`."""

    topic: str
    """Such as binary, version, login or account."""
    level: Literal["ok", "warning", "error"]
    text: str


class Engine(AbstractAsyncContextManager[Any, None], Protocol):
    """The code for one provider type. It is entered once per session and provider, and kept warm.

    Making and entering one starts nothing. Leaving it ends every process that it started. The runtime
    leaves it after a failure, and whenever another process or a rewind has changed its binding.
    """

    @property
    def capabilities(self) -> Capabilities: ...

    async def run(self, turn: Turn) -> Stop:
        """Carry the conversation on until the model stops, adding no user text and retrying nothing.

        Raises a classified `EngineError`. However this ends, cancellation included, the model and its
        tools have stopped by then.
        """

    async def check(self) -> Sequence[Finding]:
        """Examine the provider without spending tokens."""


EngineFactory = Callable[[Any, Site], Engine]
"""What an entry point in the group `veil.engines` names. It gets the provider's expanded settings."""


@runtime_checkable
class WindowSource(Protocol):
    """An engine that can ask its server for a model's context window before the first request."""

    async def context_window(self, model: str | None) -> int | None:
        """In tokens, or None if the server does not say. It raises nothing, and is cheap to ask again."""


@runtime_checkable
class Prewarmable(Protocol):
    """An engine that can do the slow part of its start before it has a turn."""

    async def prewarm(self, model: str | None, tools: Sequence[ToolSpec]) -> None:
        """It spends no tokens, and never overlaps a run. What it raises is dropped: the run tries again."""


@dataclass(frozen=True, slots=True)
class ForeignSession:
    """A session that the user had with a CLI, outside Veil."""

    external_id: str
    title: str
    cwd: str | None
    updated_at: float
