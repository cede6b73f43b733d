"""The steps that every tool call passes, on every engine."""

import math
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import anyio

from veil.core.asking import Approval
from veil.core.errors import SettingsError, ToolError, VeilError, sole
from veil.core.messages import JsonObject, ToolCall, ToolResult
from veil.core.tokens import fitting, width
from veil.core.tools import RESULT_CHARACTERS, Confinement, Output, Tool, ToolContext, ToolSpec, Verdict
from veil.gate.hooks import Hooks, Outcome
from veil.gate.paths import locate
from veil.gate.policy import Policy
from veil.gate.rules import Rule
from veil.gate.rulings import Ruling, strictest
from veil.gate.sightings import Sightings, fit_for_twin

TIMEOUT = 600.0
"""Seconds, for a tool that keeps no time limit of its own."""
_EDITING = ("edit_file", "notebook_edit")
_SEEING = ("read_file", "write_file", *_EDITING)


class Gate:
    """One agent's way to its tools. `grants` is the session's, and grows when the user says so.

    `arrivals` gives the instructions that follow the result of a call, by its tool and its arguments.
    `sightings` is the session's too. `save` keeps rules for good, if the user answers "always".
    """

    def __init__(
        self,
        policies: Sequence[Policy],
        hooks: Hooks,
        context: ToolContext,
        grants: set[str],
        redact: Callable[[str], str],
        *,
        timeout: float = TIMEOUT,
        arrivals: Callable[[str, JsonObject], Awaitable[list[str]]] | None = None,
        sightings: Sightings | None = None,
        save: Callable[[Sequence[str]], Awaitable[None]] | None = None,
    ) -> None:
        self._policies, self._hooks, self._context = policies, hooks, replace(context, redact=redact)
        self._arrivals = arrivals
        self._sightings, self._save = sightings or Sightings(), save
        self._stale_edits: set[str] = set()
        """Calls that edit a file which has changed unseen. They do not count as seeing it."""
        self._grants, self._redact, self._timeout = grants, redact, timeout
        self._offer: tuple[tuple[Tool, ...], tuple[ToolSpec, ...]] = ((), ())

    def offer(self, tools: Iterable[Tool]) -> tuple[ToolSpec, ...]:
        """What the model is told of. The same tools give the same tuple."""
        tools = tuple(tools)
        if tools != self._offer[0]:
            hidden = self._hidden if any(policy.has_read_rules for policy in self._policies) else None
            specs = (
                (replace(spec, hidden=hidden) if hidden else spec)
                if all(policy.enforceable_on_twin(spec) for policy in self._policies)
                else replace(spec, replaceable=False)
                for spec in (tool.spec for tool in tools)
                if not any(policy.forbids(spec) for policy in self._policies)
            )
            self._offer = tools, tuple(specs)
        return self._offer[1]

    def unguardable(self) -> str | None:
        """Why an engine with ungated tools of its own may not run, as a clause that starts with "it"."""
        if self._hooks.guards(inherited=False):
            return "it cannot run PreToolUse hooks before its own tools"
        return next(filter(None, (policy.unguardable() for policy in self._policies)), None)

    @property
    def inherits_guards(self) -> bool:
        """Whether the CLIs' files add rules or hooks. These do not keep an ungated engine from running."""
        return self._hooks.guards(inherited=True) or any(p.inherits_restrictions for p in self._policies)

    @property
    def planning(self) -> bool:
        return any(policy.mode == "plan" for policy in self._policies)

    async def may_write(self, spec: ToolSpec, arguments: JsonObject) -> bool:
        if spec.effect != "shell":
            return self._policies[0].may_write(spec, arguments)
        return await anyio.to_thread.run_sync(self._policies[0].may_write, spec, arguments)

    async def shell_context(self) -> ToolContext:
        """For a command of the user's own that runs what the agent wrote, and so needs the same sandbox."""
        return replace(self._context, confinement=await self._confinement())

    async def authorize(self, call: ToolCall, tool: Tool | None, *, twin: bool = False) -> Verdict:
        """Pre-hooks, validation, the policies, then the user. `Postponed` passes through.

        With `twin`, it is a CLI's own version of the tool that will run.
        """
        if tool is None or call.malformed is not None:
            return Verdict(False, call.arguments, self._redact(self._unusable(call, tool)), invalid=True)
        if self._hooks.halted:
            return Verdict(False, call.arguments, self._redact(self._hooks.halted))
        said = Outcome()
        if "PreToolUse" in self._hooks:
            said = await self._hooks.fire(
                "PreToolUse", call.name, tool_input=call.arguments, tool_use_id=call.id
            )
        arguments = call.arguments if said.arguments is None else said.arguments
        context = self._cap(self._redact(said.context)) if said.context else ""
        if said.blocked or said.halt:
            reason = f"A hook blocked this call: {said.reason if said.blocked else said.halt}"
            return Verdict(False, arguments, self._cap(self._redact(reason)), context=context)
        try:
            arguments = tool.validate(arguments)
            call = replace(call, arguments=arguments)
            rulings = await self._judge(tool.spec, arguments)
            if any(ruling.action != "allow" for ruling in rulings) or said.permission:
                refusal = await self._settle(call, tool, rulings, said)
                if refusal is not None:
                    return Verdict(False, arguments, self._redact(refusal), context=context)
            await self._check_write(call)
            if twin and call.name == "write_file":
                fitting = partial(fit_for_twin, self._file(arguments), arguments["content"], self._redact)
                arguments = arguments | {"content": await anyio.to_thread.run_sync(fitting)}
        except ToolError as error:
            return Verdict(False, arguments, self._redact(str(error)), invalid=True, context=context)
        return Verdict(True, arguments, context=context)

    async def run(
        self,
        call: ToolCall,
        tool: Tool,
        verdict: Verdict,
        progress: Callable[[str], None] = lambda text: None,
    ) -> ToolResult:
        """Run an allowed call. A tool's failure is a result; a `VeilError` and cancellation pass through."""
        spec = tool.spec
        keeps_time = spec.effect in ("internal", "shell") or spec.name.startswith("mcp__")
        confinement = await self._confinement() if spec.effect == "shell" else None
        context = replace(
            self._surroundings(call.id, spec, verdict.arguments, confinement), progress=progress
        )
        output = Output(f"{spec.name} was stopped after {self._timeout:g} seconds.", is_error=True)
        with anyio.move_on_after(math.inf if keeps_time else self._timeout):
            try:
                output = await tool.run(verdict.arguments, context)
            except Exception as raised:
                error = sole(raised)
                if isinstance(error, ToolError):
                    output = Output(str(error), is_error=True)
                elif isinstance(error, VeilError):
                    raise error from error.__cause__
                elif spec.effect == "unknown" or isinstance(error, OSError | UnicodeError):
                    output = Output(f"{spec.name} failed. {type(error).__name__}: {error}", is_error=True)
                else:
                    raise
        result = ToolResult(call.id, output.text, output.is_error, output.images, output.diff)
        return await self.observe(call, verdict, result)

    async def observe(self, call: ToolCall, verdict: Verdict, result: ToolResult) -> ToolResult:
        """What follows any run: redaction, the cap, post-hooks, and what the hooks want the model to know."""
        if call.name in _SEEING and not result.is_error and call.id not in self._stale_edits:
            with suppress(ValueError):
                self._sightings.note(self._file(verdict.arguments))
        self._stale_edits.discard(call.id)
        text = self._cap(self._redact(result.text))
        notes = [verdict.context]
        if result.is_error and "PostToolUseFailure" in self._hooks:
            said = await self._hooks.fire(
                "PostToolUseFailure", call.name, tool_input=verdict.arguments, tool_use_id=call.id, error=text
            )
            notes += [said.reason if said.blocked else "", said.context]
        elif not result.is_error and "PostToolUse" in self._hooks:
            said = await self._hooks.fire(
                "PostToolUse",
                call.name,
                tool_input=verdict.arguments,
                tool_use_id=call.id,
                tool_response=text,
            )
            notes += [said.reason if said.blocked else "", said.context]
        for note in filter(None, notes):
            text += f"\n\n[From a hook] {self._cap(self._redact(note))}"
        for section in await self._arrivals(call.name, verdict.arguments) if self._arrivals else ():
            text += f"\n\n[From Veil: the user's instructions for work here]\n{self._cap(section)}"
        diff = result.diff and self._redact(result.diff)
        return result if (text, diff) == (result.text, result.diff) else replace(result, text=text, diff=diff)

    async def _judge(self, spec: ToolSpec, arguments: JsonObject) -> list[Ruling]:
        def judge() -> list[Ruling]:
            return [policy.judge(spec, arguments) for policy in self._policies]

        # Judging a command can mean walking a folder, or asking git.
        return await anyio.to_thread.run_sync(judge) if spec.effect == "shell" else judge()

    def _file(self, arguments: JsonObject) -> str:
        return locate(str(arguments.get("path")), str(self._context.cwd)).real

    def _may_read(self, arguments: JsonObject) -> bool:
        return all(policy.may_read(locate(arguments["path"], policy.cwd)) for policy in self._policies)

    async def _check_write(self, call: ToolCall) -> None:
        """Raises `ToolError` if the call would destroy what the model has not seen."""
        if call.name in _EDITING and self._sightings.has_changed(self._file(call.arguments)):
            self._stale_edits.add(call.id)
        elif call.name == "write_file":
            path, content = self._file(call.arguments), call.arguments["content"]
            with suppress(OSError):  # which the tool will meet too, and explain
                await anyio.to_thread.run_sync(
                    self._sightings.check_overwrite,
                    path,
                    content,
                    tuple(self._context.messages()),
                    self._redact,
                )

    def _can_save(self, grants: Sequence[str]) -> bool:
        """A rule that is malformed, or holds a key, must not reach the settings."""
        try:
            for grant in grants:
                Rule(grant, self._policies[0].root, self._policies[0].cwd, restricts=False)
        except SettingsError:
            return False
        return bool(self._save and grants) and all(self._redact(grant) == grant for grant in grants)

    def _hidden(self, path: Path) -> bool:
        return any(policy.restricts_reading(path) for policy in self._policies)

    def _unusable(self, call: ToolCall, tool: Tool | None) -> str:
        if tool is None:
            names = ", ".join(spec.name for spec in self._offer[1])
            return f"There is no tool named {call.name[:100]!r}." + (
                f" The tools are: {names}." if names else ""
            )
        return (
            f"The arguments for {call.name} were not a JSON object, so nothing ran. Call it again with valid "
            f"JSON; if they were cut off, send less at once. They began: {(call.malformed or '')[:200]}"
        )

    async def _settle(self, call: ToolCall, tool: Tool, rulings: list[Ruling], said: Outcome) -> str | None:
        """Why the call may not run, after asking the user if it comes to that."""
        ruling = strictest(rulings)
        if ruling.action == "deny":
            return f"Denied. {ruling.reason} Do not try to reach the same end another way."
        if said.permission == "ask":
            ruling = Ruling("ask", said.reason or "A hook asks for approval.")
        missing = [grant for grant in ruling.grants if grant not in self._grants]
        # An agent's own hook cannot lift what an ancestor's policy asks for.
        hook_allows = said.permission == "allow" and all(
            policy.pre_hooks == self._policies[0].pre_hooks or its.action == "allow"
            for policy, its in zip(self._policies, rulings, strict=True)
        )
        if ruling.action == "allow" or (ruling.grants and (hook_allows or not missing)):
            return None
        if "PermissionRequest" in self._hooks:
            said = await self._hooks.fire(
                "PermissionRequest", call.name, tool_input=call.arguments, tool_use_id=call.id
            )
            if said.blocked or said.halt:
                return f"A hook blocked this call: {said.reason if said.blocked else said.halt}"
            shared = all(policy.pre_hooks == self._policies[0].pre_hooks for policy in self._policies)
            if said.permission == "allow" and ruling.grants and shared:
                return None
        grant = ", ".join(missing) or None
        if (asker := self._context.asker) is None:
            remedy = (
                f"The user can add {grant} to permissions.allow, or choose another --permission-mode."
                if grant
                else "The user can approve it in `veil chat`."
            )
            return f"Denied: this needs approval, and nobody is here to give it. {ruling.reason} {remedy}"
        if call.name == "write_file" and self._may_read(call.arguments):
            await self._check_write(call)  # Nobody should be asked about a write that cannot go ahead.
        diff = None
        # Why a preview failed would tell the model about a file that it may not touch yet.
        with suppress(ToolError, OSError):
            diff = await tool.preview(call.arguments, self._surroundings(call.id, tool.spec, call.arguments))
        savable = ruling.savable and self._can_save(missing)
        approval = Approval(call, ruling.reason, diff and self._redact(diff), grant, savable=savable)
        decision = await asker.approve(approval)
        if decision.answer == "deny":
            return f"The user denied this call. {decision.reason}".strip()
        if decision.answer in ("session", "always"):
            self._grants.update(missing)
        if decision.answer == "always" and savable and self._save:
            await self._save(missing)
        return None

    def _surroundings(
        self, call_id: str, spec: ToolSpec, arguments: JsonObject, confinement: Confinement | None = None
    ) -> ToolContext:
        checks = [policy.hides(spec, arguments) for policy in self._policies]
        hidden = checks[0] if len(checks) == 1 else lambda path: any(check(path) for check in checks)
        return replace(self._context, call_id=call_id, hidden=hidden, confinement=confinement)

    async def _confinement(self) -> Confinement | None:
        """A sandbox that is no wider than that of any policy."""
        if all(policy.sandbox.mode == "off" for policy in self._policies):
            return None
        boxes = await anyio.to_thread.run_sync(
            lambda: [box for p in self._policies if (box := p.confinement())]
        )
        folders = dict.fromkeys(folder for box in boxes for folder in box.writable)
        return Confinement(
            writable=tuple(
                folder
                for folder in folders
                if all(any(map(folder.is_relative_to, box.writable)) for box in boxes)
            ),
            network=all(box.network for box in boxes),
            protected=tuple(dict.fromkeys(path for box in boxes for path in box.protected)),
            masked=tuple(dict.fromkeys(path for box in boxes for path in box.masked)),
        )

    def _cap(self, text: str) -> str:
        most = min(self._context.result_limit(), RESULT_CHARACTERS)
        if width(text) <= most:
            return text
        head, tail = fitting(text, most // 2), fitting(text[: -most - 1 : -1], most // 2)
        return f"{text[:head]}\n[{len(text) - head - tail:,} characters left out]\n{text[len(text) - tail :]}"
