"""What a scripted model can do in answer to a request, in no vendor's format."""

import threading
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal

from veil.core.messages import JsonObject


@dataclass(frozen=True, slots=True)
class Say:
    """One delta of text. Several in a row make one message. A plain `str` means the same."""

    text: str


@dataclass(frozen=True, slots=True)
class Think:
    """One delta of reasoning."""

    text: str


@dataclass(init=False, slots=True)
class Call:
    """A tool call under Veil's names: `Call("read_file", path="a.txt")`, or with the arguments as a dict.

    It goes out as whatever the engine offered for that tool: with an MCP prefix, in a namespace, or as a
    native twin such as Claude's `Read`. Any other name goes out as it is. Ids do not count in `==`.
    """

    name: str
    arguments: JsonObject
    id: str | None = field(compare=False)
    """None gives a fresh id each time that the call is sent."""

    def __init__(self, name: str, arguments: Mapping[str, Any] | None = None, /, **more: Any) -> None:
        self.name, self.arguments, self.id = name, {**(arguments or {}), **more}, None

    def with_id(self, id: str) -> "Call":
        call = Call(self.name, self.arguments)
        call.id = id
        return call

    @classmethod
    def patch(cls, *lines: str) -> "Call":
        """Codex's own `apply_patch`: `Call.patch("*** Add File: a.txt", "+hello")`."""
        return cls("apply_patch", input="\n".join(["*** Begin Patch", *lines, "*** End Patch"]))


@dataclass(frozen=True, slots=True)
class Pause:
    """Hold the stream for some seconds, or until an event is set."""

    until: float | threading.Event


@dataclass(frozen=True, slots=True)
class Plan:
    """How much of a subscription is used, in percent, as the headers of a reply tell a CLI."""

    five_hour: float = 0
    seven_day: float = 0
    _: KW_ONLY
    resets_in: float = 3600
    extra_usage: bool = False
    """The account has paid extra usage or credits, which pay once a window is at 100."""


@dataclass(frozen=True, slots=True)
class End:
    """How the reply ends and what it is billed. Without one, it ends well."""

    reason: Literal["done", "length", "refusal"] = "done"
    _: KW_ONLY
    input_tokens: int | None = None
    """Cached ones included. None is a quarter of the request's bytes."""
    output_tokens: int = 10
    cached_tokens: int = 0
    cost_usd: float | None = None
    """Only Chat Completions can state a cost, as OpenRouter does."""
    cache_write_tokens: int = 0
    plan: Plan | None = None


Fault = Literal["status", "usage_limit", "overflow", "silence", "cut", "stall", "malformed", "error_event"]


@dataclass(frozen=True, slots=True)
class Fail:
    """An HTTP error, such as `Fail(429, retry_after=30)`, or one of the faults that the class methods make.

    A fault of the stream may follow other actions: `["Half an ans", Fail.cut()]`.
    """

    status: int
    code: str | None = None
    """None is the code that the vendor sends with this status."""
    message: str = "scripted failure"
    headers: Mapping[str, str] = field(default_factory=dict)
    _: KW_ONLY
    retry_after: float | None = None
    fault: Fault = "status"

    @classmethod
    def usage_limit(cls, resets_in: float = 3600) -> "Fail":
        """The plan or the credit is used up, in the form that each vendor sends."""
        return cls(429, message="You have hit your usage limit.", retry_after=resets_in, fault="usage_limit")

    @classmethod
    def extra_usage_spent(cls) -> "Fail":
        """Anthropic's answer once a plan's paid extra usage is used up too."""
        return cls(400, message="You're out of extra usage. Add more at claude.ai/settings/usage.")

    @classmethod
    def overflow(cls) -> "Fail":
        """The history does not fit the window, in the form that each vendor sends."""
        return cls(400, fault="overflow")

    @classmethod
    def silence(cls) -> "Fail":
        """Not even headers arrive, until the client hangs up."""
        return cls(200, fault="silence")

    @classmethod
    def cut(cls) -> "Fail":
        """The connection drops in mid-stream."""
        return cls(200, fault="cut")

    @classmethod
    def stall(cls) -> "Fail":
        """The stream carries only `: ping` comments, until the client hangs up."""
        return cls(200, fault="stall")

    @classmethod
    def malformed(cls) -> "Fail":
        """The stream ends with an event that is not JSON."""
        return cls(200, fault="malformed")

    @classmethod
    def error_event(cls, code: str | None = None, message: str = "scripted failure") -> "Fail":
        """After HTTP 200, the stream ends with an error."""
        return cls(200, code, message, fault="error_event")


Event = JsonObject | str | bytes | float | Pause | Fail


@dataclass(frozen=True, slots=True)
class Raw:
    """A whole stream of server-sent events, with nothing added.

    A dict is sent as a `data:` line, a str or bytes as it is, and a number is a pause in seconds.
    `Fail.cut()` and `Fail.stall()` may end the list.
    """

    events: Iterable[Event]


Action = Say | Think | Call | Pause | End | Fail
Reply = str | Action | Raw | Sequence[str | Action]
