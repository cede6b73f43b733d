"""Runs the user's hooks, in the format of Claude Code. An inherited one is treated as its CLI treats it."""

import json
import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from tempfile import TemporaryFile
from typing import Any, Literal

import anyio
from pydantic import BaseModel, ConfigDict, Field, ValidationError
from pydantic.alias_generators import to_camel

from veil.core.claude_tools import CLAUDE_NAMES
from veil.core.errors import SettingsError
from veil.core.messages import JsonObject
from veil.core.tasks import PermissionMode
from veil.core.tools import Effect, ToolContext, ToolSpec
from veil.gate import dialects
from veil.gate.names import FILE_WRITERS, NAMING
from veil.gate.paths import locate
from veil.gate.rules import Rule
from veil.settings.inherited.setup import InheritedHook
from veil.settings.places import project_of
from veil.settings.sections import Hook, HookEvent, HookGroup

MOST_OUTPUT = 4 * 2**20
"""Bytes that a hook may print."""
TOOL_EVENTS: tuple[HookEvent, ...] = ("PreToolUse", "PermissionRequest", "PostToolUse", "PostToolUseFailure")
_UNMATCHED_EVENTS = ("UserPromptSubmit", "Stop")
_PRINTING_EVENTS = ("UserPromptSubmit", "SessionStart")


@dataclass(slots=True)
class Outcome:
    """What the hooks of one event said, together."""

    blocked: bool = False
    reason: str = ""
    context: str = ""
    """For the model."""
    halt: str | None = None
    """Why the turn must end, if a hook answered `"continue": false`."""
    permission: Literal["allow", "ask"] | None = None
    arguments: JsonObject | None = None
    """The tool's arguments, if a hook rewrote them."""


class _Fields(BaseModel):
    model_config = ConfigDict(alias_generator=to_camel, defer_build=True)

    permission_decision: Literal["allow", "ask", "deny"] | None = None
    permission_decision_reason: str | None = None
    updated_input: JsonObject | None = None
    additional_context: str | None = None


class _Permission(_Fields):
    """A PermissionRequest hook's answer."""

    behavior: Literal["allow", "deny"]
    message: str | None = None


class _Specific(_Fields):
    decision: _Permission | str | None = None


class _Answer(_Fields):
    """The specific fields count at the top level too: a denial in the wrong place is still a denial."""

    proceed: bool = Field(True, alias="continue")
    stop_reason: str | None = None
    system_message: str | None = None
    decision: Literal["approve", "allow", "block", "deny"] | None = None
    reason: str | None = None
    hook_specific_output: _Specific | None = None


class _Broken(Exception):
    """A hook gave no answer. The message completes "The hook ..."."""


def _compile(matcher: str) -> re.Pattern[str]:
    if re.fullmatch(r"[\w\s|,-]*\w\s*", matcher):
        return re.compile(f"^({'|'.join(re.findall(r'[^|, ]+', matcher))})$")
    return re.compile("" if matcher.strip() == "*" else matcher)


