"""One session that an editor has open: its choices, and its turns from prompt to stop reason."""

from collections.abc import Sequence
from dataclasses import replace
from typing import cast

import anyio
from acp import RequestError, schema

from veil.acp.asking import EditorAsker
from veil.acp.feed import Feed, plain
from veil.acp.inputs import Block, read_prompt
from veil.core.asking import PLAN_TOOL, Question
from veil.core.errors import SessionBusy, UsageError
from veil.core.events import Event, ToolFinished, TurnStarted
from veil.core.messages import Image
from veil.core.tasks import PermissionMode, Task, TurnOptions
from veil.core.wording import MODES
from veil.runtime import routing
from veil.runtime.session import Session
from veil.runtime.stored.tasks import StoredTasks
from veil.runtime.turn.commands import Command
from veil.settings.mistakes import suggest

Choice = schema.SessionConfigOptionSelect | schema.SessionConfigOptionBoolean

AUTOMATIC = "*"
_MODE_NAMES = {
    "default": "Ask",
    "acceptEdits": "Accept edits",
    "plan": "Plan",
    "bypassPermissions": "Bypass permissions",
}
_STOP_REASONS: dict[str, schema.StopReason] = {
    "length": "max_tokens",
    "limit": "max_turn_requests",
    "refusal": "refusal",
    "blocked": "refusal",
}
"""By the kind of a task's error. Any other kind is an error of the request."""


