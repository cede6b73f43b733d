"""The model's calls in one run: each is stored, passes the gate, and has its result stored, in that order."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import anyio

from veil.core.engine import Turn
from veil.core.errors import EngineError
from veil.core.messages import ToolCall, ToolResult
from veil_engines.codex import patches
from veil_engines.codex.catalog import PATCH
from veil_engines.codex.notifications import NotificationReader
from veil_engines.codex.rollout import Rollout


class CodexCalls:
    def __init__(
        self, turn: Turn, reader: NotificationReader, rollout: Rollout, mounts: patches.SandboxMounts
    ) -> None:
        self._turn, self._reader, self._rollout, self._mounts = turn, reader, rollout, mounts
        self._stored: defaultdict[str, anyio.Event] = defaultdict(anyio.Event)
        """For each call of this step, set once it is in the store."""
        self._proposed: dict[str, Any] = {}
        self._accepted: dict[str, list[patches.PatchChange]] = {}
        self.notes: list[str] = []
        """What the model must be told, because Codex words the answer to a patch itself."""

    async def run(self, call: ToolCall) -> ToolResult:
        """A call of one of Veil's tools. Those of one reply may overlap, and start in the model's order."""
        with anyio.move_on_after(1):
            for earlier in self._rollout.before(call.id):
                await self._stored[earlier].wait()
        await self._store(call)
        return await self._turn.call_tool(call)

    def objection(self, files: Iterable[Path]) -> str | None:
        """Why Codex may not read these files for a patch. Whether it fits would tell what is in them."""
        hidden = next((tool.hidden for tool in self._turn.brief.tools if tool.name == "edit_file"), None)
        try:
            if not (hidden and any(map(hidden, files))):
                return None
        except ValueError:
            return "This patch has a path that no file can have."
        return "A rule restricts reading a file in this patch. Use edit_file, write_file or delete_file."

    def propose(self, item_id: str, files: Any) -> None:
        self._proposed[item_id] = files

    async def authorize(self, item_id: str) -> bool:
        """Whether the gate allows every change of a proposed patch, exactly as it stands."""
        if item_id in self._accepted:  # Codex asks again if the patch fails in its sandbox
            return True
        try:
            files = self._proposed.pop(item_id, None) or ()
            # Again, as Codex goes on when a hook fails. The calls would hold lines of the file.
            if reason := self.objection(
                Path(file["path"]) for file in files if file["kind"]["type"] != "add"
            ):
                self.notes.append(reason)
                return False
            changes = patches.changes(item_id, files)
        except (ValueError, LookupError, TypeError, OSError) as error:
            self.notes.append(f"The patch was not applied: {error}. Use write_file or edit_file.")
            return False
        for index, change in enumerate(changes):
            call = change.call
            await self._store(call)
            verdict = await self._turn.authorize(call)
            if verdict.allowed and call.arguments.items() <= verdict.arguments.items():
                continue
            rewritten = (
                f"A hook or the file's line ends change it, which a patch cannot take. Use {call.name}."
            )
            text = f"No part of the patch was applied. {rewritten if verdict.allowed else verdict.reason}"
            self.notes.append(text)
            for allowed in changes[: index + 1] if verdict.allowed else changes[:index]:
                await self._observe(allowed.call, ToolResult(allowed.call.id, text, is_error=True))
            return False
        self._accepted[item_id] = changes
        self._mounts.prepare([change.call for change in changes])
        return True

    async def patched(self, item_id: str, applied: bool) -> None:
        changes = self._accepted.pop(item_id, None)
        if not self._accepted:
            self._mounts.clear()
        if applied and changes is None:
            raise EngineError(
                "unsupported", "Codex applied a patch without asking. Set native_tools to false for it."
            )
        for change in changes or ():
            result = ToolResult(change.call.id, change.outcome, diff=change.diff)
            if not applied:
                text = "The patch failed, perhaps in part. Read the file before you go on."
                result = replace(result, text=text, is_error=True, diff=None)
            await self._observe(change.call, result)

    async def store_turned_down(self) -> None:
        """Store the calls that Codex has answered without a word to Veil."""
        for call, result in self._rollout.answered():
            if self._stored[call.id].is_set():
                continue
            await self._store(call)
            if call.name == PATCH or any(tool.name == call.name for tool in self._turn.brief.tools):
                await self._observe(call, result)
            elif not (result := await self._turn.call_tool(call)).is_error:  # Veil has more than it offers
                self.notes.append(f"The call of {call.name} did run. Its result:\n{result.text}")

    async def end_step(self) -> None:
        await self.store_turned_down()
        self._stored.clear()

    async def _store(self, call: ToolCall) -> None:
        await self._turn.emit(self._reader.calling(call))
        self._stored[call.id].set()

    async def _observe(self, call: ToolCall, result: ToolResult) -> None:
        shown = await self._turn.observe(call, result)
        if shown.text != result.text:
            self.notes.append(shown.text)
