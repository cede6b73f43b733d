"""The `cli` provider: how any AI command line is started and read."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, PositiveFloat, model_validator
from pydantic.alias_generators import to_camel

from veil.core.errors import ErrorKind
from veil.core.messages import JsonObject
from veil.settings.mistakes import suggest
from veil.settings.providers import Key, Provider, Section, Url

SESSION_ID = re.compile(r"\{session_id\}|\{sessionId\}")
_PATH = r"[^\s.=]+(?:\.[^\s.=]+)*"
_SELECTOR = re.compile(rf"{_PATH}(?: if {_PATH}=\S+(?: and {_PATH}=\S+)*)?")


def _selector(text: str) -> str:
    if not _SELECTOR.fullmatch(text := " ".join(text.split())):
        raise ValueError('must be a dotted path, such as "message.text" or "item.text if item.type=answer".')
    return text


def _pattern(text: str) -> str:
    try:
        re.compile(text)
    except re.error as error:
        raise ValueError(f"is no regular expression: {error}.") from None
    return text


def _variable(name: str) -> str:
    if not name or "=" in name:
        raise ValueError("must be the name of an environment variable.")
    return name


def _sha256(text: str) -> str:
    if not re.fullmatch(r"[0-9a-f]{64}", text := text.strip().lower().removeprefix("sha256:")):
        raise ValueError("must be 64 hexadecimal digits. `veil plugins hash PATH` prints them.")
    return text


Selectors = tuple[Annotated[str, AfterValidator(_selector)], ...]
Variable = Annotated[str, AfterValidator(_variable)]
Flag = Annotated[str, Field(min_length=1)]
"""Its value is the next argument or, if it ends with `=`, is joined to it."""


class _EitherCase(Section):
    @model_validator(mode="before")
    @classmethod
    def _in_snake_case(cls, data: Any) -> Any:
        return cls.respell(data) if isinstance(data, dict) else data

    @classmethod
    def respell(cls, data: JsonObject) -> JsonObject:
        names = {to_camel(name): name for name in cls.model_fields}
        return {names.get(key, key): value for key, value in data.items()}


class Silence(Section):
    """The longest silence, in seconds. Each is `idle_timeout` unless it is given."""

    fresh: PositiveFloat | None = None
    resume: PositiveFloat | None = None


def _both(value: Any) -> Any:
    return {"fresh": value, "resume": value} if isinstance(value, int | float) else value


class UsageFields(_EitherCase):
    """Where a CLI states what it used. The last statement of a run counts."""

    input_tokens: Selectors = ("usage.input_tokens", "usage.prompt_tokens")
    output_tokens: Selectors = ("usage.output_tokens", "usage.completion_tokens")
    cached_tokens: Selectors = ("usage.cached_input_tokens", "usage.prompt_tokens_details.cached_tokens")
    cost_usd: Selectors = ("total_cost_usd", "cost_usd", "usage.cost_usd")
    cumulative: bool = Field(default=False, description="The numbers cover the whole session, not one run.")


class Artifact(Section):
    """Pins what is run."""

    sha256: Annotated[str, AfterValidator(_sha256)]
    path: str | None = Field(default=None, description="A file or a folder. Without it, the command itself.")


class CliProvider(Provider, _EitherCase):
    """Any AI command line. Each key may also be spelled in camelCase."""

    type: Literal["cli"] = "cli"
    preset: str | None = Field(default=None, description="Supplies defaults. `veil plugins` lists them.")

    command: str = Field(default="", description="A program on PATH, or a path. No shell is involved.")
    args: tuple[str, ...] = ()
    resume_args: tuple[str, ...] | None = Field(default=None, description="Replace args, with {session_id}.")
    env: dict[Variable, str] = Field(default={}, repr=False, description="Added to the allowlisted ones.")
    inherit_env: tuple[Variable, ...] = Field(default=(), description="More variables to pass on, if set.")
    input: Literal["stdin", "arg"] = "stdin"
    working_folder: Literal["project", "scratch"] = "project"
    serialize: bool = Field(default=False, description="One run of this command at a time.")
    watchdog: Annotated[Silence, BeforeValidator(_both, json_schema_input_type=Silence | float)] = (
        Silence.model_construct()
    )
    runtime_artifact: Artifact | None = None

    base_url: Url | None = None
    base_url_env: Variable | None = Field(default=None, description="The variable that gets base_url.")
    api_key: Key | None = Field(default=None, repr=False)
    api_key_env: Variable | None = Field(default=None, description="The variable that gets api_key.")
    subscription: bool = Field(default=False, description="With no api_key, a subscription pays.")

    output: Literal["text", "json", "jsonl"] = "text"
    text_fields: Selectors = (
        *("result", "response", "answer", "text", "content", "output", "delta", "delta.text"),
        *("message.content", "message", "choices.0.message.content"),
    )
    text_events: Literal["pieces", "messages"] = Field(
        default="pieces", description="Pieces add up to the answer. Of messages, the last is the answer."
    )
    reasoning_fields: Selectors = ()
    session_id_fields: Selectors = ("session_id", "sessionId", "conversation_id", "thread_id")
    usage_fields: UsageFields = UsageFields.model_construct()
    error_fields: Selectors = (
        *("error.message", "message if type=error", "message if status=error", "error"),
        *("result if is_error=true", "is_error if is_error=true"),
    )
    error_code_fields: Selectors = ("error.code", "error.type", "error.status", "code", "status")
    retry_after_fields: Selectors = ("error.retry_after", "retry_after")
    error_codes: dict[str, ErrorKind] = Field(default={}, description="What the CLI's own codes mean.")
    exit_codes: dict[int, ErrorKind] = Field(default={}, description="What its exit statuses mean.")
    error_patterns: dict[ErrorKind, Annotated[str, AfterValidator(_pattern)]] = Field(
        default={}, description="Regular expressions for the error and the stderr of a run that failed."
    )

    model_arg: Flag | None = None
    model_aliases: dict[str, str] = Field(default={}, description="From Veil's name to the CLI's.")
    effort_arg: Flag | None = None
    output_schema_arg: Flag | None = Field(default=None, description="Gets the path of a JSON Schema.")
    session_arg: Flag | None = None
    session_mode: Literal["always", "existing", "none"] | None = Field(
        default=None, description="Unless given: always with session_arg, existing with resume_args."
    )
    system_prompt_arg: Flag | None = None
    system_prompt_file_arg: Flag | None = None
    system_prompt_when: Literal["first", "always", "never"] = "first"
    image_arg: Flag | None = None
    image_mode: Literal["repeat", "list"] = "repeat"

    owns_native_compaction: bool = Field(default=False, description="Veil never summarises for it.")
    native_tool_mode: Literal["none", "always-on", "selectable"] = "always-on"
    native_tools_off_args: tuple[str, ...] = Field(default=(), description="For a selectable CLI.")
    native_tools: bool | None = Field(
        default=None, description="Whether to leave its tools on where the policy allows. Unset: if no MCP."
    )
    bundle_mcp: bool = Field(default=False, description="Offer Veil's tools through a loopback MCP server.")
    bundle_mcp_mode: Literal["claude-config-file", "codex-config-overrides", "gemini-system-settings"] = (
        "claude-config-file"
    )

    @model_validator(mode="before")
    @classmethod
    def _over_its_preset(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        entry = cls.respell(data)
        if not isinstance(name := entry.get("preset"), str):
            return entry
        defaults = preset_defaults(name)
        for key, value in entry.items():
            both = isinstance(value, dict) and isinstance(defaults.get(key), dict)
            defaults[key] = defaults[key] | value if both and key != "runtime_artifact" else value
        return defaults

    @model_validator(mode="after")
    def _coherent(self) -> Self:
        if not self.command.strip():
            raise ValueError('needs a "command", or a "preset" that has one.')
        if self.sessions != "none" and not (
            self.session_arg or _names_session(self.resume_args or self.args)
        ):
            raise ValueError("cannot resume a session: put {session_id} in resume_args, or set session_arg.")
        if _names_session(self.args) and self.sessions != "always":
            raise ValueError('has {session_id} in args, which needs "session_mode": "always".')
        if self.input == "stdin" and any("{prompt}" in arg for arg in self.args + (self.resume_args or ())):
            raise ValueError('has {prompt} in its arguments, which needs "input": "arg".')
        for name in () if self.preset else ("base_url", "api_key"):
            if getattr(self, name) and not getattr(self, f"{name}_env"):
                raise ValueError(f"needs {name}_env, the variable in which the CLI looks for its {name}.")
        return self

    @property
    def sessions(self) -> Literal["always", "existing", "none"]:
        if self.session_mode:
            return self.session_mode
        if self.session_arg or _names_session(self.args):
            return "always"
        return "existing" if self.resume_args else "none"


def _names_session(args: tuple[str, ...]) -> bool:
    return any(map(SESSION_ID.search, args))


def preset_defaults(name: str) -> JsonObject:
    """Raises `ValueError` if there is no such preset, or if its manifest is broken."""
    from veil.settings import plugins

    presets = plugins.installed("preset")
    if name not in presets:
        raise ValueError(f"has the unknown preset {name!r}. {suggest(name, presets)}")
    if fault := presets[name].fault:
        raise ValueError(f"cannot use the preset {name}. {fault}")
    return CliProvider.respell(presets[name].defaults)
