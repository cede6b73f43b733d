"""Claude Code's own terminal UI, with Veil's hooks added by `--settings`."""

import json
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from anyio.to_thread import run_sync

from veil.core.claude_tools import as_veil
from veil.core.engine import Site
from veil.core.errors import EngineError
from veil.core.messages import JsonObject, ToolCall
from veil.core.native import CommandLine, Handover, UiWatcher, Unguarded
from veil.core.tasks import PermissionMode
from veil.process.hooks import TIMEOUT, HookSocket, socket_folder
from veil.settings import programs
from veil.settings.providers import ClaudeProvider
from veil_engines import uis
from veil_engines.claude.ui_arguments import Argument, settings_of, split

_KEY_VARIABLE = "VEIL_CLAUDE_API_KEY"
_MANAGED = ("/etc/claude-code", "/Library/Application Support/ClaudeCode")
_RULE_NAMES = {"bash": "Bash", "read_file": "Read", "write_file": "Edit", "edit_file": "Edit"}
_OWN_FILES = re.compile(r"(^|/)(\.claude/.*|CLAUDE(\.local)?\.md)$")


class ClaudeUi:
    parting = ""

    def __init__(self, settings: ClaudeProvider, site: Site) -> None:
        self.mode: PermissionMode | None = None
        self._settings, self._site = settings, site
        self._home = uis.home(settings, "CLAUDE_CONFIG_DIR", "~/.claude")

    def bare(self, arguments: Sequence[str]) -> tuple[list[str], dict[str, str]]:
        settings = self._settings
        found = programs.find(settings.path or "claude") or (not settings.path and programs.bundled_claude())
        if not found:
            missing = f"There is no program at {settings.path}" if settings.path else "Claude Code is missing"
            raise EngineError("unavailable", f"{missing}. Install it, or correct the provider's `path`.")
        given = {"ANTHROPIC_BASE_URL": settings.base_url, "ANTHROPIC_API_KEY": settings.api_key}
        return [str(found), *arguments], uis.environment(settings) | {k: v for k, v in given.items() if v}

    async def run(self, watcher: UiWatcher, line: CommandLine, handover: Handover | None) -> int:
        self.mode = None
        (program,), env = self.bare(())
        arguments = list(split(line.lasting if handover else line.given))
        given = [settings_of(argument) for argument in arguments if argument.flag == "--settings"]
        own = given[-1] if given else {}
        held = handover is not None and handover.held
        guarded = watcher.guard.active or (held and handover is not None and handover.mode == "plan")
        if (why := self._hooks_off(arguments, own, env)) and (guarded or handover):
            raise Unguarded(f"{why}, so Claude Code would not run Veil's hooks.")
        if why:
            watcher.fault = f"{why}, so Veil can neither follow Claude Code nor switch at a limit."
        with socket_folder(self._site.children) as folder, self._site.children.scratch() as scratch:
            hooks = HookSocket(folder)
            ours = _hooks(hooks, guarded) | ({} if why else {"disableAllHooks": False})
            ours["permissions"] = {"deny": list(_native_rules(watcher.guard.denied))}
            if self._settings.api_key:
                # As a variable, the key would raise a question whose default answer lets the login pay.
                env[_KEY_VARIABLE] = env.pop("ANTHROPIC_API_KEY")
                ours["apiKeyHelper"] = f"printenv {_KEY_VARIABLE}"
            (file := scratch / "settings.json").write_text(json.dumps(_merged(own, ours)))
            flags = [f"--settings={file}", *self._choices(arguments)]
            arguments = [argument for argument in arguments if argument.flag != "--settings"]
            if handover:
                flags += await self._hand_over(watcher, handover, arguments, scratch)
                if handover.go_on:
                    from veil_engines.claude.sessions import GO_ON

                    env |= {"CLAUDE_CODE_RESUME_INTERRUPTED_TURN": "1", "CLAUDE_CODE_RESUME_PROMPT": GO_ON}
            words = [word for argument in arguments for word in argument.words]
            argv = [program, *flags, *words, *(handover.prompt if handover else ())]
            async with hooks.serving(lambda question: self._answer(watcher, question, held)):
                return await uis.show(self._site, argv, env, self._lose_mode)

    def _lose_mode(self) -> None:
        """A change of mode within a turn reaches the transcript only as Claude Code ends in good order."""
        self.mode = "plan"

    def _choices(self, arguments: Sequence[Argument]) -> list[str]:
        named = {argument.flag for argument in arguments}
        choices = {"--model": self._settings.model, "--effort": self._settings.effort}
        return [f"{flag}={value}" for flag, value in choices.items() if value and flag not in named]

    async def _hand_over(
        self, watcher: UiWatcher, handover: Handover, arguments: list[Argument], scratch: Path
    ) -> list[str]:
        from veil_engines.claude.ui_logs import ClaudeLogs

        logs = ClaudeLogs(self._site.provider, self._settings)
        try:
            end = await run_sync(logs.append, handover.position, handover.messages, self._site.cwd)
        except OSError as error:
            raise EngineError("unavailable", f"Cannot write to {self._home}: {error.strerror}.") from None
        await watcher.handed_over(session_id := Path(end["path"]).stem, end)
        # Only the user's own flag lets Claude Code skip its questions.
        may_bypass = any(argument.flag == "--allow-dangerously-skip-permissions" for argument in arguments)
        mode = "acceptEdits" if handover.mode == "bypassPermissions" and not may_bypass else handover.mode
        flags = [f"--resume={session_id}", f"--permission-mode={mode}"]
        if texts := [text for path, text in handover.guidance.items() if not self._reads(path)]:
            for argument in [each for each in arguments if each.flag == "--append-system-prompt"]:
                texts = [*argument.values, *texts]
                arguments.remove(argument)
            (file := scratch / "guidance.md").write_text("\n\n".join(texts))
            flags.append(f"--append-system-prompt-file={file}")
        return flags

    def _reads(self, path: Path) -> bool:
        return path.is_relative_to(self._home) or _OWN_FILES.search(str(path)) is not None

    def _hooks_off(self, arguments: Sequence[Argument], own: JsonObject, env: dict[str, str]) -> str | None:
        for name in ("--bare", "--safe-mode", "CLAUDE_CODE_SIMPLE", "CLAUDE_CODE_SAFE_MODE"):
            if any(argument.flag == name for argument in arguments) or env.get(name, "") not in ("", "0"):
                return f"{name} is set"
        managed = [self._home / "remote-settings.json"]
        for folder in map(Path, _MANAGED):
            managed += [folder / "managed-settings.json", *folder.glob("managed-settings.d/*.json")]
        for path in managed:
            if (policy := _read(path)).get("disableAllHooks") or policy.get("allowManagedHooksOnly"):
                return f"{path} allows no other hooks"
        project = self._site.cwd / ".claude"
        files = project / "settings.local.json", project / "settings.json", self._home / "settings.json"
        for source, settings in (("--settings", own), *((path, _read(path)) for path in files)):
            if "disableAllHooks" in settings:
                return f"{source} sets disableAllHooks" if settings["disableAllHooks"] else None
        return None

    async def _answer(self, watcher: UiWatcher, question: JsonObject, held: bool) -> JsonObject:
        if question["hook_event_name"] == "SessionStart":
            if question["source"] != "compact" and "agent_id" not in question:
                start, new = {"path": question["transcript_path"]}, question["source"] in ("startup", "clear")
                await watcher.entered(question["session_id"], start, question["cwd"], new=new)
            return {}
        call = _call(question)
        planning = held and question.get("permission_mode") == "plan" and not self._is_plan(call)
        if (objection := await watcher.guard.objection([call], planning=planning)) is None:
            return {}
        decision = {"permissionDecision": objection.action, "permissionDecisionReason": objection.reason}
        return {"hookSpecificOutput": {"hookEventName": "PreToolUse", **decision}}

    def _is_plan(self, call: ToolCall) -> bool:
        """The one file that Claude Code writes in plan mode."""
        return Path(str(call.arguments.get("path"))).resolve().parent == (self._home / "plans").resolve()


