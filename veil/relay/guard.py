"""Veil's policy, as it applies to the calls that a CLI makes in its own UI."""

import shlex
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from anyio.to_thread import run_sync

from veil.core.errors import SettingsError, ToolError
from veil.core.messages import JsonObject, ToolCall
from veil.core.native import Objection
from veil.core.tasks import PermissionMode
from veil.core.tools import ToolContext, ToolSpec
from veil.gate.hooks import Hooks
from veil.gate.names import FILE_WRITERS, veil_name
from veil.gate.policy import Policy
from veil.gate.rules import Rule
from veil.gate.rulings import ALLOW, Ruling, strictest
from veil.process.children import Children
from veil.settings.agent import Agent
from veil.settings.inherited.setup import InheritedRule
from veil.settings.loading import Configuration
from veil.settings.places import Cli
from veil.settings.sections import Sandbox

_READERS = ("read_file", "list_dir", "glob", "grep")


def beyond_a_ui(agent: Agent) -> str | None:
    """Why no CLI's own UI can be held to this agent's policy."""
    if agent.sandbox.mode != "off":
        return "Veil's sandbox cannot hold the commands of a CLI's own UI."
    if agent.tools is not None and "*" not in agent.tools:
        return f"A CLI's own UI cannot be kept to the tools of the agent {agent.name}."
    return None


def lost_guards(config: Configuration, cli: Cli | None) -> list[str]:
    """The guards in a CLI's settings that neither Veil nor `cli` enforces."""
    lost = []
    for note in (note for note in config.setup.notes if _cli_of(note.path, config) != cli):
        if note.fate == "unenforced":
            lost.append(str(note))
        elif (note.fate, note.text) == ("withheld", "hooks"):
            with suppress(OSError):
                if b"PreToolUse" in note.path.read_bytes():
                    lost.append(f"{note.path}: its hooks run only after `veil trust`.")
    return lost


def is_rule(text: str) -> bool:
    """Claude Code takes some that Veil does not."""
    try:
        Rule(text, "/", "/", restricts=True)
    except SettingsError:
        return False
    return True


class Guard:
    """A `UiGuard`. A CLI enforces its own rules and hooks, so only a `held` one gets its rules from Veil too.

    `denied` are more deny rules, such as those in the arguments that another CLI was started with.
    """

    def __init__(
        self,
        config: Configuration,
        agent: Agent,
        cli: Cli,
        children: Children,
        *,
        held: bool = False,
        denied: Sequence[str] = (),
    ) -> None:
        rules = [rule for rule in agent.inherited_rules if held or _cli_of(rule.source, config) != cli]
        rules += [InheritedRule("deny", text, Path("the command line")) for text in denied]
        groups = (
            group.model_copy(
                update={"hooks": tuple(h for h in group.hooks if getattr(h, "cli", None) != cli)}
            )
            for group in agent.hooks.get("PreToolUse", ())
        )
        self._groups = tuple(group for group in groups if group.hooks)
        self._agent = replace(agent, inherited_rules=tuple(rules), sandbox=Sandbox())
        self._config, self._children = config, children
        self._policies: dict[PermissionMode, Policy] = {}
        # Where the CLI that was left had a guard that Veil lacks, the user's allow rules counted on it.
        self._grants = not lost_guards(config, cli) and all(map(is_rule, denied))
        self._rules = self.policy("bypassPermissions")
        self.active = bool(self._groups or self._rules.restricting)

    def policy(self, mode: PermissionMode) -> Policy:
        if mode not in self._policies:
            self._policies[mode] = Policy.of(self._config, self._agent, mode)
        return self._policies[mode]

    @property
    def denied(self) -> list[tuple[str, str | None]]:
        rules = (rule for rule, ruling in self._rules.restricting if ruling.action == "deny")
        return [
            (rule.text if rule.tool.startswith("mcp__") else rule.tool, rule.pattern and rule.written)
            for rule in rules
        ]

    async def objection(self, calls: Sequence[ToolCall], *, planning: bool) -> Objection | None:
        rulings = [await run_sync(self._judge, calls, "bypassPermissions")]
        if planning and (plan := await run_sync(self._judge, calls, "plan")).action == "deny":
            rulings.append(plan)
        for call in calls if self._groups and strictest(rulings).action != "deny" else ():
            rulings.append(await self._ask_hooks(call))
        return _objection(strictest(rulings))

    def verdict(self, calls: Sequence[ToolCall], mode: PermissionMode) -> Objection | None:
        objection = _objection(self._judge(calls, mode))
        if objection is None and not self._grants:
            return Objection("ask", "A guard in the CLIs' settings is one that Veil cannot enforce.")
        return objection

    def _judge(self, calls: Sequence[ToolCall], mode: PermissionMode) -> Ruling:
        policy = self.policy(mode)
        try:
            return strictest([policy.judge(*self._as_judged(call)) for call in calls])
        except ToolError as error:
            return Ruling("deny", str(error))

    def _as_judged(self, call: ToolCall) -> tuple[ToolSpec, JsonObject]:
        name, arguments, cwd = call.name, call.arguments, str(self._config.cwd)
        if name.startswith("mcp__"):
            return ToolSpec(name, "", {}, "unknown", folders=(cwd,)), arguments
        match name := veil_name(name):
            case "bash":
                if (folder := arguments.get("workdir") or cwd) != cwd:
                    arguments = {"command": f"cd {shlex.quote(folder)}\n{arguments['command']}"}
                return ToolSpec(name, "", {}, "shell", "command"), arguments
            case "web_fetch" | "web_search":
                return ToolSpec(name, "", {}, "web", "url" if name == "web_fetch" else None), arguments
            case "agent_spawn":
                arguments = {"agent": arguments.get("subagent_type") or arguments.get("agent_type")}
            case "skill":
                arguments = {"name": arguments.get("skill")}
            case _ if name in _READERS or name in FILE_WRITERS:
                return ToolSpec(name, "", {}, "read" if name in _READERS else "write", "path"), arguments
        return ToolSpec(name, "", {}, "internal"), arguments

    async def _ask_hooks(self, call: ToolCall) -> Ruling:
        """A hook's `allow` counts for nothing here, and its rewrite cannot be passed on."""
        given = {name: value for name, value in call.arguments.items() if name != "workdir"}
        hooks = Hooks({"PreToolUse": self._groups}, self._context, "default", lambda warning: None)
        said = await hooks.fire("PreToolUse", call.name, tool_input=given, tool_use_id=call.id)
        if said.blocked or said.halt:
            return Ruling("deny", f"A hook blocked this call: {said.reason if said.blocked else said.halt}")
        if said.arguments not in (None, given):
            return Ruling("ask", "A hook would rewrite this call, which Veil cannot do in this UI.")
        return (
            Ruling("ask", said.reason or "A hook asks for approval.") if said.permission == "ask" else ALLOW
        )

    @cached_property
    def _context(self) -> ToolContext:
        config = self._config
        return ToolContext(
            cwd=config.cwd,
            root=config.root,
            home=config.home,
            agent=self._agent.name,
            session_id="",
            children=self._children,
            environ=config.tool_environment(),
        )


def _objection(ruling: Ruling) -> Objection | None:
    if ruling.action == "deny":
        return Objection("deny", f"Denied. {ruling.reason} Do not try to reach the same end another way.")
    return Objection("ask", ruling.reason) if ruling.action == "ask" else None


def _cli_of(source: Path, config: Configuration) -> Cli:
    codexs = source.is_relative_to(config.codex_home) or source.suffix in (".rules", ".toml")
    return "codex" if codexs else "claude"