class Hooks:
    """The hooks of one agent, for one turn."""

    def __init__(
        self,
        hooks: Mapping[HookEvent, Sequence[HookGroup]],
        context: ToolContext,
        mode: PermissionMode,
        warn: Callable[[str], None],
    ) -> None:
        self._groups = {
            event: [(_compile(group.matcher), group.hooks) for group in groups]
            for event, groups in hooks.items()
            if groups
        }
        self.mode, self._context, self._warn = mode, context, warn
        self.halted: str | None = None
        """Why a hook has asked to end the turn."""

    def __contains__(self, event: HookEvent) -> bool:
        return event in self._groups

    def guards(self, *, inherited: bool) -> bool:
        """Whether there is a PreToolUse hook of this kind."""
        hooks = (hook for _, hooks in self._groups.get("PreToolUse", ()) for hook in hooks)
        return any(isinstance(hook, InheritedHook) == inherited for hook in hooks)

    async def fire(self, event: HookEvent, match: str = "", **payload: Any) -> Outcome:
        """Run the hooks that match, in order, until one blocks. Each sees the rewrites before it.

        A broken hook costs a warning. A PreToolUse hook of Veil's own then also blocks.
        """
        outcome = Outcome()
        for matcher, hooks in self._groups.get(event, ()):
            for hook in hooks:
                request = self._request(event, matcher, hook, match, payload)
                if request is None and (event, match) == ("PreToolUse", "process"):
                    await self._screen_input(matcher, hook, payload, outcome)
                if outcome.blocked or outcome.halt:
                    return outcome
                if request is None:
                    continue
                answer = await self._ask(event, hook, request)
                updated = (answer.hook_specific_output or answer).updated_input
                if event == "PreToolUse" and updated is not None:
                    if isinstance(hook, InheritedHook):
                        updated = dialects.rewritten(hook.cli, match, payload["tool_input"], updated)
                    else:
                        updated = _from_claude(updated, request["tool_input"], match)
                    if updated is None:
                        answer = _blocking(
                            f"The hook `{hook.command}` rewrote a patch, which Veil cannot apply."
                        )
                    else:
                        outcome.arguments = payload["tool_input"] = updated
                self._absorb(answer, outcome, may_allow=not isinstance(hook, InheritedHook) or hook.may_allow)
                if outcome.blocked or outcome.halt:
                    return outcome
        return outcome

    async def _screen_input(
        self, matcher: re.Pattern[str], hook: Hook, payload: JsonObject, outcome: Outcome
    ) -> None:
        """The process may be a shell, so a hook on `bash` hears what is typed into it. It can only object."""
        if typed := str(payload["tool_input"].get("input") or "").strip():
            as_command = payload | {"tool_input": {"command": typed}}
            if request := self._request("PreToolUse", matcher, hook, "bash", as_command):
                self._absorb(await self._ask("PreToolUse", hook, request), outcome, may_allow=False)

    async def _ask(self, event: HookEvent, hook: Hook, request: JsonObject) -> _Answer:
        try:
            return _interpret(event, *await self._run(hook, request))
        except _Broken as error:
            reason = f"The {event} hook `{hook.command}` {error}"
            self._warn(reason)
            strict = hook.blocks_on_failure if isinstance(hook, InheritedHook) else event == "PreToolUse"
            return _blocking(reason) if strict else _Answer.model_validate({})

    def _request(
        self, event: HookEvent, matcher: re.Pattern[str], hook: Hook, match: str, payload: JsonObject
    ) -> JsonObject | None:
        """What the hook is told. None if it is not for this event."""
        context = self._context
        request = {
            "hook_event_name": event,
            "session_id": context.session_id,
            "cwd": str(context.cwd),
            "permission_mode": self.mode,
            "agent": context.agent,
        } | payload
        if isinstance(hook, InheritedHook):
            request["transcript_path"] = os.devnull  # many open it without looking
        if event not in TOOL_EVENTS:
            return request if event in _UNMATCHED_EVENTS or _name_for(matcher, match) is not None else None
        arguments = payload.get("tool_input", {})
        if isinstance(hook, InheritedHook):
            told = dialects.tell(hook.cli, match, arguments, str(context.cwd))
            if told is None or not any(map(matcher.search, (told.name, *told.aliases))):
                return None
            if hook.only_if and not _fits(hook.only_if, match, arguments, context):
                return None
            if "tool_response" in payload:
                request["tool_response"] = dialects.response(hook.cli, told, payload["tool_response"])
            return request | {"tool_name": told.name, "tool_input": told.arguments}
        names = [match, *CLAUDE_NAMES.get(match, ())]
        if match == "notebook_edit":  # a hook that guards edits must hear of this too
            names += ["edit_file", *CLAUDE_NAMES["edit_file"]]
        if (name := _name_for(matcher, *names)) is None:
            return None
        path = arguments.get("path")
        if _names_a_file(match) and isinstance(path, str) and "\0" not in path:
            arguments = arguments | {"file_path": locate(path, str(context.cwd)).written}
        return request | {"tool_name": name, "tool_input": arguments}

    async def _run(self, hook: Hook, request: JsonObject) -> tuple[int, str, str]:
        context = self._context
        env = {
            **context.environ,
            **dict.fromkeys(("VEIL_PROJECT_DIR", "CLAUDE_PROJECT_DIR"), str(project_of(context.root))),
        }
        folder = context.root
        if isinstance(hook, InheritedHook):
            env, folder = env | dict(hook.env), context.cwd
        # Files, not pipes: a hook need not read its input, and may leave a child that holds its output.
        with TemporaryFile() as stdin, TemporaryFile() as stdout, TemporaryFile() as stderr:
            stdin.write(json.dumps(request, default=str).encode() + b"\n")
            stdin.seek(0)
            try:
                async with context.children.spawn(
                    ["bash", "-c", hook.command],
                    cwd=folder,
                    env=env,
                    stdin=stdin,
                    stdout=stdout,
                    stderr=stderr,
                    grace=1,
                ) as process:
                    deadline = anyio.current_time() + hook.timeout
                    while (status := process.returncode) is None:
                        if anyio.current_time() > deadline:
                            raise _Broken(f"did not finish in {hook.timeout:g} seconds.")
                        with anyio.move_on_after(0.05):
                            await process.wait()
                        if sum(os.fstat(file.fileno()).st_size for file in (stdout, stderr)) > MOST_OUTPUT:
                            raise _Broken(f"printed more than {MOST_OUTPUT // 2**20} MiB.")
            except (OSError, ValueError) as error:
                raise _Broken(f"could not start: {error}.") from None
            out, err = (os.pread(file.fileno(), MOST_OUTPUT, 0) for file in (stdout, stderr))
        return status, out.decode("utf-8-sig", "replace").strip(), err.decode(errors="replace").strip()

    def _absorb(self, answer: _Answer, outcome: Outcome, *, may_allow: bool) -> None:
        specific = answer.hook_specific_output or answer
        decisions = {answer.decision, answer.permission_decision, specific.permission_decision}
        reason = specific.permission_decision_reason or answer.reason or ""
        # An `allow` that rewrites the call does not allow it as it stands.
        given = specific.decision
        if isinstance(given, _Permission) and (given.behavior == "deny" or given.updated_input is None):
            decisions.add(given.behavior)
            reason = given.message or reason
        if decisions & {"block", "deny"}:
            outcome.blocked, outcome.reason = True, reason or "A hook blocked this and gave no reason."
        elif "ask" in decisions:
            outcome.permission, outcome.reason = "ask", reason
        elif may_allow and decisions & {"approve", "allow"}:
            outcome.permission = outcome.permission or "allow"
        outcome.context = "\n".join(filter(None, (outcome.context, specific.additional_context)))
        if answer.system_message:
            self._warn(answer.system_message)
        if not answer.proceed:
            outcome.halt = self.halted = answer.stop_reason or "A hook ended the turn."


