"""What a turn's model works with, whichever provider runs it: the prompt, the tools and the gate."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from anyio.to_thread import run_sync

from veil.core.errors import SettingsError, UsageError
from veil.core.messages import Notice
from veil.core.sessions import SessionInfo
from veil.core.tasks import Authority, PermissionMode, TaskRequest, TurnOptions, narrowest
from veil.core.tools import RESULT_CHARACTERS, ToolContext, ToolSpec
from veil.gate.hooks import TOOL_EVENTS, Hooks
from veil.gate.pipeline import Gate
from veil.gate.policy import Policy
from veil.gate.sightings import Sightings
from veil.runtime import routing
from veil.runtime.conversation import prompt
from veil.runtime.conversation.guidance import Guidance
from veil.runtime.conversation.log import Log
from veil.runtime.turn.structured import OutputSchema
from veil.settings import agents, saving, templates
from veil.settings.agent import Agent
from veil.settings.loading import Configuration
from veil.settings.sections import HookEvent, HookGroup
from veil.settings.templates import Invocation
from veil.store import sessions
from veil.tools import sandbox
from veil.tools.toolbox import Toolbox, is_plan_tool

SMALL_WINDOW = 16_000
"""In tokens. Below this, the usual prompt and tools would leave little room for the work."""


def check_options(config: Configuration, session: SessionInfo, options: TurnOptions) -> list[str]:
    """Raises the `UsageError` that would keep such a task from starting, before it is queued.

    Returns its warnings about guards, since nobody may be watching when it runs.
    """
    agent = config.agent(session.agent, session.mode)
    policy = Policy.of(config, _with_rules(agent, options), routing.usual_mode(config, agent, options))
    _check_mode(policy.mode, options)
    if options.output_schema is not None:
        OutputSchema(options.output_schema)
    return [*agent.unenforced, *Guidance(config, [policy]).warnings]


@dataclass(slots=True)
class Belongings:
    """What a session lends to each of its turns."""

    toolbox: Toolbox
    grants: set[str]
    """What the user has allowed for the session."""
    caution: Callable[[str], None]
    """Warns of a guard that does not hold, in a way that reaches the user of any front end."""
    memory: str | None = None
    """Read once, since a change to the prompt costs the provider's whole cache."""
    sightings: Sightings = field(default_factory=Sightings)


