"""The keyword arguments that every way of running a turn takes."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, TypedDict, get_args

from veil.core.errors import UsageError
from veil.core.messages import JsonObject
from veil.core.tasks import PermissionMode, TurnOptions


class Options(TypedDict, total=False):
    """They mean what the flags of `veil task` mean. What is left out comes from the agent and settings."""

    provider: str | None
    model: str | None
    effort: str | None
    permission_mode: PermissionMode | None
    output_schema: JsonObject | None
    max_steps: int | None
    max_tokens: int | None
    max_usd: float | None
    timeout: float | None
    wait: bool | None
    allow: Sequence[str] | None
    deny: Sequence[str] | None
    fail_on_denial: bool | None
    instructions: str | None
    verify: str | None
    race: Sequence[str] | None


def turn_options(given: Mapping[str, Any]) -> TurnOptions:
    if unknown := given.keys() - Options.__annotations__.keys():
        raise TypeError(
            f"Unknown option {min(unknown)!r}. The options are {', '.join(Options.__annotations__)}."
        )
    if given.get("permission_mode") not in (None, *get_args(PermissionMode)):
        raise UsageError(f"permission_mode must be one of {', '.join(get_args(PermissionMode))}.")
    for name in "max_steps", "max_tokens", "max_usd", "timeout":
        if (limit := given.get(name)) is not None and not (isinstance(limit, int | float) and limit > 0):
            raise UsageError(f"{name} must be a number above zero, not {limit!r}.")
    for name in "instructions", "verify":
        if not isinstance(given.get(name) or "", str):
            raise UsageError(f"{name} must be a text.")
    rules = 'rules, as in ["bash(git *)"]'
    lists: dict[str, Any] = {name: _texts(given, name, rules) for name in ("allow", "deny")}
    lists["race"] = _texts(given, "race", 'providers, as in ["claude", "codex"]') or None
    return TurnOptions(**{**given, **lists})


def _texts(given: Mapping[str, Any], name: str, what: str) -> tuple[str, ...]:
    texts = given.get(name) or ()
    if isinstance(texts, str) or not (
        isinstance(texts, Collection) and all(isinstance(text, str) for text in texts)
    ):
        raise UsageError(f"{name} must be a list of {what}, not {texts!r}.")
    return tuple(texts)
