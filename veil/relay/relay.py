"""Runs one UI after another on the user's terminal, as each hits its limit."""

import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, closing
from dataclasses import dataclass, replace
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

import anyio
from anyio.to_thread import run_sync

from veil.core.engine import Site
from veil.core.errors import EngineError, SessionBusy, SettingsError, StoreError, UsageError, sole, ungrouped
from veil.core.messages import JsonObject
from veil.core.native import CommandLine, Handover, TerminalUi, Unguarded
from veil.core.tasks import PermissionMode, Place, TurnOptions, narrowest
from veil.process.children import Children
from veil.process.presence import present
from veil.relay.countdown import agreed
from veil.relay.guard import Guard, beyond_a_ui, is_rule, lost_guards
from veil.relay.watcher import SessionWatcher
from veil.runtime import routing
from veil.runtime.routing import Route
from veil.settings.loading import Configuration, load
from veil_engines.uis import CLIS

if TYPE_CHECKING:
    from veil.relay.records import Records
    from veil.store.links import Link

_HEAD_START = 1.0
"""Seconds that a UI has the processor to itself, before Veil imports its store."""


@dataclass(frozen=True, slots=True)
class ToChat:
    """The conversation goes on in `veil chat`."""

    session_id: str
    options: TurnOptions
    open_turn: bool


@dataclass(frozen=True, slots=True, kw_only=True)
class Leg:
    """One provider's time with the terminal."""

    route: Route
    cwd: str
    session_id: str | None = None
    """None opens what the user's arguments ask for."""
    agent: str | None = None
    mode: PermissionMode = "default"
    held: bool = False
    go_on: bool = False
    prompt: tuple[str, ...] = ()
    fresh: bool = False
    """The CLI gets a new session, though it has had this conversation."""
    notice: str = ""
    way_back: "Leg | None" = None
    """The UI that was left for this one."""


def _title(route: Route) -> str:
    cli = CLIS.get(route.settings.type)
    return cli.title if cli else f"veil chat on {route.provider}"


def first_of(config: Configuration, kind: str) -> Route:
    """The chain's first provider of a type, else the settings' first, else the CLI as it is set up."""
    providers, cli = config.settings.providers, CLIS[kind]
    chain = routing.chain(config, config.agent(None, "chat"), TurnOptions()) if providers else []
    routes = [*chain, *(routing.resolve(config, name) for name in providers)]
    route = next((r for r in routes if r.settings.type == kind), Route(cli.name, None, None, cli.default))
    if route.fault:
        raise SettingsError(route.fault)
    return route


@asynccontextmanager
async def open_relay(
    place: Place, config: Configuration, say: Callable[[str], None]
) -> AsyncIterator["Relay"]:
    """`say` is never called while a UI has the terminal. Raises `StoreError`."""
    try:
        config.home.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise StoreError(f"Veil cannot write to {config.home}: {error.strerror}. Set VEIL_HOME.") from error
    with ungrouped(), present(config.home / "run") as presence, closing(Children(presence)) as children:
        relay = Relay(place, config, children, say)
        async with anyio.create_task_group() as group:
            group.start_soon(relay.keep_records)
            try:
                yield relay
            finally:
                relay.close()