def _name_for(matcher: re.Pattern[str], *names: str) -> str | None:
    """The name that the matcher knows. If only its case differs, that is the first."""
    if (name := next(filter(matcher.search, names), None)) is not None:
        return name
    return names[0] if any(re.search(matcher.pattern, name, re.IGNORECASE) for name in names) else None


def _fits(condition: str, tool: str, arguments: JsonObject, context: ToolContext) -> bool:
    """Whether a call matches the rule in a hook's `if`. In doubt, the hook runs."""
    effect: Effect = "write" if tool in FILE_WRITERS else "unknown"
    try:
        rule = Rule(condition, str(context.root), str(context.cwd), restricts=True)
        if not rule.covers(ToolSpec(tool, "", {}, effect)):
            return False
        if rule.path:
            return rule.matches_path(locate(str(arguments.get("path", "")), str(context.cwd)))
        if tool != "bash":
            return rule.matches_subject(str(arguments.get(NAMING.get(tool, "url"), "")))
    except (SettingsError, ValueError):
        return True
    from veil.gate.shell import parse  # It imports tree-sitter.
    from veil.gate.wrappers import Command, spellings

    script = parse(str(arguments.get("command", "")))
    forms = (Command(words).text for command in script.commands for words in spellings(command.words))
    return bool(script.doubt) or any(map(rule.matches_text, forms))


def _blocking(reason: str) -> _Answer:
    return _Answer.model_validate({"decision": "block", "reason": reason})


def _interpret(event: HookEvent, status: int, stdout: str, stderr: str) -> _Answer:
    if status == 2:
        return _blocking(stderr)
    if status != 0:
        raise _Broken(f"failed with status {status}. {stderr[-1000:]}".strip())
    plain = _Answer.model_validate({"additionalContext": stdout if event in _PRINTING_EVENTS else None})
    # A hook may log a few lines before its answer.
    if (start := re.search(r"^\{", stdout, re.MULTILINE)) is None:
        return plain
    try:
        answer = _Answer.model_validate_json(stdout[start.start() :])
        return answer if answer.model_fields_set else plain
    except ValidationError as error:
        fault = error.errors()[0]
        if fault["type"] == "json_invalid" and event in _PRINTING_EVENTS:
            return plain
        where = ".".join(map(str, fault["loc"])) or "stdout"
        raise _Broken(f"gave an answer that Veil cannot read ({where}: {fault['msg']}).") from None


def _names_a_file(tool: str) -> bool:
    return tool == "read_file" or tool in FILE_WRITERS


def _from_claude(updated: JsonObject, sent: JsonObject, tool: str) -> JsonObject:
    """Rewritten arguments under Veil's names. Of `path` and `file_path`, the one that changed counts."""
    if not _names_a_file(tool) or "file_path" not in updated:
        return updated
    arguments = dict(updated)
    file_path = arguments.pop("file_path")
    if file_path != sent.get("file_path") or "path" not in arguments:
        arguments["path"] = file_path
    return arguments
