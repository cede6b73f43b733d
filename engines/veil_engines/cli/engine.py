"""The engine for a declared CLI. Each run is one process, so nothing stays warm between them."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Self

from veil.core.engine import Brief, Capabilities, Finding, Site, Stop, Turn
from veil.core.errors import EngineError
from veil.core.messages import Notice
from veil.settings.cli_provider import CliProvider
from veil_engines.cli import prompt, serial
from veil_engines.cli.launch import find_program, variables
from veil_engines.cli.preset import Launch, callbacks
from veil_engines.cli.run import Run


class CliEngine:
    def __init__(self, settings: CliProvider, site: Site) -> None:
        self._settings, self._site = settings, site
        self._callbacks = callbacks(settings.preset)
        has_switch = bool(settings.native_tools_off_args or self._callbacks.resolve_args)
        self._selectable = settings.native_tool_mode == "selectable" and has_switch
        tame = self._selectable or settings.native_tool_mode == "none"
        self.capabilities = Capabilities(
            images=settings.image_arg is not None,
            tools=settings.bundle_mcp,
            gated=tame,
            unseen_tools=self._selectable,
            toolless=tame,
            compacts=settings.owns_native_compaction,
            owns_compaction=settings.owns_native_compaction,
            sums_usage=True,
            metered=settings.api_key is not None or not settings.subscription,
            context_window=settings.context_window,
        )

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        return None

    async def run(self, turn: Turn) -> Stop:
        settings, site = self._settings, self._site
        native_tools = self._native_tools(turn.brief)
        if self._selectable and turn.brief.guarded and not settings.bundle_mcp and not turn.brief.ephemeral:
            advice = (
                "runs with no tools, since its own would evade the policy. Set bundle_mcp to offer Veil's."
            )
            await turn.emit(Notice("warning", f"{site.provider} {advice}"))
        async with serial.alone(settings.command) if settings.serialize else nullcontext():
            program = await find_program(settings, site, self._callbacks)
            plan = prompt.plan(settings, turn)
            with site.children.scratch() as scratch:
                # Apart from the run's own files, one of which may hold its token.
                (empty := scratch / "work").mkdir()
                launch = Launch(
                    args=[],
                    env=variables(settings),
                    prompt="",
                    program=program,
                    cwd=site.cwd if settings.working_folder == "project" else empty,
                    scratch=scratch,
                    settings=settings,
                    brief=turn.brief,
                    session_id=plan.session_id,
                    resumed=plan.resumed,
                    native_tools=native_tools,
                    children=site.children,
                )
                return await Run(turn, launch, plan, self._callbacks, self.capabilities.metered).perform()

    def _native_tools(self, brief: Brief) -> bool:
        """Whether the CLI keeps its own tools in this run. Raises `EngineError` if it must not, yet would."""
        settings = self._settings
        forbidden = brief.guarded or brief.ephemeral or settings.native_tools is False
        if self.capabilities.gated:
            return self._selectable and not forbidden and (settings.native_tools or not settings.bundle_mcp)
        if forbidden:
            raise EngineError("unsupported", f"This run needs its own tools off. {self._why_always_on()}")
        return True

    def _why_always_on(self) -> str:
        if self._settings.native_tool_mode == "selectable":
            return "Its native_tool_mode is selectable, but it has no native_tools_off_args."
        return "Its native_tool_mode is always-on."

    async def check(self) -> Sequence[Finding]:
        """Runs nothing, since no flag is known to be free of cost."""
        settings = self._settings
        try:
            program = await find_program(settings, self._site, self._callbacks)
        except EngineError as error:
            return [Finding("binary", "error", str(error))]
        findings = [Finding("binary", "ok", f"{program}{', as pinned' * bool(settings.runtime_artifact)}")]
        if not self.capabilities.gated:
            text = "Its own tools do not pass Veil's gate, so it is skipped wherever a rule could be evaded."
            findings.append(Finding("tools", "warning", f"{text} {self._why_always_on()}"))
        if settings.model and not settings.model_arg and not self._callbacks.resolve_args:
            findings.append(
                Finding("model", "warning", "It has no model_arg, so the model is not passed on.")
            )
        return findings
