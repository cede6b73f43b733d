"""Bringing a Codex thread level with the stored conversation: resumed, rolled back or rebuilt."""

import hashlib
import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from veil.core.engine import Binding, Brief, Turn
from veil.core.errors import EngineError
from veil.core.events import Bound
from veil.core.fitting import tokens
from veil.core.messages import JsonObject, Message, user_message
from veil_engines.codex import items, lockdown
from veil_engines.codex.notifications import NO_TOKENS, Totals
from veil_engines.codex.rpc import RequestRefused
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

    def checkpoint(self, totals: Totals, *, going_on: bool) -> Bound:
        """A Codex turn that is cut short may add to the thread and not to the store, hence `going_on`."""
        self.totals, self.open_turn = totals, None
        entries, self.entries = tuple(self.entries), []
        state = {"fingerprint": self.fingerprint, "totals": list(totals), "size": self.size}
        return Bound(self.id, state | {"going_on": going_on}, entries)

    def compacted(self, kept: list[JsonObject], through: int) -> None:
        """`kept` now stands for the messages up to `through`. The journal keeps it for a later thread."""
        self.size = self.frame + _estimate(kept)
        self.entries = [{"items": kept, "through": through}] if kept else []

    def check_fit(self, more: int = 0) -> None:
        """Given too much, Codex would drop the oldest part without a word."""
        if (size := self.size + more) > self.window:
            raise EngineError(
                "overflow", f"The conversation has about {size:,} tokens, and Codex takes {self.window:,}."
            )


async def prepare(
    server: AppServer, loaded: CodexThread | None, turn: Turn, brief: Brief, cwd: Path
) -> CodexThread:
    """A thread that holds the whole conversation and is ready for `turn/start`."""
    fingerprint = _fingerprint(server, brief, cwd)
    binding, history = turn.binding, turn.history()
    # If the history begins after the checkpoint, it begins with a summary of all that the thread holds.
    if binding and binding.state.get("fingerprint") == fingerprint and history[0].seq <= binding.seen_seq:
        with suppress(RequestRefused):  # Codex has lost it, or another process holds it
            clean = binding.clean and not binding.state["going_on"]
            thread = loaded if loaded and loaded.id == binding.external_id else None
            if thread is None and clean:
                thread = await _open(server, brief, cwd, binding)
            if thread is not None and (clean or await _roll_back(server, thread)):
                thread.size, unseen = binding.state["size"], turn.unseen()
                thread.check_fit(tokens(unseen))
                await inject(server, thread, unseen)
                return thread
    thread = await _open(server, brief, cwd, None)
    kept: list[JsonObject] = []
    match await turn.journal() if binding else ():
        case [*_, {"items": list(summary), "through": int(through)}] if through >= history[0].seq:
            kept, history = summary, [message for message in history if message.seq > through]
            thread.compacted(kept, through)
    thread.check_fit(tokens(history))
    await inject(server, thread, history, kept)
    for thread_id in {made_by_veil(binding), loaded and loaded.id} - {None}:
        await server.rpc.post("thread/delete", threadId=thread_id)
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
    raise RequestRefused("to open a thread", "its answer names none")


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
