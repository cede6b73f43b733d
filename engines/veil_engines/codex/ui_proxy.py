"""Veil between Codex's UI and its app-server: it follows the thread, and keeps the agent to the policy.

Codex lets a call through if its hook fails, and skips a hook without a word. So:
- the hook blocks unless Veil answers, and a call whose hook is killed stays held until the server has ended;
- a second hook, the `Backstop`, blocks a call whose first hook never reached Veil;
- before each thread and turn, Codex must still list the hook;
- the hook also runs for each prompt, and a turn that begins without it ends the UI, as does such a call;
- a thread that was handed over has the `untrusted` approval policy too, under which no command or patch runs
  that Veil or the user has not accepted.
"""

import re
import shlex
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

import anyio
from anyio.abc import TaskGroup

from veil.core.errors import EngineError
from veil.core.messages import JsonObject, ToolCall
from veil.core.native import Handover, Objection, UiWatcher, Unguarded
from veil.core.tasks import PermissionMode
from veil.core.wording import call_line
from veil.process.hooks import TIMEOUT, Answer
from veil.settings.places import expand_user
from veil_engines.codex.hooks import is_ours
from veil_engines.codex.ui_backstop import is_backstop
from veil_engines.codex.ui_logs import mode_of
from veil_engines.codex.ui_socket import Peer, connected

_OPENING = ("thread/start", "thread/resume", "thread/fork")
_KEPT = ("approvalPolicy", "approvalsReviewer", "sandboxPolicy", "collaborationMode")
_PATCHED = re.compile(r"^\s*\*\*\* (Add File|Update File|Delete File|Move to):(.*)", re.MULTILINE)
_PATCH_TOOLS = {"Update File": "edit_file", "Delete File": "delete_file"}
_WORKDIR = re.compile(r"""workdir\\*["']?\s*:\s*\\*["'`]([^"'`\\]+)""")
_LOG_TAIL = 1 << 18


def settings_in(reply: JsonObject) -> JsonObject:
    """What a thread may do, from the answer that opened it or from a notice of a change."""
    reply = {"sandboxPolicy": reply.get("sandbox")} | reply
    kept = {key: reply[key] for key in _KEPT if reply.get(key) is not None}
    if not (profile := (reply.get("activePermissionProfile") or {}).get("id", ":")).startswith(":"):
        kept["permissions"] = profile
    return kept


async def hook_trust(server: Peer, cwd: str) -> JsonObject:
    """The `hooks.state` with which a thread runs Veil's hooks, as the configuration stands now."""
    listed = await server.request("hooks/list", cwds=[cwd])
    ours = [hook for folder in listed["data"] for hook in folder["hooks"] if is_ours(hook)]
    if not ours or any(hook["timeoutSec"] < TIMEOUT for hook in ours):
        raise Unguarded("Codex's configuration keeps it from running Veil's hook.")
    return {hook["key"]: {"enabled": True, "trusted_hash": hook["currentHash"]} for hook in ours}


