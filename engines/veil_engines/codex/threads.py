"""Bringing a Codex thread level with the stored conversation: resumed, rolled back or rebuilt."""

import hashlib
import json
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import anyio

from veil.core.engine import Binding, Brief, Turn
from veil.core.errors import EngineError
from veil.core.events import Bound
from veil.core.messages import JsonObject, Message, Notice, user_message
from veil.core.tokens import tokens
from veil_engines.codex import items, lockdown, logfile, sessions
from veil_engines.codex.notifications import NO_TOKENS, Totals
from veil_engines.codex.repairs import ThreadRepair, without_images
from veil_engines.codex.rpc import RpcRefused
from veil_engines.codex.server import AppServer


@dataclass(slots=True)
class CodexThread:
    """A thread that is loaded in the app-server."""

    id: str
    model: str
    fingerprint: str
    log: Path | None
    window: int
    frame: int
    """The tokens of Veil's prompt and tools, which no compaction makes fewer."""
    size: int = 0
    """In tokens: the provider's last count, and an estimate of what came after it."""
    totals: Totals = NO_TOKENS
    """At the last checkpoint."""
    open_turn: str | None = None
    """The first Codex turn since the last checkpoint."""
    entries: list[JsonObject] = field(default_factory=list)
    """For the journal, at the next checkpoint."""
    sealed: bool = False
    """It holds reasoning or a summary in encrypted form, which another account or server may refuse."""
    images_from: int = 0
    trial: ThreadRepair | None = None
    """The repair that it was built with, until the provider has accepted a request."""

    def checkpoint(self, totals: Totals, *, going_on: bool) -> Bound:
        """A Codex turn that is cut short may add to the thread and not to the store, hence `going_on`."""
        self.totals, self.open_turn = totals, None
        entries, self.entries = tuple(self.entries), []
        state = {
            "fingerprint": "" if self.trial else self.fingerprint,  # a repair that is in vain is not kept
            "totals": list(totals),
            "size": self.size,
            "sealed": self.sealed,
            "images_from": self.images_from,
            "position": logfile.end(self.log) if self.log else "",
            "going_on": going_on,
        }
        return Bound(self.id, state, entries)

    def accepted(self) -> list[Notice]:
        """The provider has taken a request. Gives the word on the repair that made it do so."""
        trial, self.trial = self.trial, None
        self.images_from = max(self.images_from, trial.images_from if trial else 0)
        return [trial.notice] if trial else []

    def compacted(self, kept: list[JsonObject], through: int) -> None:
        """`kept` now stands for the messages up to `through`. The journal keeps it for a later thread."""
        self.size = self.frame + _estimate(kept)
        self.sealed = any("encrypted_content" in item for item in kept)
        self.entries = [{"items": kept, "through": through}] if kept else []

    def check_fit(self, more: int = 0) -> None:
        """Given too much, Codex would drop the oldest part without a word."""
        if (size := self.size + more) > self.window:
            message = f"The conversation has about {size:,} tokens, and Codex takes {self.window:,}."
            raise EngineError("overflow", message, context_window=self.window)


async def prepare(
    server: AppServer,
    loaded: CodexThread | None,
    turn: Turn,
    brief: Brief,
    cwd: Path,
    repair: ThreadRepair | None = None,
) -> CodexThread:
    """A thread that holds the whole conversation and is ready for `turn/start`."""
    binding = turn.binding
    if not repair:
        with suppress(RpcRefused):  # Codex has lost it, or another process holds it
            if thread := await _continued(server, loaded, turn, brief, cwd):
                return thread
    thread = await _open(server, brief, cwd, None)
    thread.trial, thread.images_from = repair, binding.state.get("images_from", 0) if binding else 0
    history = without_images(turn.history(), max(thread.images_from, repair.images_from if repair else 0))
    kept: list[JsonObject] = []
    match await turn.journal() if binding else ():
        case [*_, {"items": list(summary), "through": int(through)}] if through >= history[0].seq:
            if not (repair and re.search('"(encrypted_content|input_image)"', json.dumps(summary))):
                kept, history = summary, [message for message in history if message.seq > through]
                thread.compacted(kept, through)
    thread.check_fit(tokens(history))
    await inject(server, thread, history, kept)
    for thread_id in filter(None, {made_by_veil(binding), loaded.id if loaded else None}):
        await sessions.delete(server.rpc, thread_id)
    return thread


