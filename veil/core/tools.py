"""What a tool is, and what it may know while it runs."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, Protocol

from veil.core.asking import Asker
from veil.core.messages import Image, JsonObject, Message
from veil.core.tokens import fitting
from veil.process.children import Children

RESULT_CHARACTERS = 120_000
"""In one result, however large the window is."""

Effect = Literal[
    "read",  # reads the file or folder that `subject` names
    "write",  # changes the file that `subject` names
    "shell",  # runs the command in `subject`
    "web",  # contacts the URL in `subject`, or a search engine
    "internal",  # touches only Veil's own state: todos, memory, questions, other agents
    "unknown",  # a user's function or an MCP server's tool
]


@dataclass(frozen=True, slots=True)
class ToolSpec:
    name: str
    description: str
    parameters: JsonObject
    """A JSON Schema of type object."""
    effect: Effect
    subject: str | None = None
    """The argument that a rule's pattern is matched against, as in `read_file(.env)`."""
    parallel: bool = False
    """It changes nothing, so it may run beside other such calls."""
    replaceable: bool = True
    """An engine may offer its own twin instead. False where only Veil's can enforce the policy."""
    resumable: bool = False
    """Run again after a crash, the same call takes up its work and repeats none of it."""
    folders: tuple[str, ...] = ()
    """Where an MCP tool's relative paths may start. With any, the rules for files apply to its arguments."""
    claims_read_only: bool = False
    """Its server says so. That grants nothing, but the rules against changing a file pass it by."""
    hidden: Callable[[Path], bool] | None = field(default=None, compare=False, repr=False)
    """Whether a rule restricts reading a file. None if there is no such rule. A twin that looks into a file
    before the gate has seen the call must not pass on what it found there."""


@dataclass(frozen=True, slots=True)
class Output:
    """What a tool returns. The gate makes a `ToolResult` of it."""

    text: str
    is_error: bool = False
    images: tuple[Image, ...] = ()
    diff: str | None = None


@dataclass(frozen=True, slots=True)
class Confinement:
    """The sandbox that shell commands run in."""

    writable: tuple[Path, ...]
    """Empty means read-only."""
    network: bool
    protected: tuple[Path, ...] = ()
    """Read-only even inside a writable folder."""
    masked: tuple[Path, ...] = ()
    """Not readable at all."""


@dataclass(frozen=True, slots=True, kw_only=True)
class ToolContext:
    """The surroundings of one call."""

    cwd: Path
    root: Path
    """The project's folder."""
    home: Path
    """Veil's own folder."""
    agent: str
    session_id: str
    children: Children
    environ: Mapping[str, str]
    """For the programs that a tool starts. It holds no provider's key."""
    messages: Callable[[], Sequence[Message]] = tuple
    """The session so far. State that is derived from it follows forks and rewinds by itself."""
    asker: Asker | None = None
    call_id: str = ""
    hidden: Callable[[Path], bool] = field(default=lambda path: False)
    """Whether the policy keeps this file out of listings and search results."""
    confinement: Confinement | None = None
    progress: Callable[[str], None] = field(default=lambda text: None)
    """Shows people more of a running call's output. It is not stored."""
    notify: Callable[[str], None] = field(default=lambda text: None)
    """Tells the model at its next step, in this turn or a later one. It may be kept beyond the call."""
    result_limit: Callable[[], int] = field(default=lambda: RESULT_CHARACTERS)
    """The greatest `width` of one result, for the window that is in use now. The gate cuts the rest."""

    redact: Callable[[str], str] = field(default=lambda text: text)
    """For a tool that cuts or saves text. The gate redacts each result, but cannot recognise half a key."""

    def room(self, usual: int, text: str = "") -> int:
        """The characters for a page that usually has `usual`, with some left for a closing note.

        They are fewer if the page is the start of a `text` in a script that takes more tokens.
        """
        most = max(self.result_limit() - 400, 200)
        return min(usual, fitting(text, most) if text else most)


class Tool(Protocol):
    @property
    def spec(self) -> ToolSpec: ...

    def validate(self, arguments: JsonObject) -> JsonObject:
        """The arguments as `run` will use them. Raises `ToolError` with what the model must change."""

    async def preview(self, arguments: JsonObject, context: ToolContext) -> str | None:
        """The diff that `run` would make, if it makes one. Changes nothing."""

    async def run(self, arguments: JsonObject, context: ToolContext) -> Output:
        """Raises `ToolError` on failure. Once cancelled, it leaves no process running."""


@dataclass(frozen=True, slots=True)
class Verdict:
    """The gate's word on a call."""

    allowed: bool
    arguments: JsonObject
    """What to run with: a hook may have rewritten them."""
    reason: str = ""
    """Why not, in words for the model."""
    invalid: bool = False
    """It was refused for its arguments, not by the policy."""
    context: str = ""
    """What pre-hooks want the model to know. It is added to the result."""
