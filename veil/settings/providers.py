"""The entries of `providers`, one model per built-in type."""

import re
from collections.abc import Callable
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    model_validator,
)
from pydantic_core import PydanticCustomError

from veil.core.tasks import PermissionMode


def _url(text: str) -> str:
    if not re.match(r"https?://[^/\s]|\$\{", text.strip(), re.IGNORECASE):
        raise ValueError("must be a URL that starts with http:// or https://.")
    return text.strip()


def _key(text: str) -> str:
    if not (text.isascii() and text.strip().isprintable()):
        raise ValueError("has a character that no key has, such as a curly quote. Copy the key again.")
    return text.strip()


Url = Annotated[str, AfterValidator(_url)]
Key = Annotated[str, AfterValidator(_key)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, data: Any) -> Any:
        """Pydantic's own error does not say which keys there are, so it allows no suggestion."""
        if isinstance(data, dict) and cls.model_config.get("extra") == "forbid":
            known = [field.alias or name for name, field in cls.model_fields.items()]
            if keys := [key for key in data if key not in known]:
                raise PydanticCustomError(
                    "unknown_keys", "Unknown keys {keys}", {"keys": keys, "known": known}
                )
        return data

    @model_validator(mode="wrap")
    @classmethod
    def _no_truth_for_a_number(cls, data: Any, validate: Callable[[Any], Any]) -> Any:
        """On the model, since a validator on each field takes as long to build as all the rest."""
        section = validate(data)
        for key, given in data.items() if isinstance(data, dict) else ():
            if isinstance(given, bool) and type(getattr(section, key, given)) in (int, float):
                why = {"error": ValueError("must be a number.")}
                raise ValidationError.from_exception_data(
                    cls.__name__, [{"type": "value_error", "loc": (key,), "input": given, "ctx": why}]
                )
        return section


class Prices(Section):
    """US dollars per million tokens."""

    input: NonNegativeFloat
    output: NonNegativeFloat
    cached_input: NonNegativeFloat | None = None
    cache_write: NonNegativeFloat | None = None


class Provider(Section):
    """What every provider takes."""

    type: str
    model: str | None = None
    effort: str | None = Field(default=None, description="Reasoning effort, in the model's own words.")
    max_retries: NonNegativeInt = Field(
        default=2, description="Retries of a passing failure, before the next provider."
    )
    max_concurrency: PositiveInt | None = Field(default=None, description="Turns at once, per Veil process.")
    context_window: PositiveInt | None = Field(default=None, description="In tokens.")
    idle_timeout: PositiveFloat = Field(default=300, description="The longest silence, in seconds.")
    images: bool | None = Field(default=None, description="False for a model that reads only text.")
    prices: Prices | None = Field(default=None, description="For a model whose price Veil does not know.")
    permission_mode: PermissionMode | None = Field(
        default=None, description="Applies when it is first in the chain."
    )


class OpenAIProvider(Provider):
    """Any OpenAI-compatible API."""

    type: Literal["openai"] = "openai"
    base_url: Url = "https://api.openai.com/v1"
    api: Literal["chat", "responses"] | None = Field(
        default=None, description="Chat Completions or Responses. Left out, Veil chooses."
    )
    api_key: Key | None = Field(default=None, repr=False)
    headers: dict[str, str] = Field(default={}, repr=False, description="Sent with every request.")
    extra_body: dict[str, Any] = Field(default={}, description="Added to the body of every request.")


class VendorCliProvider(Provider):
    path: str | None = Field(default=None, description="The binary, if not the bundled one.")
    base_url: Url | None = None
    api_key: Key | None = Field(
        default=None, repr=False, description="Without one, the CLI's own saved login pays."
    )
    env: dict[str, str] = Field(
        default={}, repr=False, description="Added to the CLI's allowlisted environment."
    )
    native_tools: bool = Field(default=True, description="Keep the CLI's own file tools, behind Veil's gate.")
    extra_usage: bool = Field(
        default=False, description="Once the plan is spent, go on with paid extra usage or credits."
    )
    reserve_percent: float = Field(
        default=0, ge=0, le=100, description="The share of the plan that unattended work leaves to you."
    )


class ClaudeProvider(VendorCliProvider):
    """Claude Code."""

    type: Literal["claude-cli"] = "claude-cli"


class CodexProvider(VendorCliProvider):
    """The Codex CLI."""

    type: Literal["codex-cli"] = "codex-cli"
    max_concurrency: PositiveInt | None = Field(default=2, description="Turns at once, per Veil process.")


class PluginProvider(Provider):
    """A type that a plugin adds. Its engine checks the other keys, which are in `model_extra`."""

    model_config = ConfigDict(extra="allow")
