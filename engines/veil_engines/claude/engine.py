"""The `claude-cli` engine: Claude Code, kept warm between turns and started again from the store."""

import uuid
from collections.abc import Sequence
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass, replace
from typing import Self

import anyio

from veil.core.engine import Brief, Capabilities, Finding, ForeignSession, Site, Stop, Turn
from veil.core.errors import ungrouped
from veil.core.events import Bound
from veil.core.messages import JsonObject, Message, Notice
from veil.settings.providers import ClaudeProvider
from veil_engines.claude import doctor, sessions, transcript
from veil_engines.claude.calls import Diverged
from veil_engines.claude.launch import EFFORTS
from veil_engines.claude.link import Link, open_link
from veil_engines.claude.run import Run
from veil_engines.claude.toolset import Toolset


@dataclass(frozen=True, slots=True)
class _Warm:
    """A CLI that waits for the next prompt."""

    link: Link
    brief: Brief
    checkpoint: Bound
    stack: AsyncExitStack

    def fits(self, turn: Turn, brief: Brief) -> bool:
        """A running CLI takes only user messages. Other turns reach it through a transcript."""
        binding = turn.binding
        return (
            self.link.alive
            and self.brief == brief
            and binding is not None
            and (binding.external_id, binding.state) == (self.checkpoint.external_id, self.checkpoint.state)
            and {message.role for message in turn.unseen()} == {"user"}
        )


async def _close(stack: AsyncExitStack) -> None:
    with anyio.CancelScope(shield=True):
        await stack.aclose()


class ClaudeEngine:
    """The CLI stays warm only after a turn that it finished itself.

    Any other ending stops it, so nothing that it says late can reach a later turn. The journal ends at the
    last checkpoint, so starting again from there is also the rollback of an unclean binding.
    """

    def __init__(self, settings: ClaudeProvider, site: Site) -> None:
        self._settings, self._site = settings, site
        self._warm: _Warm | None = None

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        warm, self._warm = self._warm, None
        if warm:
            await _close(warm.stack)

    @property
    def capabilities(self) -> Capabilities:
        return Capabilities(
            images=self._settings.images is not False,
            compacts=True,
            metered=bool(self._settings.api_key),
            context_window=self._settings.context_window,
        )

    async def run(self, turn: Turn) -> Stop:
        while True:
            with suppress(Diverged), ungrouped():
                return await self._run_once(turn)

    async def check(self) -> Sequence[Finding]:
        return await doctor.examine(self._settings, self._site)

    async def list_sessions(self) -> Sequence[ForeignSession]:
        return await anyio.to_thread.run_sync(sessions.find)

    async def read_session(self, external_id: str) -> Sequence[Message]:
        return await anyio.to_thread.run_sync(sessions.read, external_id, self._site.provider)

    async def _run_once(self, turn: Turn) -> Stop:
        brief = replace(
            turn.brief,
            model=turn.brief.model or self._settings.model,
            effort=turn.brief.effort or self._settings.effort,
            output_schema=None,  # the prompt states it
        )
        warm = None
        if not brief.ephemeral:  # a side question gets a CLI of its own
            warm, self._warm = self._warm, None
        stack = warm.stack if warm else AsyncExitStack()
        try:
            prompt: list[JsonObject] = []
            if warm and warm.fits(turn, brief):
                link = warm.link
                run = Run(turn, link, self._settings, (), resumed=False)
                for message in turn.unseen():
                    prompt += transcript.content(message, link.tools)
            else:
                await _close(stack)
                link, run = await self._start(turn, brief, stack)
            stop = await run.complete(prompt)
            if run.checkpoint:
                self._warm = _Warm(link, brief, replace(run.checkpoint, entries=()), stack.pop_all())
            return stop
        finally:
            await _close(stack)

    async def _start(self, turn: Turn, brief: Brief, stack: AsyncExitStack) -> tuple[Link, Run]:
        """Start the CLI on its own entries and what it has not seen, or else on the whole history."""
        tools = Toolset(brief.tools, native=self._settings.native_tools)
        if brief.effort and brief.effort not in EFFORTS:
            advice = f"Use one of {', '.join(EFFORTS)}."
            await turn.emit(Notice("warning", f"Claude Code ignores the effort {brief.effort!r}. {advice}"))
        binding = turn.binding
        journal = await turn.journal() if binding else ()
        tip = transcript.tip(journal)
        if binding and tip and tip == binding.state.get("tip") and transcript.whole(journal):
            session_id, added = binding.external_id, transcript.compose(turn.unseen(), tools, tip)
        else:
            session_id, journal = str(uuid.uuid4()), ()
            added = transcript.compose(turn.history(), tools, None)
        link = await stack.enter_async_context(
            open_link(self._settings, self._site, brief, tools, session_id, [*journal, *added])
        )
        return link, Run(turn, link, self._settings, added, resumed=bool(journal))