class UiProxy:
    def __init__(self, server: Path, watcher: UiWatcher, handover: Handover | None) -> None:
        self.trust: JsonObject = {}
        """The `hooks.state` that makes a thread run Veil's hook. Empty if there is no hook."""
        self.halt: Callable[[], None] = lambda: None
        """Kills the app-server."""
        self.thread: str | None = None
        """The one that the user is in."""
        self._server, self._watcher, self._handover = server, watcher, handover
        self._held = handover.mode if handover and handover.held else None
        self._handed: str | None = None
        self._threads: dict[str, JsonObject] = {}
        self._settings: dict[str, JsonObject] = {}
        self._ui: Peer | None = None
        self._drawn = anyio.Event()
        self._checked: dict[str, bool] = {}
        """The calls that the hook has let through, and whether the user said so."""
        self._unchecked_prompts: set[str] = set()
        """The threads whose latest prompt has yet to pass the hook."""
        self._patches: dict[str, list[ToolCall]] = {}

    def handed_over(self, thread_id: str) -> None:
        self._handed = thread_id

    @property
    def settings(self) -> JsonObject:
        return self._settings.get(self.thread or "", {})

    @property
    def mode(self) -> PermissionMode | None:
        if not (settings := self.settings):
            return None
        sandbox = settings.get("sandboxPolicy", {}).get("type", "")
        mode = mode_of(settings.get("approvalPolicy"), sandbox, settings.get("collaborationMode"))
        return "acceptEdits" if mode == "default" and self._holds and self._held == "acceptEdits" else mode

    @property
    def _holds(self) -> bool:
        """Until the user goes to another thread, or gives this one other permissions."""
        asks = self.settings.get("approvalPolicy") == "untrusted"
        return self._held is not None and self.thread == self._handed and asks

    async def serve(self, ui: Peer) -> None:
        """One connection of the UI's. A picker has its own."""
        asked: dict[object, JsonObject] = {}
        async with connected(self._server) as server, anyio.create_task_group() as group:

            async def downwards() -> None:
                async for message in server.messages():
                    params = message.get("params") or {}
                    if "method" not in message:
                        request = asked.pop(message.get("id"), {})
                        await self._reply(request.get("method"), message, ui, server, group)
                    elif is_backstop(params.get("run") or {}):
                        continue  # it says what the first hook says
                    elif (decision := self._decide(message["method"], params)) is None:
                        await ui.send(message)
                    else:
                        await server.send({"id": message["id"], "result": {"decision": decision}})
                group.cancel_scope.cancel()

            group.start_soon(downwards)
            async for message in ui.messages():
                if "method" in message and "id" in message:
                    asked[message["id"]] = message
                    await self._request(message["method"], message.get("params") or {}, ui, server)
                await server.send(message)
            group.cancel_scope.cancel()

    async def answer_hook(self, question: JsonObject) -> Answer:
        """It blocks by exit status, since a login shell's greeting would spoil an answer in JSON."""
        if question["hook_event_name"] == "UserPromptSubmit":
            self._unchecked_prompts.discard(question["session_id"])
            return {}
        guard, calls = self._watcher.guard, await anyio.to_thread.run_sync(lambda: list(_calls(question)))
        objection = await guard.objection(calls, planning=self._holds and self.mode == "plan")
        if objection is None and self._holds and question["tool_name"] == "view_image":
            objection = guard.verdict(calls, self.mode or "default")  # no approval policy covers it
        if objection and not (objection.action == "ask" and await self._ask(question, calls[0], objection)):
            return objection.reason if objection.action == "deny" else "The user did not approve this call."
        self._checked[question["tool_use_id"]] = objection is not None
        return {}

    async def _ask(self, question: JsonObject, call: ToolCall, objection: Objection) -> bool:
        """A hook cannot ask in Codex 0.177, so Veil raises the UI's own dialog."""
        with suppress(EngineError):
            if self._ui is not None:
                answer = await self._ui.request(
                    "item/commandExecution/requestApproval",
                    threadId=self.thread,
                    turnId=question["turn_id"],
                    itemId=f"veil-{call.id}",
                    startedAtMs=0,
                    command=call.arguments["command"] if call.name == "bash" else call_line(call, width=400),
                    reason=objection.reason,
                    availableDecisions=["accept", "decline"],
                )
                return answer.get("decision") == "accept"
        return False

    async def _request(self, method: str, params: JsonObject, ui: Peer, server: Peer) -> None:
        if method == "skills/list" and self.thread:
            self._drawn.set()
        if method in _OPENING and self.trust:
            await hook_trust(server, params.get("cwd") or ".")
            params["config"] = (params.get("config") or {}) | {"hooks.state": self.trust}
        if method == "turn/start" and (id := params.get("threadId")) in self._threads:
            if self.trust and params.get("input"):
                await hook_trust(server, self._threads[id]["cwd"])
                self._unchecked_prompts.add(id)
            if id != self.thread:
                await self._enter(self._threads[id], ui, new=False)

    async def _reply(
        self, method: str | None, message: JsonObject, ui: Peer, server: Peer, group: TaskGroup
    ) -> None:
        result: JsonObject = message.get("result") or {}
        match method, result:
            case "hooks/list", {"data": list(folders)}:
                # The UI would offer to trust Veil's hook in config.toml, or to switch it off.
                for folder in folders:
                    folder["hooks"] = [hook for hook in folder["hooks"] if hook["key"] not in self.trust]
            case _, {"thread": {"path": str(), "ephemeral": False} as thread} if method in _OPENING:
                if not thread.get("parentThreadId") and thread.get("threadSource") in (None, "user"):
                    self._settings[thread["id"]] = settings_in(result)
                    await self._enter(thread, ui, new=method == "thread/start")
                if thread["id"] == self._handed and (handover := self._handover):
                    if self._held and not self._holds:
                        raise Unguarded("Codex did not keep the approval policy that Veil gave it.")
                    self._handover = None
                    group.start_soon(_take_up, handover, thread["id"], ui, server, self._drawn)
            case "thread/revert", {"thread": {"path": str()} as thread} if thread["id"] == self.thread:
                await self._enter(thread, ui, new=False)
        await ui.send(message)

    async def _enter(self, thread: JsonObject, ui: Peer, *, new: bool) -> None:
        self.thread, self._threads[thread["id"]], self._ui = thread["id"], thread, ui
        await self._watcher.entered(thread["id"], {"path": thread["path"]}, thread["cwd"], new=new)

    def _decide(self, method: str, params: JsonObject) -> str | None:
        """Take note of what the app-server says. Returns Veil's answer, if it is a question for Veil."""
        match method, params:
            case "thread/settings/updated", {"threadId": id, "threadSettings": dict(settings)}:
                self._settings[id] = settings_in(settings)
            case "hook/completed", {"run": {"source": "sessionFlags", "status": "failed"}} if self.trust:
                self._stop("Veil's hook failed.")
            case "item/started", {"item": {"type": "userMessage"}, "threadId": id}:
                if id in self._unchecked_prompts:
                    self._stop("Codex began a turn without running Veil's hook.")
            case "item/started", {"item": {"type": "commandExecution" | "fileChange", "id": id} as item}:
                by_agent = item.get("source") not in ("userShell", "unifiedExecInteraction")
                if self.trust and by_agent and params["threadId"] == self.thread and id not in self._checked:
                    self._stop("Codex began a call without running Veil's hook.")
                if self._holds and "changes" in item:
                    self._patches[id] = list(_changes(id, item["changes"]))
            case "item/fileChange/requestApproval", {"itemId": id} if self._holds:
                calls = self._patches.pop(id, None)
                return self._decision(calls, id) if calls and not params.get("grantRoot") else None
            case "item/commandExecution/requestApproval", {"itemId": id, "command": str(line)} if self._holds:
                if not params.get("networkApprovalContext") and params.get("kind", "command") == "command":
                    call = ToolCall(id, "bash", {"command": _script(line), "workdir": params.get("cwd")})
                    return self._decision([call], id)
        return None

    def _stop(self, reason: str) -> NoReturn:
        """At once, since the agent is at work and the UI may take seconds to end."""
        with suppress(ProcessLookupError):
            self.halt()
        raise Unguarded(reason)

    def _decision(self, calls: list[ToolCall], id: str) -> str | None:
        objection = self._watcher.guard.verdict(calls, self.mode or "default")
        if objection is not None and objection.action == "deny":
            return "decline"
        return "accept" if objection is None or self._checked.get(id) else None