class Harness:
    """Making one reads files, so do it on a thread. Raises `UsageError` if the turn cannot start."""

    def __init__(
        self,
        config: Configuration,
        agent: Agent,
        options: TurnOptions,
        request: TaskRequest,
        log: Log,
        context: ToolContext,
        belongings: Belongings,
        attended: bool = False,
    ) -> None:
        agent = _with_rules(agent, options)
        if options.instructions:
            agent = replace(agent, prompt=f"{agent.prompt}\n\n{options.instructions}".strip())
        self.attended = attended and context.asker is not None
        """A person answers its requests, and so may widen its mode."""
        self.config, self.caution = config, belongings.caution
        self.warnings: list[str] = []
        """For `caution`, once the turn has begun."""
        self.command = templates.find(config, request.prompt) if request.expand else None
        agent = self._under(self.command, agent)
        self.agent, self.options, self.toolbox = agent, options, belongings.toolbox
        self.chain = routing.chain(config, agent, options)
        self.mode = routing.permission_mode(agent, options, self.chain[0])
        _check_mode(self.mode, options)
        self.schema = None if options.output_schema is None else OutputSchema(options.output_schema)
        self._window: int | None = None
        """That of the provider that has the turn, in tokens. One result may fill a quarter of it."""
        self._short = False
        self._log, self._belongings = log, belongings
        self._context = replace(context, result_limit=lambda: self._window or RESULT_CHARACTERS)
        self._ancestors = list(request.ancestors)
        self._above = [self._agent_of(above) for above in request.ancestors]
        self._chosen = log.info.choices.permission_mode
        self.hooks = Hooks(_with_tool_hooks(agent, self._above), self._context, self.mode, log.warn)
        policies = self._policies()
        self._guidance = Guidance(config, policies, context.messages, log.warn)
        self.warnings += self._guidance.warnings
        if self.command and (why := self._guidance.refusal(self.command.skill.path)):
            raise UsageError(f"{self.command.skill.path} cannot be sent to a model. {why}")
        if belongings.memory is None:
            belongings.memory = prompt.read_memory(config, agent, self._guidance)
        self.gate, self.system_prompt = self._gate(policies), self._prompt()

    @property
    def tool_bounds(self) -> tuple[Sequence[str], ...]:
        """The `tools` of the agents above this one."""
        return tuple(agent.tools for agent in self._above if agent.tools is not None)

    def tools(self) -> tuple[ToolSpec, ...]:
        tools = self.toolbox.offered(self._log.messages, self._short)
        if not (self.mode == "plan" and self.attended):
            tools = tuple(tool for tool in tools if not is_plan_tool(tool))
        return self.gate.offer(tools)

    async def fit_to(self, window: int | None) -> bool:
        """Size results, the prompt and the tools for a window. Returns whether the prompt has changed."""
        self._window, short = window, window is not None and window < SMALL_WINDOW
        if short == self._short:
            return False
        self._short = short
        self.system_prompt = await run_sync(self._prompt)
        return True

    async def set_mode(self, mode: PermissionMode) -> None:
        """It holds from the next call. The model hears of it at its next step."""
        self._chosen = self._log.info.choices.permission_mode
        if mode != self.mode:
            self.mode = mode
            await self._rebuild()

    async def heed_choices(self) -> None:
        """Take up a tighter mode that was chosen elsewhere, for this session or for one above it."""
        own = self._log.session_id
        ids = [own, *(ancestor.session_id for ancestor in self._ancestors if ancestor.session_id)]
        chosen = await self._log.host.database.quick(sessions.chosen_modes, ids)
        before = self.mode, list(self._ancestors)
        if chosen.get(own) != self._chosen:
            self._chosen = chosen.get(own)
            unchosen = replace(self.options, permission_mode=None)
            usual = routing.permission_mode(self.agent, unchosen, self.chain[0])
            self.mode = narrowest(self.mode, self._chosen or usual)
        for index, ancestor in enumerate(self._ancestors):
            if mode := chosen.get(ancestor.session_id or ""):
                tighter = narrowest(mode, ancestor.permission_mode)
                self._ancestors[index] = replace(ancestor, permission_mode=tighter)
        if before != (self.mode, self._ancestors):
            await self._rebuild()

    async def _rebuild(self) -> None:
        self.hooks.mode = self.mode
        self.gate = self._gate(
            self._policies()
        )  # at once, since the next call may come before the prompt is ready
        self.system_prompt = await run_sync(self._prompt)

    def _agent_of(self, above: Authority) -> Agent:
        command = templates.find(self.config, f"/{above.command}") if above.command else None
        return self._under(command, _with_rules(self.config.agent(above.agent, above.mode), above))

    def _under(self, command: Invocation | None, agent: Agent) -> Agent:
        if command is None:
            return agent
        grants = self.config.inherits_grants(agent.mode)
        return agents.with_command(agent, command.skill, self.warnings.append, grants=grants)

    def _policies(self) -> list[Policy]:
        config = self.config
        policies = [Policy.of(config, self.agent, self.mode)]
        for agent, ancestor in zip(self._above, self._ancestors, strict=True):
            policies.append(Policy.of(config, agent, ancestor.permission_mode))
        return policies

    def _gate(self, policies: Sequence[Policy]) -> Gate:
        if any(policy.sandbox.mode != "off" for policy in policies):
            sandbox.require()
        return Gate(
            policies,
            self.hooks,
            self._context,
            self._belongings.grants,
            self.config.redactor(),
            arrivals=self._guidance.arrivals,
            sightings=self._belongings.sightings,
            save=self._save_rules if self.config.project_folder else None,
        )

    async def _save_rules(self, rules: Sequence[str]) -> None:
        try:
            path = await run_sync(saving.allow, self.config, rules)
        except SettingsError as error:
            self._log.warn(f"{error} The rule holds for this session only.")
        else:
            self._log.publish(Notice("status", f"Saved in .veil/{path.name}: {', '.join(rules)}"))

    def _prompt(self) -> str:
        return prompt.assemble(
            self.config,
            self.agent,
            permission_mode=self.mode,
            output_schema=self.options.output_schema,
            memory=self._belongings.memory or "",
            short=self._short,
            guidance=self._guidance,
        )


def _check_mode(mode: PermissionMode, options: TurnOptions) -> None:
    if mode == "plan" and (options.verify or options.race):
        raise UsageError("Plan mode changes nothing, so it runs no check and no race. Choose another mode.")


def _with_rules(agent: Agent, source: TurnOptions | Authority) -> Agent:
    if not (source.allow or source.deny):
        return agent
    rules = agent.permissions
    more = {"allow": (*rules.allow, *source.allow), "deny": (*rules.deny, *source.deny)}
    return replace(agent, permissions=rules.model_copy(update=more))


def _with_tool_hooks(agent: Agent, ancestors: Sequence[Agent]) -> dict[HookEvent, tuple[HookGroup, ...]]:
    """What watches an agent's calls also watches those of the agents that it starts."""
    hooks = dict(agent.hooks)
    for event in TOOL_EVENTS:
        for group in (group for ancestor in ancestors for group in ancestor.hooks.get(event, ())):
            if group not in hooks.get(event, ()):
                hooks[event] = (*hooks.get(event, ()), group)
    return hooks
