"""Runs the user's hooks, in the format of Claude Code."""

import json
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from tempfile import TemporaryFile
from typing import Any, Literal

import anyio
from pydantic import BaseModel, ConfigDict, Field, ValidationError
from pydantic.alias_generators import to_camel

from veil.core.messages import JsonObject
from veil.core.tasks import PermissionMode
from veil.core.tools import ToolContext
from veil.gate.names import CLAUDE_NAMES, FILE_WRITERS
from veil.gate.paths import locate
from veil.settings.places import project_of
from veil.settings.sections import Hook, HookEvent, HookGroup

MOST_OUTPUT = 4 * 2**20
"""Bytes that a hook may print."""
TOOL_EVENTS: tuple[HookEvent, ...] = ("PreToolUse", "PostToolUse", "PostToolUseFailure")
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


class _Specific(BaseModel):
    model_config = ConfigDict(alias_generator=to_camel, defer_build=True)

    permission_decision: Literal["allow", "ask", "deny"] | None = None
    permission_decision_reason: str | None = None
    updated_input: JsonObject | None = None
    additional_context: str | None = None


class _Answer(_Specific):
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
        self._context, self._mode, self._warn = context, mode, warn
        self.halted: str | None = None
        """Why a hook has asked to end the turn."""

    def __contains__(self, event: HookEvent) -> bool:
        return event in self._groups

    async def fire(self, event: HookEvent, match: str = "", **payload: Any) -> Outcome:
        """Run the hooks that match, in order, until one blocks. Each sees the rewrites before it.

        A broken PreToolUse hook blocks. Any other costs a warning.
        """
        outcome = Outcome()
        for name, hook in self._matching(event, match):
            request = self._request(event, match, name, payload)
            try:
                answer = _interpret(event, *await self._run(hook, request))
            except _Broken as error:
                reason = f"The {event} hook `{hook.command}` {error}"
                self._warn(reason)
                if event != "PreToolUse":
                    continue
                answer = _Answer.model_validate({"decision": "block", "reason": reason})
            self._absorb(answer, outcome)
            updated = (answer.hook_specific_output or answer).updated_input
            if event == "PreToolUse" and updated is not None:
                outcome.arguments = payload["tool_input"] = _from_claude(
                    updated, request["tool_input"], match
                )
            if outcome.blocked or outcome.halt:
                break
        return outcome

    def _matching(self, event: HookEvent, match: str) -> Iterator[tuple[str, Hook]]:
        """Each hook, with the name that its matcher knows the tool by."""
        names = (match, *CLAUDE_NAMES.get(match, ())) if event in TOOL_EVENTS else (match,)
        for matcher, hooks in self._groups.get(event, ()):
            name = next(filter(matcher.search, names), None)
            if name is None and (
                event in _UNMATCHED_EVENTS or any(re.search(matcher.pattern, n, re.IGNORECASE) for n in names)
            ):
                name = match
            if name is not None:
                yield from ((name, hook) for hook in hooks)

    def _request(self, event: HookEvent, tool: str, name: str, payload: JsonObject) -> JsonObject:
        context = self._context
        request = {
            "hook_event_name": event,
            "session_id": context.session_id,
            "cwd": str(context.cwd),
            "permission_mode": self._mode,
            "agent": context.agent,
        } | payload
        if event in TOOL_EVENTS:
            arguments = payload.get("tool_input", {})
            path = arguments.get("path")
            if _names_a_file(tool) and isinstance(path, str) and "\0" not in path:
                arguments = arguments | {"file_path": locate(path, str(context.cwd)).written}
            request |= {"tool_name": name, "tool_input": arguments}
        return request

    async def _run(self, hook: Hook, request: JsonObject) -> tuple[int, str, str]:
        context = self._context
        env = {
            **context.environ,
            **dict.fromkeys(("VEIL_PROJECT_DIR", "CLAUDE_PROJECT_DIR"), str(project_of(context.root))),
        }
        # Files, not pipes: a hook need not read its input, and may leave a child that holds its output.
        with TemporaryFile() as stdin, TemporaryFile() as stdout, TemporaryFile() as stderr:
            stdin.write(json.dumps(request, default=str).encode() + b"\n")
            stdin.seek(0)
            try:
                async with context.children.spawn(
                    ["bash", "-c", hook.command],
                    cwd=context.root,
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

    def _absorb(self, answer: _Answer, outcome: Outcome) -> None:
        specific = answer.hook_specific_output or answer
        decisions = {answer.decision, answer.permission_decision, specific.permission_decision}
        reason = specific.permission_decision_reason or answer.reason or ""
        if decisions & {"block", "deny"}:
            outcome.blocked, outcome.reason = True, reason or "A hook blocked this and gave no reason."
        elif "ask" in decisions:
            outcome.permission, outcome.reason = "ask", reason
        elif decisions & {"approve", "allow"}:
            outcome.permission = outcome.permission or "allow"
        outcome.context = "\n".join(filter(None, (outcome.context, specific.additional_context)))
        if answer.system_message:
            self._warn(answer.system_message)
        if not answer.proceed:
            outcome.halt = self.halted = answer.stop_reason or "A hook ended the turn."


def _interpret(event: HookEvent, status: int, stdout: str, stderr: str) -> _Answer:
    if status == 2:
        return _Answer.model_validate({"decision": "block", "reason": stderr})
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
