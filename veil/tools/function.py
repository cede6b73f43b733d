"""A tool made of a pydantic model for its arguments and an async function, and its earlier calls."""

from collections.abc import Awaitable, Callable, Iterator, Sequence
from functools import cached_property, lru_cache
from inspect import cleandoc
from typing import Any, Generic, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError
from pydantic.json_schema import GenerateJsonSchema

from veil.core.errors import ToolError
from veil.core.messages import JsonObject, Message, ToolCall, ToolResult
from veil.core.tools import Effect, Output, ToolContext, ToolSpec

NAME_LENGTH = 53
"""Providers take 64 characters, and Claude Code puts `mcp__veil__` in front."""


class Arguments(BaseModel):
    model_config = ConfigDict(extra="forbid", defer_build=True)


A = TypeVar("A", bound=BaseModel)
Run = Callable[[A, ToolContext], Awaitable[Output | str]]
Preview = Callable[[A, ToolContext], Awaitable[str | None]]


class _Untitled(GenerateJsonSchema):
    """Titles only repeat the names, in every request."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def default_schema(self, schema: Any) -> JsonObject:
        """An optional argument is shown as its type alone: shorter, and some servers reject `anyOf`."""
        inner = schema["schema"]
        if inner["type"] == "nullable" and schema.get("default", ...) is None:
            return self.generate_inner(inner["schema"])
        return super().default_schema(schema)


@lru_cache(256)  # some tools are made anew for each session
def parameters_of(model: type[BaseModel]) -> JsonObject:
    schema = model.model_json_schema(schema_generator=_Untitled)
    del schema["title"]
    return schema


def check(model: type[A], arguments: JsonObject, name: str) -> A:
    """Raises `ToolError` with what the model must change."""
    try:
        return model.model_validate(arguments)
    except ValidationError as error:
        faults = (f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}" for fault in error.errors()[:10])
        raise ToolError(f"Wrong arguments for {name}. {'; '.join(faults)}.") from None


class FunctionTool(Generic[A]):
    """The function's name and docstring are what the model reads."""

    def __init__(
        self,
        function: Run[A],
        model: type[A],
        effect: Effect,
        subject: str | None = None,
        parallel: bool = False,
        preview: Preview[A] | None = None,
        resumable: bool = False,
    ) -> None:
        self._function, self._model, self._preview = function, model, preview
        self._effect, self._subject, self._parallel = effect, subject, parallel
        self._resumable = resumable

    @cached_property
    def spec(self) -> ToolSpec:
        schema = parameters_of(self._model)
        description = cleandoc(self._function.__doc__ or "")
        return ToolSpec(
            self._function.__name__,
            description,
            schema,
            self._effect,
            self._subject,
            self._parallel,
            resumable=self._resumable,
        )

    def validate(self, arguments: JsonObject) -> JsonObject:
        checked = check(self._model, arguments, self._function.__name__)
        return checked.model_dump(mode="json", exclude_none=True)

    async def preview(self, arguments: JsonObject, context: ToolContext) -> str | None:
        return await self._preview(self._model.model_validate(arguments), context) if self._preview else None

    async def run(self, arguments: JsonObject, context: ToolContext) -> Output:
        output = await self._function(self._model.model_validate(arguments), context)
        return Output(output) if isinstance(output, str) else output


def tool(
    model: type[A],
    effect: Effect,
    *,
    subject: str | None = None,
    parallel: bool = False,
    preview: Preview[A] | None = None,
    resumable: bool = False,
) -> Callable[[Run[A]], FunctionTool[A]]:
    return lambda function: FunctionTool(function, model, effect, subject, parallel, preview, resumable)


def successful_calls(messages: Sequence[Message], name: str, model: type[A]) -> Iterator[A]:
    """The arguments of the calls to this tool that worked, latest first.

    State that is read back from the session in this way follows resumes, forks and rewinds.
    """
    failed: dict[str, bool] = {}
    for message in reversed(messages):
        for part in reversed(message.parts):
            if isinstance(part, ToolResult):
                failed[part.call_id] = part.is_error
            elif isinstance(part, ToolCall) and not failed.pop(part.id, True) and part.name == name:
                try:
                    yield model.model_validate(part.arguments)
                except ValidationError:  # a hook repaired the call, or the session was imported
                    continue
