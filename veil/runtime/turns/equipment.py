"""What a session keeps between turns, and the setting up of each turn from it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from veil.core.asking import Asker
from veil.core.holding import Release, hold
from veil.core.tasks import Order, PermissionMode, Task
from veil.core.tools import Tool, ToolContext
from veil.gate.hooks import TOOL_EVENTS, Hooks
from veil.gate.pipeline import Gate
from veil.gate.policy import Policy
from veil.runtime import router
from veil.runtime.conversation import prompt
from veil.runtime.conversation.compaction import Compactor
from veil.runtime.conversation.ledger import Ledger
from veil.runtime.host import Host
from veil.runtime.turns.limits import Meter, own_allowance
from veil.runtime.turns.nudges import Progress
from veil.runtime.turns.steering import Steering
from veil.runtime.turns.structured import Answer
from veil.runtime.turns.turn import TurnState
from veil.runtime.turns.warm import WarmEngines
from veil.settings.agent import Agent
from veil.settings.loading import Configuration
from veil.settings.sections import HookEvent, HookGroup, McpServer
from veil.store.usage import Payer
from veil.tools import sandbox
from veil.tools.toolbox import Toolbox, open_toolbox


def _with_tool_hooks(agent: Agent, ancestors: Sequence[Agent]) -> dict[HookEvent, tuple[HookGroup, ...]]:
    """What watches an agent's calls also watches those of the agents that it starts."""
    hooks = dict(agent.hooks)
    for event in TOOL_EVENTS:
        for group in (group for ancestor in ancestors for group in ancestor.hooks.get(event, ())):
            if group not in hooks.get(event, ()):
                hooks[event] = (*hooks.get(event, ()), group)
    return hooks


class Equipment:
    def __init__(self, host: Host, config: Configuration, ledger: Ledger, tools: Sequence[Tool]) -> None:
        self.config = config
        self.servers: Mapping[str, McpServer] = {}
        """What the front end adds to the agent's own."""
        self.redact = config.redactor()
        self.engines = WarmEngines(host, config.cwd)
        self._host, self._ledger, self._tools = host, ledger, tools
        self._toolbox: tuple[Toolbox, Release] | None = None
        self._memory: str | None = None
        self._grants = {tool.spec.name for tool in tools if tool.spec.effect != "internal"}
        """A program that hands over a tool has approved it."""
        self._warned: set[str] = set()

    def agent(self) -> Agent:
        """Read afresh, so that an edit takes effect at the next turn."""
        return self.config.agent(self._ledger.info.agent, self._ledger.info.mode, self._warn_once)

    async def toolbox(self, agent: Agent) -> Toolbox:
        if self._toolbox is None:
            agent = replace(agent, mcp_servers={**self.servers, **agent.mcp_servers})
            opened = open_toolbox(self.config, agent, self._host.children, self._tools, self._ledger.warn)
            self._toolbox = await hold(self._host.group, opened)
        return self._toolbox[0]

    async def turn(self, task: Task, order: Order, asker: Asker | None) -> TurnState:
        """Stores nothing. Raises `UsageError` if the turn cannot start."""
        config, ledger, options, agent = self.config, self._ledger, order.options, self.agent()
        chain = router.chain(config, agent, options)
        mode = router.permission_mode(agent, options, chain[0])
        policies = [Policy.of(config, agent, mode)]
        above = [config.agent(ancestor.agent, ancestor.mode) for ancestor in order.ancestors]
        policies += [
            Policy.of(config, a, b.permission_mode) for a, b in zip(above, order.ancestors, strict=True)
        ]
        if any(policy.sandbox.mode != "off" for policy in policies):
            sandbox.require()
        if self._memory is None:
            self._memory = prompt.read_memory(config, agent)
        answer = None if options.output_schema is None else Answer(options.output_schema)
        context = self._context(asker)
        hooks = Hooks(_with_tool_hooks(agent, above), context, mode, ledger.warn)
        toolbox = await self.toolbox(agent)
        toolbox.narrow(tuple(ancestor.tools for ancestor in above if ancestor.tools is not None))
        allowances = (*order.allowances, *own_allowance(task.task_id, options, agent.limits))
        payer = Payer(task.task_id, task.session_id, agent.name, tuple(a.id for a in allowances))
        return TurnState(
            task=task,
            order=order,
            agent=agent,
            permission_mode=mode,
            chain=chain,
            system_prompt=prompt.assemble(
                config, agent, permission_mode=mode, output_schema=options.output_schema, memory=self._memory
            ),
            answer=answer,
            host=self._host,
            ledger=ledger,
            engines=self.engines,
            toolbox=toolbox,
            gate=Gate(policies, hooks, context, self._grants, self.redact),
            hooks=hooks,
            redact=self.redact,
            meter=Meter(
                self._host.database, ledger, task.task_id, allowances, config.settings.budget, options.wait
            ),
            payer=payer,
            progress=Progress(None if agent.mode == "chat" else order.prompt, agent.limits.remind_every),
            steering=Steering(ledger, self.redact),
            compactor=self.compactor(agent, hooks, payer),
        )

    def hooks(self, agent: Agent, mode: PermissionMode) -> Hooks:
        """For what happens outside a turn."""
        return Hooks(agent.hooks, self._context(None), mode, self._ledger.warn)

    def compactor(self, agent: Agent, hooks: Hooks, payer: Payer) -> Compactor:
        return Compactor(self._host, self.config, self._ledger, agent.compaction, hooks, payer, self.redact)

    async def close(self) -> None:
        await self.engines.stop_all()
        if self._toolbox is not None:
            await self._toolbox[1]()
            self._toolbox = None

    def _context(self, asker: Asker | None) -> ToolContext:
        config, ledger = self.config, self._ledger
        return ToolContext(
            cwd=config.cwd,
            root=config.root,
            home=config.home,
            agent=ledger.info.agent,
            session_id=ledger.session_id,
            children=self._host.children,
            environ=config.tool_environment(),
            messages=lambda: ledger.messages,
            asker=asker,
        )

    def _warn_once(self, text: str) -> None:
        if text not in self._warned:
            self._warned.add(text)
            self._ledger.warn(text)