class Relay:
    def __init__(
        self, place: Place, config: Configuration, children: Children, say: Callable[[str], None]
    ) -> None:
        self._place, self._children, self._say = place, children, say
        self._config: Configuration | None = config
        self._lines: dict[str, CommandLine] = {}
        self._uis: dict[tuple[str, str], TerminalUi] = {}
        self._own_modes: dict[str, PermissionMode] = {}
        """By provider: the mode in which its UI last ended, if the user and not Veil had set that up."""
        self._broken: set[str] = set()
        self._staying_until = 0.0
        self._news: list[str] = []
        self._wanted, self._opened, self._closed = anyio.Event(), anyio.Event(), anyio.Event()
        self._records: Records | StoreError | None = None

    async def keep_records(self) -> None:
        """Hold the runtime open until `close`."""
        with anyio.move_on_after(_HEAD_START):
            await self._wanted.wait()
        if self._closed.is_set():
            return
        with anyio.CancelScope(shield=True):  # the last of a session is stored after a cancellation
            await run_sync(lambda: [import_module(name) for name in ("veil.app", "veil.relay.records")])
            from veil.app import open_runtime
            from veil.relay.records import Records

            place, tell = self._place, self._news.append
            try:
                async with open_runtime(place.cwd, place.settings_file, place.trust, tell=tell) as runtime:
                    self._records = Records(runtime)
                    self._opened.set()
                    await self._closed.wait()
            except (StoreError, SettingsError) as error:  # a UI works without a store
                self._records = StoreError(str(error))
                self._opened.set()

    def close(self) -> None:
        self._closed.set()
        self._wanted.set()

    async def records(self) -> "Records":
        """Raises `StoreError`."""
        self._wanted.set()
        await self._opened.wait()
        assert self._records is not None
        if isinstance(self._records, StoreError):
            raise self._records
        return self._records

    def ui(self, route: Route, cwd: str) -> TerminalUi:
        if (key := (route.key, cwd)) not in self._uis:
            settings = route.settings.model_copy(update={"model": route.model, "effort": route.effort})
            self._uis[key] = CLIS[settings.type].ui(settings, Site(route.provider, Path(cwd), self._children))
        return self._uis[key]

    async def start(self, route: Route, line: CommandLine) -> int | ToChat:
        """With the user's own arguments. Returns the exit status of the last UI."""
        self._lines[route.provider] = line
        return await self.run(Leg(route=route, cwd=self._place.cwd))

    async def run(self, leg: Leg) -> int | ToChat:
        outcome: Leg | int | ToChat = leg
        try:
            while isinstance(outcome, Leg):
                outcome = (
                    await self._run(outcome)
                    if outcome.route.settings.type in CLIS
                    else await self._chat(outcome)
                )
            return outcome
        finally:
            self._tell_news()

    async def _run(self, leg: Leg) -> Leg | int | ToChat:
        config = self._load(leg.cwd)
        line = self._lines.get(leg.route.provider, CommandLine())
        ui = self.ui(leg.route, leg.cwd)
        watcher = SessionWatcher(
            self.records,
            leg.route,
            lambda cwd: self._guard(config if cwd == config.cwd else self._load(str(cwd)), leg),
            config.cwd,
            leg.mode if leg.session_id else line.mode,
        )
        try:
            handover = await self._handover(leg, config, watcher)
            ending = await self._show(ui, watcher, leg, line, handover)
        except SessionBusy as error:
            if leg.fresh:
                raise
            self._news.append(f"{error} It gets a new session.")
            return replace(leg, fresh=True)
        except (Unguarded, EngineError) as error:
            return await self._after_failure(self._as_it_ended(leg, ui, watcher), error)
        if watcher.fault:
            self._news.append(f"The session is not recorded to its end. {watcher.fault}")
        here = self._as_it_ended(leg, ui, watcher)
        if here.session_id and ui.mode and not watcher.behind:
            await (await self.records()).linked.keep_mode(here.session_id, here.mode)
        if isinstance(ending, int):
            self._news += [ui.parting] if here.session_id and ui.parting else []
            return ending
        if not leg.held:
            self._own_modes[leg.route.provider] = here.mode
        if watcher.behind:
            return await self._levelled(here, watcher, line.prompt if not leg.session_id else ())
        assert watcher.link is not None
        return await self._switch(here, ending, watcher.link, config)

    async def _show(
        self, ui: TerminalUi, watcher: SessionWatcher, leg: Leg, line: CommandLine, handover: Handover | None
    ) -> int | Route:
        """The UI's exit status, or the route for which it was ended."""
        ending: int | Route = 0

        async def watch() -> None:
            nonlocal ending
            route: Route | None = None
            while route is None:
                link = await watcher.until_limit()
                route = leg.route if watcher.behind else await self._at_limit(leg, link)
            ending = route
            group.cancel_scope.cancel()

        self._tell_news()
        try:
            async with anyio.create_task_group() as group:
                group.start_soon(watch)
                ending = await ui.run(watcher, line, handover)
                group.cancel_scope.cancel()
        except BaseExceptionGroup as errors:
            raise sole(errors) from None
        finally:
            with anyio.move_on_after(30, shield=True):
                await watcher.read(final=True)
        return ending

    async def _at_limit(self, leg: Leg, link: "Link") -> Route | None:
        """None if the UI stays."""
        try:
            await (await self.records()).note_limit(link)
            return await self._next(leg, link.cwd) if time.time() > self._staying_until else None
        except (StoreError, UsageError) as error:
            self._news.append(f"Veil could not switch at the limit. {error}")
            return None

    async def _next(self, leg: Leg, cwd: str) -> Route | None:
        """Another model of the same provider counts as spent too: a plan's limit is the account's."""
        for route in await (await self.records()).candidates(cwd, {leg.route.provider, *self._broken}):
            try:
                if route.settings.type in CLIS:
                    (await run_sync(self.ui, route, cwd)).bare(())
                return route
            except EngineError as error:
                self._news.append(f"{route.provider} is passed over. {error}")
        return None

    def _as_it_ended(self, leg: Leg, ui: TerminalUi, watcher: SessionWatcher) -> Leg:
        """The leg that would bring the same UI back."""
        if (link := watcher.link) is None or not watcher.entries:
            return leg
        mode = ui.mode or watcher.mode or "default"
        here = Leg(route=leg.route, cwd=link.cwd, agent=leg.agent, mode=mode, held=leg.held)
        return replace(here, session_id=link.session_id or None)

    async def _switch(self, here: Leg, route: Route, link: "Link", config: Configuration) -> Leg | int:
        records, title = await self.records(), CLIS[here.route.settings.type].title
        recap, losses = await records.standing(link.session_id, here.cwd)
        self._news.append(f"\n{title} has hit a limit. {link.limit}")
        leg = self._onward(here, route)
        losses += ["running commands", f"the tools that only {title} has"]
        self._news += [f"Not carried over: {', '.join(losses)}.", recap]
        self._tell_news()
        match await agreed(_title(route), config.settings.switch.countdown):
            case None:
                self._say("Go on later with: veil continue")
                return 130
            case False:
                self._staying_until = link.limit_ends
                return here
        return leg

    def _onward(self, here: Leg, route: Route) -> Leg:
        notice = f"{here.route.provider} hit its usage limit. {route.provider} goes on."
        return self.no_wider(replace(here, route=route, go_on=True, notice=notice, way_back=here))

    def no_wider(self, leg: Leg) -> Leg:
        """Hold a leg to its mode, unless the user had its UI in just that mode. Say which it is."""
        if leg.mode != "plan" and leg.mode == self._own_modes.get(leg.route.provider):
            leg = replace(leg, held=False)
        else:
            cli = CLIS.get(leg.route.settings.type)
            lost = lost_guards(self._load(leg.cwd), cli.name if cli else None)
            odd = (rule for rule in self._denied(but=leg.route.provider) if not is_rule(rule))
            lost += [f"Veil cannot enforce the rule {rule}." for rule in odd]
            self._news += lost
            leg = replace(leg, held=True, mode=narrowest(leg.mode, "default") if lost else leg.mode)
        bound = "at most " if leg.held and leg.mode == "bypassPermissions" else ""  # a UI may refuse it
        self._news.append(f"{_title(leg.route)} goes on with the conversation, {bound}in {leg.mode} mode.")
        return leg

    async def _levelled(self, here: Leg, watcher: SessionWatcher, prompt: tuple[str, ...]) -> Leg:
        """The same UI again, now with what its session lacks."""
        assert here.session_id
        stored = (await (await self.records()).runtime.sessions.get(here.session_id)).choices.permission_mode
        known = self.ui(here.route, here.cwd).mode or watcher.mode
        mode = (known or stored or "default") if stored != "plan" else narrowest("plan", known or "plan")
        self._news.append("This session has gone on elsewhere. It opens again, with what it has missed.")
        held = here.held or mode != (known or mode)
        return replace(here, mode=mode, held=held, prompt=prompt if watcher.entries == 1 else ())

    async def _after_failure(self, leg: Leg, error: Unguarded | EngineError) -> Leg | ToChat:
        if leg.session_id is None:
            raise (
                UsageError(f"{error} `veil chat` can keep to the rules.")
                if isinstance(error, Unguarded)
                else error
            )
        if isinstance(error, Unguarded):
            self._news.append(f"{error} The conversation goes on in veil chat.")
            return await self._chat(leg)
        if leg.way_back is None:
            raise error
        self._broken.add(leg.route.provider)
        self._news.append(f"{leg.route.provider} cannot go on. {error}")
        route = await self._next(leg.way_back, leg.cwd)
        return self._onward(leg.way_back, route) if route else leg.way_back

    async def _chat(self, leg: Leg) -> ToChat:
        assert leg.session_id
        records, route = await self.records(), leg.route
        place = records.place(leg.cwd)
        task = await records.linked.open_turn(leg.session_id, place) if leg.go_on else None
        known = route.provider in (await records.runtime.configuration(place)).settings.providers
        prefer = "/".join(filter(None, (route.provider, route.model))) if known else None
        denied = tuple(filter(is_rule, self._denied()))
        mode = narrowest(leg.mode, "default") if lost_guards(self._load(leg.cwd), None) else leg.mode
        options = TurnOptions(prefer=prefer, permission_mode=mode, deny=denied)
        return ToChat(leg.session_id, options, task is not None)

    async def _handover(self, leg: Leg, config: Configuration, watcher: SessionWatcher) -> Handover | None:
        why = beyond_a_ui(config.agent(leg.agent, "chat"))
        if leg.session_id is None:
            self._news += [why] if why else []
            return None
        from veil.relay.records import guidance

        records, session_id = await self.records(), leg.session_id
        if leg.held and why:
            raise Unguarded(why)
        missed = await records.missed(session_id, leg.route, fresh=leg.fresh)

        async def link(external_id: str, position: JsonObject) -> "Link":
            made = records.unstored(leg.route, external_id, position, leg.cwd)
            made = replace(
                missed.link or made, position=position, session_id=session_id, seen_seq=missed.last_seq
            )
            await records.linked.handed_over(made, leg.notice)
            return made

        watcher.on_handover = link
        recap, _ = await records.standing(session_id, leg.cwd)
        return Handover(
            messages=missed.messages,
            external_id=missed.link.external_id if missed.link else None,
            position=missed.link.position if missed.link else {},
            mode=leg.mode,
            held=leg.held,
            go_on=leg.go_on,
            prompt=leg.prompt,
            recap=f"{leg.notice}\n{recap}".strip() if missed.messages else "",
            guidance=await run_sync(guidance, config, watcher.guard.policy("default")),
        )

    def _guard(self, config: Configuration, leg: Leg) -> Guard:
        cli, denied = CLIS[leg.route.settings.type].name, self._denied(but=leg.route.provider)
        return Guard(
            config, config.agent(leg.agent, "chat"), cli, self._children, held=leg.held, denied=denied
        )

    def _denied(self, but: str = "") -> list[str]:
        return [rule for provider, line in self._lines.items() if provider != but for rule in line.denied]

    def _load(self, cwd: str) -> Configuration:
        """Afresh for each UI, so that a rule that the user added in the last one holds."""
        config, self._config, place = self._config, None, self._place
        if config is not None and str(config.cwd) == cwd:
            return config
        file = Path(place.settings_file) if place.settings_file else None
        config = load(Path(cwd), settings_file=file, trust=place.trust and cwd == place.cwd)
        return replace(config, attended=True)

    def _tell_news(self) -> None:
        while self._news:
            self._say(self._news.pop(0))