class EditorSession:
    """Raises `UsageError` if no turn could start. `warnings` are shown with the first one."""

    def __init__(
        self, session: Session, tasks: StoredTasks, feed: Feed, flags: TurnOptions, warnings: Sequence[str]
    ) -> None:
        self.session, self.feed = session, feed
        self._tasks, self._flags, self._warnings = tasks, flags, list(warnings)
        # Settled now, so that the mode which the editor shows is always the one that holds.
        self._mode = session.info.choices.permission_mode or session.mode(flags)
        self.commands: Sequence[Command] = []
        """As they were when the session opened."""
        self._titled = False
        self._turn: anyio.CancelScope | None = None
        self._idle = anyio.Event()
        session.subscribe(feed)
        session.subscribe(self._name)
        session.subscribe(self._leave_plan_mode)

    def require_idle(self) -> None:
        if self._turn is not None:
            raise SessionBusy(f"A turn is running in session {self.session.id}. Wait for it, or cancel it.")

    async def prompt(self, blocks: Sequence[Block]) -> schema.PromptResponse:
        self.require_idle()
        self.feed.begin_turn()
        while self._warnings:
            self.feed.remark(self._warnings.pop(0))
        self._turn, self._idle = anyio.CancelScope(), anyio.Event()
        try:
            with self._turn:
                text, images = await anyio.to_thread.run_sync(read_prompt, blocks)
                task = await self._run(text, images)
                self.feed.offer(await self.session.commands())
                if not self._turn.cancel_called:
                    return self._respond(task)
            return schema.PromptResponse(stop_reason="cancelled")
        finally:
            self._turn = None
            self._idle.set()

    def cancel(self) -> None:
        self.session.interrupt()
        self.suspend()

    def suspend(self) -> None:
        if self._turn is not None:
            self._turn.cancel()

    async def close(self) -> None:
        if self._turn is not None:
            self._turn.cancel()
            await self._idle.wait()
        await self.session.close()

    def modes(self) -> schema.SessionModeState:
        modes = [schema.SessionMode(id=id, name=_MODE_NAMES[id], description=MODES[id]) for id in MODES]
        return schema.SessionModeState(current_mode_id=self._mode, available_modes=modes)

    def choices(self) -> list[Choice]:
        """Newer editors read these in place of `modes`, so the mode is here too."""
        option = schema.SessionConfigSelectOption
        modes = [option(value=id, name=_MODE_NAMES[id], description=MODES[id]) for id in MODES]
        chain = ", then ".join(
            route.provider for route in routing.chain(self.session.config, self.session.agent(), self._flags)
        )
        providers = [option(value=AUTOMATIC, name="Automatic", description=chain)]
        for name, entry in self.session.config.settings.providers.items():
            providers.append(option(value=name, name=name, description=entry.model or entry.type))
        models = [option(value=AUTOMATIC, name="Automatic")]
        models += [option(value=name, name=name, description=route) for name, route in self._models().items()]
        select = schema.SessionConfigOptionSelect
        return [
            select(id="mode", name="Mode", category="mode", current_value=self._mode, options=modes),
            select(id="provider", name="Provider", current_value=self._provider(), options=providers),
            select(id="model", name="Model", category="model", current_value=self._model(), options=models),
        ]

    async def choose(self, id: str, value: str) -> None:
        """Raises `UsageError`."""
        if id == "mode":
            if value not in MODES:
                raise UsageError(f"There is no mode {value!r}. {suggest(value, MODES)}")
            await self.session.choose(permission_mode=value)
            return self._show_mode(cast(PermissionMode, value))
        if id not in ("provider", "model"):
            raise UsageError(f"There is no option {id!r}. There are mode, provider and model.")
        if value != AUTOMATIC and id == "provider":
            self.session.config.provider(value)
        elif value != AUTOMATIC:
            if value not in (models := self._models()):
                raise UsageError(
                    f"No provider in the settings has the model {value!r}. {suggest(value, models)}"
                )
            value = models[value]
        await self.session.choose(provider=None, prefer=None if value == AUTOMATIC else value, model=None)
        self.feed.post(schema.ConfigOptionUpdate(config_options=self.choices()))
        if self._turn is not None:
            self.feed.remark(f"The new {id} holds from the next prompt. Stop this turn to change it now.")
        return None

    def _show_mode(self, mode: PermissionMode) -> None:
        self._mode = mode
        self.feed.post(schema.CurrentModeUpdate(current_mode_id=mode))
        self.feed.post(schema.ConfigOptionUpdate(config_options=self.choices()))

    def _provider(self) -> str:
        choices = self.session.info.choices
        name = (choices.provider or choices.prefer or "").partition("/")[0]
        return name if name in self.session.config.settings.providers else AUTOMATIC

    def _models(self) -> dict[str, str]:
        """The routes to the models that the settings and the flags name. The chain's come first."""
        config, agent = self.session.config, self.session.agent()
        chosen = [self.session.chain(self._options())[0]] if self._provider() != AUTOMATIC else []
        routes = [*routing.chain(config, agent, self._flags), *chosen]
        named = [(route.provider, route.model) for route in routes]
        named += [(name, entry.model) for name, entry in config.settings.providers.items()]
        models: dict[str, str] = {}
        for provider, model in named:
            if model and models.setdefault(model, route := f"{provider}/{model}") != route:
                models[route] = route  # another provider has that name
        return models

    def _model(self) -> str:
        if self._provider() == AUTOMATIC:
            return AUTOMATIC
        first = self.session.chain(self._options())[0]
        by_route = {route: name for name, route in self._models().items()}
        return by_route.get(f"{first.provider}/{first.model}", AUTOMATIC)

    def _options(self) -> TurnOptions:
        options = replace(self._flags, permission_mode=self._mode)
        return options if self._provider() == AUTOMATIC else replace(options, provider=None, model=None)

    async def _run(self, text: str, images: Sequence[Image]) -> Task:
        session, asker = self.session, EditorAsker(self.feed)
        await session.refresh()
        if (chosen := session.info.choices.permission_mode) and chosen != self._mode:  # in another front end
            self._show_mode(chosen)
        last = await self._tasks.get(session.info.task_id) if session.info.task_id else None
        if last is None or last.status != "waiting" or not isinstance(last.pending, Question):
            return await session.run(text, self._options(), images=images, asker=asker)
        if images:
            raise UsageError("The agent waits for an answer to its question. Send that first, with no image.")
        return await session.resume(last.task_id, self._options(), asker=asker, answer=text).result()

    def _respond(self, task: Task) -> schema.PromptResponse:
        reason: schema.StopReason = "cancelled" if task.status in ("interrupted", "cancelled") else "end_turn"
        if task.error is not None:
            if task.error.kind not in _STOP_REASONS:
                raise RequestError(-32603, task.error.message, {"kind": task.error.kind})
            reason = _STOP_REASONS[task.error.kind]
            self.feed.remark(task.error.message)
        if isinstance(task.pending, Question):
            options = "".join(f"\n- {plain(option)}" for option in task.pending.options)
            self.feed.say(f"{task.pending.text}\n{options}".strip())
        usage = schema.Usage(
            total_tokens=task.usage.input_tokens + task.usage.output_tokens,
            input_tokens=task.usage.input_tokens,
            output_tokens=task.usage.output_tokens,
            cached_read_tokens=task.usage.cached_tokens,
        )
        return schema.PromptResponse(stop_reason=reason, usage=usage)

    def _leave_plan_mode(self, event: Event) -> None:
        presented = isinstance(event, ToolFinished) and event.call.name == PLAN_TOOL
        if presented and (mode := self.session.mode()) != self._mode:
            self._show_mode(mode)

    def _name(self, event: Event) -> None:
        if isinstance(event, TurnStarted) and not self._titled:
            self._titled = True
            self.feed.post(schema.SessionInfoUpdate(title=self.session.info.title or event.task.title))
