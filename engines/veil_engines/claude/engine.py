"""The `claude-cli` engine: Claude Code, kept warm between turns and started again from the store."""

import uuid
from collections.abc import Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, field, replace
from typing import Self

import anyio

from veil.core.engine import Brief, Capabilities, Finding, Site, Stop, Turn
from veil.core.errors import EngineError, ungrouped
from veil.core.events import Bound
from veil.core.messages import JsonObject, Notice
from veil.core.tokens import text_tokens, tokens
from veil.core.tools import ToolSpec
from veil.settings.providers import ClaudeProvider
from veil_engines.claude import doctor, repairs, transcript
from veil_engines.claude.account import Billing
from veil_engines.claude.calls import Diverged
from veil_engines.claude.failures import Unauthorized
from veil_engines.claude.journal import Journal
from veil_engines.claude.launch import EFFORTS, assumed_window
from veil_engines.claude.process import ClaudeProcess, load_libraries, start
from veil_engines.claude.repairs import Omission
from veil_engines.claude.run import ClaudeRun
from veil_engines.claude.toolset import Toolset
from veil_engines.refusals import RefusalProbes, is_mendable


@dataclass(frozen=True, slots=True)
class _WarmProcess:
    """A CLI that waits for the next prompt."""

    process: ClaudeProcess
    brief: Brief
    checkpoint: Bound
    stack: AsyncExitStack

    def fits(self, turn: Turn, brief: Brief) -> bool:
        """A running CLI takes only user messages. Other turns reach it through a transcript."""
        binding = turn.binding
        return (
            self.process.alive
            and self.brief == brief
            and binding is not None
            and (binding.external_id, binding.state) == (self.checkpoint.external_id, self.checkpoint.state)
            and {message.role for message in turn.unseen()} == {"user"}
        )


@dataclass(slots=True)
class _Trials:
    """What has been tried since the model last answered."""

    refusal: EngineError | None = None
    untried: list[Omission] = field(default_factory=list)
    omission: Omission | None = None
    renewed: bool = False

    @property
    def notice(self) -> Notice | None:
        if self.omission is None:
            return None
        text = f"Claude refused a request, and goes on without the {self.omission.what} so far."
        return Notice("warning", f"{text} It said: {self.refusal}")

    def reset(self) -> None:
        self.refusal, self.untried, self.omission, self.renewed = None, [], None, False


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
        self._warm: _WarmProcess | None = None
        self._billing = Billing(by_token=bool(settings.api_key))
        self._probes = RefusalProbes("Claude")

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
            metered=self._billing.metered,
            context_window=self._settings.context_window or assumed_window(self._settings.model),
        )

    async def run(self, turn: Turn) -> Stop:
        return await self._probes.run(turn, self._run_with_repairs)

    async def _run_with_repairs(self, turn: Turn) -> Stop:
        trials = _Trials()
        while True:
            try:
                with ungrouped():
                    return await self._run_once(turn, trials)
            except Diverged:
                continue
            except Unauthorized:
                # A new process runs the user's key helper again. A login renews itself, and a key cannot.
                if trials.renewed or self._settings.api_key or not self._billing.by_token:
                    raise
                trials.renewed = True
            except EngineError as error:
                if not is_mendable(error):
                    raise
                if trials.refusal is None:
                    journal = await self._journal(turn, self._tools(turn.brief), None)
                    trials.refusal, trials.untried = error, repairs.worth_trying(journal.entries, str(error))
                if not trials.untried:
                    raise trials.refusal from None
                trials.omission = trials.untried.pop(0)

    async def context_window(self, model: str | None) -> int | None:
        return self._settings.context_window or assumed_window(model or self._settings.model)

    async def prewarm(self, model: str | None, tools: Sequence[ToolSpec]) -> None:
        """The CLI itself cannot start yet: it takes a history only as it starts."""
        await load_libraries(self._settings)

    async def check(self) -> Sequence[Finding]:
        return await doctor.examine(self._settings, self._site)

    async def _run_once(self, turn: Turn, trials: _Trials) -> Stop:
        brief = replace(
            turn.brief,
            model=turn.brief.model or self._settings.model,
            effort=turn.brief.effort or self._settings.effort,
            tools=self._probes.offered(turn.brief.tools),
            output_schema=None,  # the prompt states it
        )
        warm = None
        if not brief.ephemeral:  # a side question gets a CLI of its own
            warm, self._warm = self._warm, None
        stack = warm.stack if warm else AsyncExitStack()
        run = None
        try:
            prompt: list[JsonObject] = []
            if warm and warm.fits(turn, brief):
                process = warm.process
                run = ClaudeRun(turn, process, self._settings, self._billing)
                for message in turn.unseen():
                    prompt += transcript.content(message, process.tools)
            else:
                await _close(stack)
                process, run = await self._start(turn, brief, stack, trials)
            stop = await run.complete(prompt)
            if run.checkpoint:
                self._warm = _WarmProcess(
                    process, brief, replace(run.checkpoint, entries=()), stack.pop_all()
                )
            return stop
        finally:
            if run and run.steps:
                trials.reset()
            await _close(stack)

    async def _start(
        self, turn: Turn, brief: Brief, stack: AsyncExitStack, trials: _Trials
    ) -> tuple[ClaudeProcess, ClaudeRun]:
        if brief.effort and brief.effort not in EFFORTS:
            advice = f"Use one of {', '.join(EFFORTS)}."
            await turn.emit(Notice("warning", f"Claude Code ignores the effort {brief.effort!r}. {advice}"))
        tools = self._tools(brief)
        journal = await self._journal(turn, tools, trials.omission)
        process = await stack.enter_async_context(start(self._settings, self._site, brief, tools, journal))
        resumed = turn.binding is not None and turn.binding.external_id == journal.session_id
        run = ClaudeRun(turn, process, self._settings, self._billing, resumed=resumed, repair=trials.notice)
        return process, run

    def _tools(self, brief: Brief) -> Toolset:
        return Toolset(brief.tools, native=self._settings.native_tools)

    async def _journal(self, turn: Turn, tools: Toolset, omission: Omission | None) -> Journal:
        """The CLI's own entries and what it has not seen, or else the whole history."""
        binding = turn.binding
        saved = await turn.journal() if binding else ()
        tip = transcript.tip(saved)
        if binding and tip and tip == binding.state.get("tip") and transcript.whole(saved):
            session_id, messages = binding.external_id, turn.unseen()
        else:
            session_id, saved, tip, messages = str(uuid.uuid4()), (), None, turn.history()
        added = await anyio.to_thread.run_sync(transcript.compose, messages, tools, tip)
        history = turn.history()
        end = max((index for index, m in enumerate(history, 1) if m.role == "assistant"), default=0)
        transcript.state_size(added, text_tokens(turn.brief.system_prompt) + tokens(history[:end]))
        if omission:  # stored entries never change, so this is a new session
            return Journal(str(uuid.uuid4()), (), omission.apply([*saved, *added]))
        return Journal(session_id, saved, added)