def _call(question: JsonObject) -> ToolCall:
    tool, given, cwd = question["tool_name"], question["tool_input"], question["cwd"]
    name, arguments = as_veil("Edit" if tool == "MultiEdit" else tool, given)
    if not tool.startswith("mcp__"):
        if isinstance(command := given.get("command"), str):  # Monitor runs one too
            name, arguments = "bash", {"command": command, "workdir": cwd}
        elif "path" in arguments or name in ("glob", "grep"):
            arguments["path"] = str(Path(cwd, os.path.expanduser(arguments.get("path") or "")))  # noqa: PTH111
    return ToolCall(question["tool_use_id"], name, arguments)


def _hooks(socket: HookSocket, guarded: bool) -> JsonObject:
    hooks: JsonObject = {"SessionStart": [{"hooks": [{"type": "command", "command": socket.telling}]}]}
    if guarded:
        guard = {"type": "command", "command": socket.guarding, "timeout": TIMEOUT, "onFailure": "block"}
        hooks["PreToolUse"] = [{"hooks": [guard]}]
    return {"hooks": hooks}


def _native_rules(denied: Sequence[tuple[str, str | None]]) -> Iterator[str]:
    """They also reach what no hook sees: a search through a folder, and a file that a prompt names."""
    for tool, pattern in denied:
        if tool.startswith("mcp__"):
            yield tool
        elif (name := _RULE_NAMES.get(tool)) and pattern is None:
            yield name
        elif name and pattern and not re.search(r"[()\\]|:\*.", pattern):  # which it would warn of
            yield f"{name}({re.sub(r'^/(?!/)', '//', pattern) if tool != 'bash' else pattern})"


def _merged(own: JsonObject, added: JsonObject) -> JsonObject:
    """Claude Code takes one `--settings`, so the user's is folded in."""
    merged = own | added
    for key in own.keys() & added.keys():
        if isinstance(own[key], dict) and isinstance(added[key], dict):
            merged[key] = _merged(own[key], added[key])
        elif isinstance(own[key], list) and isinstance(added[key], list):
            merged[key] = own[key] + added[key]
    return merged


def _read(path: Path) -> JsonObject:
    """As Claude Code does, this takes bytes that are not UTF-8, and ignores a file with comments."""
    with suppress(OSError, ValueError, RecursionError):
        data = path.read_bytes() if path.is_file() else b""
        if isinstance(settings := json.loads(data.decode(json.detect_encoding(data), "replace")), dict):
            return settings
    return {}
