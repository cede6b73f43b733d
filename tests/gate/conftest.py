"""A real gate around the real built-in tools, with a scripted user."""

import os
from pathlib import Path

import pytest

from veil.core.asking import Decision
from veil.core.messages import Message, ToolCall, ToolResult
from veil.core.redaction import Redactor
from veil.core.tools import ToolContext
from veil.gate.hooks import Hooks
from veil.gate.pipeline import Gate
from veil.gate.policy import Policy
from veil.settings.agent import Agent
from veil.settings.sections import HookGroup, Permissions, Sandbox, Web
from veil.tools.builtin import TOOLS
from veil.tools.processes import Processes
from veil.tools.shell import shell_tools
from veil.tools.web import web_tools

BUILTIN = {tool.spec.name: tool for tool in (*TOOLS, *shell_tools(Processes()), *web_tools(Web()))}


def hook_groups(hooks):
    """`{event: [command or (matcher, command) or (matcher, command, timeout)]}`."""

    def group(matcher, command, timeout=60):
        return HookGroup(matcher=matcher, hooks=[{"command": command, "timeout": timeout}])

    return {
        event: tuple(group("", entry) if isinstance(entry, str) else group(*entry) for entry in entries)
        for event, entries in (hooks or {}).items()
    }


@pytest.fixture
def policy(project, home):
    def make(
        mode="default", *, hooks=None, sandbox=None, cwd=project, secrets=(), private_web=False, **rules
    ):
        agent = Agent(
            permissions=Permissions(**rules), hooks=hook_groups(hooks), sandbox=Sandbox(**sandbox or {})
        )
        return Policy(
            agent, mode, root=project, cwd=cwd, home=home / ".veil", secrets=secrets, private_web=private_web
        )

    return make


class Bench:
    """Runs calls as the runtime does, and gives `answers` in order to whatever the gate asks."""

    def __init__(self, policies, children, hooks, answers, secrets, tools, **options):
        self.asked, self.warnings, self.answers = [], [], answers
        self.messages, self.saved = [], []
        self.tools = BUILTIN | {tool.spec.name: tool for tool in tools}
        context = ToolContext(
            cwd=Path.cwd(),
            root=Path.cwd(),
            home=Path.home() / ".veil",
            agent="default",
            session_id="s1",
            children=children,
            environ=dict(os.environ),
            asker=None if answers is None else self,
            messages=lambda: self.messages,
        )
        self.hooks = Hooks(hook_groups(hooks), context, policies[0].mode, self.warnings.append)
        self.gate = Gate(policies, self.hooks, context, set(), Redactor(secrets), save=self.save, **options)

    async def save(self, rules):
        self.saved += rules

    async def approve(self, approval):
        self.asked.append(approval)
        answer = self.answers.pop(0)
        if isinstance(answer, Exception):
            raise answer
        return Decision(answer) if isinstance(answer, str) else answer

    def offer(self):
        return {spec.name: spec for spec in self.gate.offer(self.tools.values())}

    async def call(self, name, /, **arguments):
        call, tool = ToolCall("c1", name, arguments), self.tools.get(name)
        self.verdict = await self.gate.authorize(call, tool)
        if not self.verdict.allowed:
            return ToolResult(call.id, self.verdict.reason, is_error=True)
        result = await self.gate.run(call, tool, self.verdict)
        self.messages += [Message("assistant", (call,)), Message("tool", (result,))]
        return result


@pytest.fixture
def bench(policy, children):
    def make(
        mode="default", *, hooks=None, answers=None, secrets=(), tools=(), parents=(), timeout=600, **more
    ):
        policies = [policy(mode, hooks=hooks, secrets=secrets, **more), *parents]
        return Bench(policies, children, hooks, answers, secrets, tools, timeout=timeout)

    return make
