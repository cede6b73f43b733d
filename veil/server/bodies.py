"""What requests may hold. An unknown field is a mistake, never ignored."""

from base64 import b64decode
from dataclasses import replace
from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from veil.core.asking import Decision
from veil.core.batches import CONCURRENCY, BatchOrder, Item
from veil.core.errors import ToolError, UsageError
from veil.core.images import fit
from veil.core.messages import MAX_IMAGES, Image
from veil.core.sessions import Rewind
from veil.core.tasks import MAX_RACERS, PermissionMode, TurnOptions, check_prompt
from veil.core.wording import one_line
from veil.runtime.askers import decision
from veil.runtime.batch.batches import MAX_CONCURRENCY
from veil.runtime.batch.reading import MAX_ITEMS

MAX_SEQ = 2**31 - 1

# To JSON Schema 3.0 is an integer, and some languages write theirs so. To strict pydantic it is none.
_WHOLE = BeforeValidator(
    lambda value: int(value) if isinstance(value, float) and value.is_integer() else value
)

Name = Annotated[str, Field(min_length=1, max_length=200, pattern=r"^[^\x00-\x1f]+$")]
Count = Annotated[int, Field(ge=1, le=10**15), _WHOLE]
Amount = Annotated[float, Field(gt=0, le=10**9)]
Seq = Annotated[int, Field(ge=0, le=MAX_SEQ), _WHOLE]
Words = Annotated[str, Field(min_length=1)]


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, use_attribute_docstrings=True)


class SessionChoices(Body):
    """Null leaves it to the agent and the settings."""

    provider: Name | None = None
    """Run on this provider alone."""
    prefer: Name | None = None
    """Put this provider first in the agent's chain."""
    model: Name | None = None
    """The model of the chain's first provider."""
    effort: Name | None = None
    permission_mode: PermissionMode | None = None


class Options(SessionChoices):
    """The flags of `veil task`. They last one run, on top of the session's choices."""

    output_schema: dict[str, Any] | None = None
    """A JSON Schema that the answer must fit."""
    max_steps: Count | None = None
    max_tokens: Count | None = None
    max_usd: Amount | None = None
    timeout: Amount | None = None
    """Seconds."""
    wait: bool | None = None
    """Sleep through usage limits and a spent daily budget."""
    verify: Words | None = None
    """A shell command that must succeed before the task is done."""
    race: Annotated[tuple[Name, ...], Field(min_length=2, max_length=MAX_RACERS, strict=False)] | None = None
    """Providers that all get the task at once, each in a copy of the folder."""

    def options(self) -> TurnOptions:
        return TurnOptions(**{name: getattr(self, name) for name in Options.model_fields})


class Prompt(Options):
    model_config = ConfigDict(
        json_schema_extra={
            "anyOf": [
                {"properties": {"prompt": {"minLength": 1}}},
                {"properties": {"images": {"minItems": 1}}, "required": ["images"]},
            ]
        }
    )

    prompt: str
    """It may be empty if there are images."""
    images: Annotated[list[str], Field(max_length=MAX_IMAGES)] = []
    """PNG, JPEG, GIF or WebP files, in base64."""

    @model_validator(mode="after")
    def _not_empty(self) -> Self:
        if not (self.prompt or self.images):
            raise ValueError("give a prompt, or an image")
        return self

    async def pictures(self) -> list[Image]:
        try:
            return [await fit(b64decode("".join(data.split()), validate=True)) for data in self.images]
        except ValueError:
            raise UsageError("images: give each file in base64, with no `data:` prefix.") from None
        except ToolError as error:
            raise UsageError(f"images: {error}") from None


class NewMessage(Prompt):
    steer: bool = False
    """If a turn is running, give the message to that one, which keeps its own options."""


class NewTask(Prompt):
    agent: Name | None = None
    session_id: Name | None = None
    """Go on with this session."""
    worktree: bool = False
    """Work in a git worktree of its own."""


class Budget(Body):
    max_steps: Count | None = None
    max_tokens: Count | None = None
    max_usd: Amount | None = None


class NewBatch(Options):
    prompts: Annotated[list[Words], Field(min_length=1, max_length=MAX_ITEMS)]
    """One task each. The limits beside this field hold for each of them."""
    title: Name | None = None
    agent: Name | None = None
    concurrency: Annotated[int, Field(ge=1, le=MAX_CONCURRENCY), _WHOLE] = CONCURRENCY
    worktree: bool = False
    """Give each task a git worktree of its own."""
    budget: Budget = Budget()
    """For all the tasks together."""

    def order(self) -> BatchOrder:
        return BatchOrder(
            title=self.title or one_line(self.prompts[0], 80),
            agent=self.agent,
            options=self.options(),
            concurrency=self.concurrency,
            worktree=self.worktree,
            **self.budget.model_dump(),
        )

    def items(self) -> list[Item]:
        """All are checked before the first is stored."""
        for index, prompt in enumerate(self.prompts):
            try:
                check_prompt(prompt)
            except UsageError as error:
                raise UsageError(f"prompts.{index}: {error}") from None
        return [Item(prompt, prompt) for prompt in self.prompts]


class NewSession(Body):
    agent: Name | None = None


class SessionChanges(Body):
    title: Annotated[str, Field(min_length=1, max_length=200)] | None = None
    choices: SessionChoices | None = None
    """Those that are left out stay as they are."""


class Forking(Body):
    at: Seq | None = None
    """The last message to keep. The default is all."""


class Forcing(Body):
    force: bool = False
    """Overwrite later changes that conflict."""


class Picking(Forcing):
    provider: Name
    """A racer's `name`."""


class Rewinding(Forcing):
    what: Rewind = "conversation"
    to: Seq | None = None
    """The last message to keep. The default takes back the last turn."""


class Said(Body):
    text: Words


class Answer(Body):
    answer: Words
    """To an approval: `once`, `session`, `save`, `no`, or any other text, which denies it with that reason.
    `save` also keeps its rule in the project's local settings. `always` is the same as `session`.
    `once` has a plan carried out in the mode `default`, and `session` in `acceptEdits`."""
    plan: Annotated[str, Field(min_length=1, max_length=100_000)] | None = None
    """The plan, as you have edited it."""
    provider: Name | None = None
    """Who is to carry the plan out."""

    def given(self) -> str | Decision:
        if self.plan is None and self.provider is None:
            return self.answer
        return replace(decision(self.answer), plan=self.plan, provider=self.provider)
