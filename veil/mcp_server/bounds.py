"""What a calling agent may choose, given what the person who started the server chose."""

from dataclasses import replace
from typing import TypeVar

from veil.core.asking import Approval, Decision, Postponed, Question
from veil.core.errors import UsageError
from veil.core.tasks import PermissionMode, TurnOptions, narrowest
from veil.runtime import routing
from veil.settings.agent import Agent
from veil.settings.loading import Configuration

N = TypeVar("N", int, float)


def widest_mode(config: Configuration, flags: TurnOptions) -> PermissionMode:
    """That of `veil task` with these flags. No choice of agent, provider or session leads past it."""
    return _usual_mode(config, config.agent(), flags)


def options_for(config: Configuration, agent: Agent, flags: TurnOptions, wanted: TurnOptions) -> TurnOptions:
    """For a new turn. Raises `UsageError` if the caller wants a mode or provider that it may not have."""
    if flags.provider and wanted.provider not in (None, flags.provider):
        raise UsageError(f"This server was started for the provider {flags.provider} alone.")
    options = narrowed(config, agent, flags, wanted)
    if wanted.permission_mode not in (None, options.permission_mode):
        raise UsageError(
            f"The mode {wanted.permission_mode} allows more than {options.permission_mode}, which is the "
            "most that this agent may have here. Only the person who starts `veil mcp` can change that."
        )
    return options


def narrowed(config: Configuration, agent: Agent, flags: TurnOptions, wanted: TurnOptions) -> TurnOptions:
    """The flags, with the mode and each limit as `wanted` has them where that is stricter."""
    options = replace(flags, output_schema=wanted.output_schema)
    if wanted.provider and not flags.provider:
        options = replace(options, provider=wanted.provider, model=None)
    own = agent.permission_mode or _usual_mode(config, agent, options)
    modes = widest_mode(config, flags), own, wanted.permission_mode or own
    return replace(
        options,
        permission_mode=narrowest(*modes),
        max_steps=_least(wanted.max_steps, flags.max_steps or agent.limits.max_steps),
        max_tokens=_least(wanted.max_tokens, flags.max_tokens or agent.limits.max_tokens),
        max_usd=_least(wanted.max_usd, flags.max_usd or agent.limits.max_usd),
        timeout=_least(wanted.timeout, flags.timeout or agent.limits.timeout),
    )


def _usual_mode(config: Configuration, agent: Agent, options: TurnOptions) -> PermissionMode:
    return options.permission_mode or routing.usual_mode(config, agent, options)


def _least(wanted: N | None, allowed: N | None) -> N | None:
    return min((limit for limit in (wanted, allowed) if limit is not None), default=None)


class Caller:
    """Implements `Asker`. The calling agent answers questions, in a later call. It never approves."""

    async def approve(self, approval: Approval) -> Decision:
        remedy = f" They can add {approval.grant} to permissions.allow." if approval.grant else ""
        return Decision(
            "deny", f"It needs their approval, and only another agent is here. {approval.reason}{remedy}"
        )

    async def ask(self, question: Question) -> str:
        raise Postponed(question)