async def _continued(
    server: AppServer, loaded: CodexThread | None, turn: Turn, brief: Brief, cwd: Path
) -> CodexThread | None:
    """The bound thread with what it has missed, if it can go on."""
    binding = turn.binding
    if binding is None or binding.state.get("fingerprint") != _fingerprint(server, brief, cwd):
        return None
    if turn.history()[0].seq > binding.seen_seq:  # it begins with a summary of all that the thread holds
        return None
    state, thread = binding.state, loaded if loaded and loaded.id == binding.external_id else None
    clean = binding.clean and not state["going_on"]
    if thread is None and clean:
        if await anyio.to_thread.run_sync(sessions.typed_since, state.get("position", ""), ""):
            return None  # it is the user's now
        thread = await _open(server, brief, cwd, binding)
    if thread is None or not (clean or await _roll_back(server, thread)):
        return None
    thread.size, unseen = state["size"], turn.unseen()
    thread.sealed, thread.images_from = state.get("sealed", True), state.get("images_from", 0)
    thread.check_fit(tokens(unseen))
    await inject(server, thread, unseen)
    return thread


async def inject(
    server: AppServer, thread: CodexThread, messages: Sequence[Message], first: Sequence[JsonObject] = ()
) -> None:
    """Add to an idle thread.

    The user's prompt goes this way too. As a turn's input it would be capped at 1 MiB and searched for
    `$skill` mentions, and it would list the thread among the user's own Codex sessions.
    """
    if added := [*first, *items.to_items(messages)]:
        thread.size += tokens(messages)
        await server.rpc.request("thread/inject_items", threadId=thread.id, items=added)


def made_by_veil(binding: Binding | None) -> str | None:
    """The bound thread, unless it is one of the user's own. Those are never deleted."""
    return binding.external_id if binding and "fingerprint" in binding.state else None


async def _open(server: AppServer, brief: Brief, cwd: Path, binding: Binding | None) -> CodexThread:
    """Resume the bound thread, or else start one."""
    loaded, tools = await server.configuration(), items.dynamic_tools(brief.tools)
    config, model = loaded["config"], brief.model or loaded["config"].get("model")
    # Codex's prompts are about its tools. With none, 0.169 also sends the prompt twice.
    unlisted = model and not server.catalog.find(model) and not config.get("model_instructions_file")
    options = {
        "cwd": str(cwd),
        "model": brief.model,
        "modelProvider": server.provider_name,
        "baseInstructions": "Follow the developer's instructions." if unlisted or not tools else None,
        "developerInstructions": _without(server.own_instructions(), brief.system_prompt),
        # Together these make every patch a question to Veil, and the sandbox stops one that is not asked.
        "approvalPolicy": "untrusted",
        "approvalsReviewer": "user",
        "sandbox": "read-only",
        "config": lockdown.thread_config(loaded, await server.list_hooks(cwd), cwd),
    }
    if binding:
        reply = await server.rpc.request(
            "thread/resume", threadId=binding.external_id, excludeTurns=True, **options
        )
    else:
        reply = await server.rpc.request(
            "thread/start", dynamicTools=tools, ephemeral=brief.ephemeral, **options
        )
    match reply:
        case {"thread": {"id": str(thread_id)} as thread, "model": str(model)}:
            window = server.catalog.usable_window(model, config.get("model_context_window"))
            frame = _estimate([brief.system_prompt, tools])
            totals = tuple(binding.state["totals"]) if binding else NO_TOKENS
            fingerprint = _fingerprint(server, brief, cwd)
            return CodexThread(thread_id, model, fingerprint, _log(thread), window, frame, frame, totals)
    raise RpcRefused("to open a thread", "its answer names none")


async def _roll_back(server: AppServer, thread: CodexThread) -> bool:
    """Undo what came after the last checkpoint."""
    turn_id, thread.open_turn = thread.open_turn, None
    if turn_id is None:
        return False
    reply = await server.rpc.request("thread/revert", threadId=thread.id, beforeTurnId=turn_id)
    thread.log = _log(reply.get("thread"))
    return True


def _without(added: str, prompt: str) -> str:
    """The prompt with a pointer in place of the text that Codex adds by itself."""
    pointer = "\n(This text follows below, under the title AGENTS.md instructions.)\n"
    return f"\n{prompt}\n".replace(f"\n{added}\n", pointer, 1)[1:-1] if added else prompt


def _estimate(value: object) -> int:
    return tokens([user_message(json.dumps(value, ensure_ascii=False))])


def _log(thread: object) -> Path | None:
    return Path(thread["path"]) if isinstance(thread, dict) and thread.get("path") else None


def _fingerprint(server: AppServer, brief: Brief, cwd: Path) -> str:
    """Of what a thread cannot change.

    Codex 0.169 ignores new instructions and tools on resume, cannot unset an effort, and on some changes
    of model first compacts with the old one, which may be the one that is out of quota.
    """
    offered = [items.dynamic_tools(brief.tools), sorted(server.tools)]
    fixed = [brief.system_prompt, offered, server.provider_name, brief.model, brief.effort is None, str(cwd)]
    return hashlib.sha256(json.dumps(fixed).encode()).hexdigest()[:32]
