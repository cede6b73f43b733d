"""The entries of `providers`, one model per built-in type."""

from typing import Any, Literal

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
)

from veil.core.tasks import PermissionMode


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)


class Prices(Section):
    """US dollars per million tokens."""

    input: NonNegativeFloat
    output: NonNegativeFloat
    cached_input: NonNegativeFloat | None = None


class Provider(Section):
    """What every provider takes."""

    type: str
    model: str | None = None
    effort: str | None = Field(None, description="Reasoning effort, in the model's own words.")
    max_retries: NonNegativeInt = Field(
        2, description="Retries of a passing failure, before the next provider."
    )
    max_concurrency: PositiveInt | None = Field(None, description="Turns at once, per Veil process.")
    context_window: PositiveInt | None = Field(None, description="In tokens.")
    idle_timeout: PositiveFloat = Field(300, description="The longest silence, in seconds.")
    images: bool | None = Field(None, description="False for a model that reads only text.")
    prices: Prices | None = Field(None, description="For a model whose price Veil does not know.")
    permission_mode: PermissionMode | None = Field(None, description="Applies when it is first in the chain.")


class OpenAIProvider(Provider):
    """Any OpenAI-compatible Chat Completions API."""

    type: Literal["openai"] = "openai"
    base_url: str = "https://api.openai.com/v1"
    api_key: str | None = Field(None, repr=False)
    headers: dict[str, str] = Field({}, repr=False, description="Sent with every request.")
    extra_body: dict[str, Any] = Field({}, description="Added to the body of every request.")


class VendorCliProvider(Provider):
    path: str | None = Field(None, description="The binary, if not the bundled one.")
    base_url: str | None = None
    api_key: str | None = Field(None, repr=False, description="Without one, the CLI's own saved login pays.")
    env: dict[str, str] = Field({}, repr=False, description="Added to the CLI's allowlisted environment.")
    native_tools: bool = Field(True, description="Keep the CLI's own file tools, behind Veil's gate.")


class ClaudeProvider(VendorCliProvider):
    """Claude Code."""

    type: Literal["claude-cli"] = "claude-cli"


class CodexProvider(VendorCliProvider):
    """The Codex CLI."""

    type: Literal["codex-cli"] = "codex-cli"
    max_concurrency: PositiveInt | None = Field(2, description="Turns at once, per Veil process.")
