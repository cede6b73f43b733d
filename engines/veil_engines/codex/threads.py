"""Bringing a Codex thread level with the stored conversation: resumed, rolled back or rebuilt."""

import hashlib
import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from veil.core.engine import Binding, Brief, Turn
from veil.core.errors import EngineError
from veil.core.events import Bound
from veil.core.fitting import tokens
from veil.core.messages import JsonObject, Message
from veil_engines.codex import items, lockdown
from veil_engines.codex.reader import Totals
from veil_engines.codex.rpc import Refused
from veil_engines.codex.server import Server


@dataclass(slots=True)
class Thread:
    """A thread that is loaded in the app-server."""

    id: str
    model: str
    fingerprint: str
    log: Path | None
    totals: Totals = (0, 0, 0)
    """At the last checkpoint."""
    injected: int = -1
    """The position of the last message that it was given before the latest run."""
    first_turn: str | None = None
    """The Codex turn with which the latest run began, unless that run set a checkpoint."""

    def checkpoint(self) -> Bound:
        return Bound(self.id, {"fingerprint": self.fingerprint, "totals": list(self.totals)})


async def prepare(
    server: Server, loaded: Thread | None, turn: Turn, brief: Brief, cwd: Path, window: int
) -> Thread:
    """A thread that holds the whole conversation and is ready for `turn/start`."""
    fingerprint = _fingerprint(brief, cwd, server.patches)
    binding = turn.binding
    if binding and binding.state.get("fingerprint") == fingerprint:
        with suppress(Refused):  # Codex has lost it, or another process holds it
            thread = loaded if loaded and loaded.id == binding.external_id else None
            if thread is None and binding.clean:
                thread = await _resume(server, binding, await _options(server, brief, cwd))
            if thread is not None and (binding.clean or await _roll_back(server, thread)):
                await _catch_up(server, thread, turn.unseen())
                return thread
    history = turn.history()
    if binding and tokens(history) > window:
        # The old thread had compacted itself. Given too much, Codex would drop the oldest part unsaid.
        raise EngineError("overflow", "The conversation is too long to start a new Codex thread with.")
    reply = await server.rpc.request(
        "thread/start",
        dynamicTools=items.dynamic_tools(brief.tools),
        ephemeral=brief.ephemeral,
        **await _options(server, brief, cwd),
    )
    thread = _thread(reply, fingerprint)
    await _catch_up(server, thread, history)
    # Only threads that Veil made have a fingerprint. The user's own are never deleted.
    superseded = {binding.external_id} if binding and "fingerprint" in binding.state else set()
    for thread_id in superseded | ({loaded.id} if loaded else set()):
        await server.rpc.post("thread/delete", threadId=thread_id)
    return thread


async def inject(
    server: Server, thread: Thread, messages: Sequence[Message], notes: Sequence[str] = ()
) -> None:
    """Add to an idle thread.

    The user's prompt goes this way too. As a turn's input it would be capped at 1 MiB and searched for
    `$skill` mentions, and it would list the thread among the user's own Codex sessions.
    """
    if added := [*map(items.note, notes), *items.to_items(messages)]:
        await server.rpc.request("thread/inject_items", threadId=thread.id, items=added)


async def _resume(server: Server, binding: Binding, options: JsonObject) -> Thread:
    reply = await server.rpc.request(
        "thread/resume", threadId=binding.external_id, excludeTurns=True, **options
    )
    return replace(_thread(reply, binding.state["fingerprint"]), totals=tuple(binding.state["totals"]))


async def _roll_back(server: Server, thread: Thread) -> bool:
    """Undo the last run. What was injected before it stays."""
    if thread.first_turn is None:
        return False
    reply = await server.rpc.request("thread/revert", threadId=thread.id, beforeTurnId=thread.first_turn)
    thread.log = _log(reply.get("thread"))
    return True


async def _catch_up(server: Server, thread: Thread, messages: Sequence[Message]) -> None:
    missing = [message for message in messages if message.seq > thread.injected]
    await inject(server, thread, missing)
    thread.injected = max((message.seq for message in missing), default=thread.injected)
    thread.first_turn = None


async def _options(server: Server, brief: Brief, cwd: Path) -> JsonObject:
    loaded = await server.rpc.request("config/read", includeLayers=True)
    return {
        "cwd": str(cwd),
        "model": brief.model,
        "modelProvider": lockdown.PROVIDER,
        # Codex's own prompt is about its tools, and with none 0.169 sends it twice.
        "baseInstructions": None if brief.tools else "Follow the developer's instructions.",
        "developerInstructions": brief.system_prompt,
        # Together these make every patch a question to Veil, and the sandbox stops one that is not asked.
        "approvalPolicy": "untrusted",
        "approvalsReviewer": "user",
        "sandbox": "read-only",
        # With no tool there is one step and nothing to stop for, and the clock would be a tool itself.
        "config": lockdown.thread_config(loaded, cwd, paced=bool(brief.tools)),
    }


def _thread(reply: JsonObject, fingerprint: str) -> Thread:
    match reply:
        case {"thread": {"id": str(thread_id)} as thread, "model": str(model)}:
            return Thread(thread_id, model, fingerprint, _log(thread))
    raise Refused("to open a thread", "its answer names none")


def _log(thread: object) -> Path | None:
    return Path(thread["path"]) if isinstance(thread, dict) and thread.get("path") else None


def _fingerprint(brief: Brief, cwd: Path, patches: bool) -> str:
    """Of what a thread cannot change.

    Codex 0.169 ignores new instructions and tools on resume, cannot unset an effort, and on some changes
    of model first compacts with the old one, which may be the one that is out of quota.
    """
    tools = items.dynamic_tools(brief.tools)
    fixed = [brief.system_prompt, tools, brief.model, brief.effort is None, str(cwd), patches]
    return hashlib.sha256(json.dumps(fixed).encode()).hexdigest()[:32]