async def _take_up(handover: Handover, thread_id: str, ui: Peer, server: Peer, drawn: anyio.Event) -> None:
    """A UI that is still loading the thread's turns would draw a running one as interrupted."""
    with anyio.move_on_after(1):
        await drawn.wait()
    if handover.recap:
        item = {"type": "agentMessage", "id": "veil", "text": f"````text\n{handover.recap}\n````"}
        params = {"item": item, "threadId": thread_id, "turnId": "veil", "completedAtMs": 0}
        await ui.send({"method": "item/completed", "params": params})
    if handover.go_on:
        await server.request("turn/start", threadId=thread_id, input=[])


def _script(line: str) -> str:
    with suppress(ValueError):
        match shlex.split(line):
            case [shell, "-c" | "-lc", script] if re.fullmatch(r"(/usr)?/bin/(ba|z|da)?sh", shell):
                return script
    return line


def _changes(id: str, changes: list[JsonObject]) -> Iterator[ToolCall]:
    for change in changes:
        name = {"update": "edit_file", "delete": "delete_file"}.get(change["kind"]["type"], "write_file")
        yield ToolCall(id, name, {"path": change["path"]})
        if target := change["kind"].get("move_path"):
            yield ToolCall(id, "write_file", {"path": target})


def _calls(question: JsonObject) -> Iterator[ToolCall]:
    """All that a call may amount to. Codex also applies a patch that stands in a shell command."""
    id, tool, given, cwd = (question[key] for key in ("tool_use_id", "tool_name", "tool_input", "cwd"))
    if tool == "view_image":
        yield ToolCall(id, "read_file", {"path": str(Path(cwd, expand_user(given["path"])))})
    elif tool not in ("Bash", "apply_patch"):
        name = "agent_spawn" if tool == "spawn_agent" else tool
        yield ToolCall(id, name, given if isinstance(given, dict) else {})
    else:
        folders = [cwd]
        if tool == "Bash":
            folders = _workdirs(question.get("transcript_path"), cwd)
            yield from (ToolCall(id, "bash", {"command": given["command"], "workdir": f}) for f in folders)
        _, *sections = _PATCHED.split(given["command"])
        for verb, path, body in zip(sections[::3], sections[1::3], sections[2::3], strict=True):
            name = _PATCH_TOOLS.get(verb, "write_file")
            old, new = ("\n".join(re.findall(rf"(?m)^\{sign}(.*)", body)) for sign in "-+")
            texts = {"old_string": old, "new_string": new} if name == "edit_file" else {"content": new}
            for folder in folders:
                yield ToolCall(id, name, {"path": str(Path(folder, expand_user(path.strip())))} | texts)


def _workdirs(log: str | None, cwd: str) -> list[str]:
    """A hook is not told where a command is to run. The calls in the log's last step are."""
    named: list[str] = []
    with suppress(OSError), Path(log or "").open("rb") as file:
        file.seek(max(0, file.seek(0, 2) - _LOG_TAIL))
        step = file.read().decode(errors="replace").rpartition('"type":"token_count"')[2]
        named = [str(Path(cwd, folder)) for folder in _WORKDIR.findall(step)]
    return list(dict.fromkeys([cwd, *named]))
