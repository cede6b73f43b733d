"""Carries a turn along its chain of providers until one of them finishes it."""

import time
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial

import anyio

from veil.core.engine import Stop
from veil.core.errors import ChainExhausted, EngineError
from veil.core.events import AttemptStarted
from veil.core.history import left_out
from veil.core.messages import Message, Notice
from veil.core.tasks import Attempt, Failure
from veil.core.wording import clock
from veil.runtime import routing
from veil.runtime.conversation.compaction import Compactor
from veil.runtime.conversation.window import ContextWindow
from veil.runtime.host import Slot, WarmEngines
from veil.runtime.routing import Route
from veil.runtime.turn.attempt import BriefChanged, EngineRun
from veil.runtime.turn.harness import Harness
from veil.runtime.turn.limits import Meter, ReserveReached, sleep_until
from veil.runtime.turn.state import TurnState
from veil.store import bindings, cooldowns
from veil.store.cooldowns import Cooldown
from veil.store.database import write

_WORTH_WAITING = "rate_limit", "quota", "reserve"
_MOST_SHRINKS = 6
"""Overflows in a row. Each leaves about a third, so this reaches from the largest window to the smallest."""
_WHAT_HAPPENED = {
    "transient": "kept failing",
    "rate_limit": "hit a rate limit",
    "quota": "hit its usage limit",
    "reserve": "is down to its reserve",
    "auth": "could not log in",
    "unavailable": "is unavailable",
    "crashed": "crashed",
    "silent": "went silent",
    "overflow": "cannot fit the conversation",
    "session_lost": "lost its session",
    "rejected": "refused the request",
    "unsupported": "was skipped",
    "verify": "did not pass the check",
}
_WHAT_TO_DO = {
    "rate_limit": "Resume later, or use --wait.",
    "quota": "Resume once it resets, or use --wait.",
    "reserve": "Resume once it resets, use --wait, or lower reserve_percent.",
    "auth": "Check its key or login with `veil doctor`.",
    "unavailable": "Check it with `veil doctor`.",
    "crashed": "Check it with `veil doctor`.",
    "transient": "Resume in a moment.",
    "overflow": "Use a model with a larger window, or a shorter prompt.",
}


class Failover:
    """Once a provider has the turn, it keeps it until it fails."""

    def __init__(
        self, state: TurnState, harness: Harness, meter: Meter, engines: WarmEngines, compactor: Compactor
    ) -> None:
        self.handed_over = False
        self.slot = Slot()
        """The turn's place at the provider that has it."""
        self._state, self._log, self._harness, self._meter = state, state.log, harness, meter
        self._engines, self._compactor, self._database = engines, compactor, state.log.host.database
        self._failed: dict[str, Failure] = {}
        self._cooling: dict[str, Cooldown] = {}
        self._route: Route | None = None
        self._announced = False
        self._news: list[str] = []
        """Why the turn is about to change hands."""

    async def carry(self) -> Stop:
        """Go on until the model stops. Raises `ChainExhausted`."""
        while True:
            route = self._route or await self._choose()
            self.slot = slot = self._log.host.slot(route)
            try:
                if await slot.take() and self._route is None and await self._began_cooling(route):
                    continue
                stop = await self._persevere(route)
            except EngineError as error:
                await self._give_up(route, error)
                continue
            finally:
                slot.give_back()
            if stop is None:
                continue
            if self._cooling.pop(route.key, None):
                await self._database.run(cooldowns.end, route.key)
            return stop

    def hand_over(self, chain: list[Route]) -> None:
        """From the next run of an engine, the first of this chain has the turn."""
        self._harness.chain, self.handed_over = chain, True
        self._failed.pop(chain[0].key, None)
        if self._route is not None and self._route.key != chain[0].key:
            self._route = None
            self._tell(f"You chose {chain[0].provider}.")

    async def is_spent(self, besides: Collection[str]) -> bool:
        """Whether it has no provider to go on with, apart from those of these names."""
        cooled = await self._cooldowns()
        return all(r.fault or r.key in cooled or r.provider in besides for r in self._harness.chain)

    async def _cooldowns(self) -> dict[str, Cooldown]:
        cooled = await self._database.quick(cooldowns.active)
        for route in self._harness.chain:
            if reserve := await self._meter.reserve(route):
                cooled[route.key] = reserve
        return cooled

    async def dismiss(self, failure: Failure) -> None:
        """Take the turn from a provider that works, but not well enough. It gets no cooldown."""
        if (route := self._route) is not None:
            await self._engines.stop(route.provider)
            self._failed[route.key], self._route = failure, None
            *earlier, attempt = self._state.task.attempts
            self._state.change(attempts=(*earlier, replace(attempt, error=failure)))
            self._tell(f"{route.provider} {_WHAT_HAPPENED[failure.kind]}.")

    async def _choose(self) -> Route:
        """The first that is not in cooldown, else the one that is due first. A reserve is never touched."""
        self._cooling = cooling = await self._cooldowns()
        untried = [route for route in self._harness.chain if route.key not in self._failed]
        for index, route in enumerate(untried):
            if route.key not in cooling:
                for cooldown in (cooling[skipped.key] for skipped in untried[:index]):
                    what = f"{cooldown.provider} {_WHAT_HAPPENED[cooldown.kind]}"
                    self._tell(f"{what} and is in cooldown until {clock(cooldown.until)}.")
                return route
        cooled = sorted(
            (r for r in self._harness.chain if r.key in cooling), key=lambda r: cooling[r.key].until
        )
        awaited = [r for r in cooled if self._harness.options.wait and cooling[r.key].kind in _WORTH_WAITING]
        for route in cooled:
            if route in untried and route not in awaited and cooling[route.key].kind != "reserve":
                return route
        if not awaited:
            raise self._exhausted()
        await self._sleep([cooling[route.key] for route in awaited])
        return await self._choose()

    async def _sleep(self, awaited: Sequence[Cooldown]) -> None:
        """Until the first is over, or any is cleared."""

        async def ended() -> set[str]:
            return {cooldown.key for cooldown in awaited} - (await self._cooldowns()).keys()

        first = awaited[0]
        await sleep_until(self._state, first.until, f"{first.provider} {_WHAT_HAPPENED[first.kind]}.", ended)
        for key in await ended():
            self._failed.pop(key, None)

    async def _began_cooling(self, route: Route) -> bool:
        """Another turn may have met a limit while this one waited for its slot."""
        return route.key not in self._cooling and route.key in await self._database.quick(cooldowns.active)

    async def _persevere(self, route: Route) -> Stop | None:
        """Run on one provider, through what a retry, a summary or a new session can mend.

        None if the turn was handed over meanwhile.
        """
        if self._route is None:
            self._route, self._announced = route, False
            self._state.change(attempts=(*self._state.task.attempts, Attempt(route.provider, route.model)))
        retries, shrinks, renewed = 0, 0, False
        overflow: EngineError | None = None
        while self._log.answer() is None:
            if self._route is None:
                return None
            binding = await self._database.quick(bindings.get, self._log.session_id, route.provider)
            engine = await self._engines.get(route, binding)
            window, pieces = await ContextWindow.of(self._database, route, engine), self._compactor.pieces
            if await self._harness.fit_to(window.tokens):
                overflow = None  # the short prompt may be enough
            run = EngineRun(
                self._state,
                self._harness,
                self._meter,
                self._compactor,
                route,
                engine,
                binding,
                window,
                partial(self._prewarm_next, route),
            )
            try:
                await run.prepare(overflow)
                overflow = None
                await self._announce(route, run)
                try:
                    return await run.perform()
                finally:
                    self._engines.left(route.provider, run.binding)
            except BriefChanged:
                await self._state.deliver()
            except EngineError as error:
                await self._engines.stop(route.provider)
                if run.steps:
                    shrinks, renewed = 0, False
                if run.steps or self._compactor.pieces > pieces:
                    retries = 0
                if error.kind == "overflow" and overflow is None and shrinks < _MOST_SHRINKS:
                    await run.context.refused(error.context_window)
                    overflow, shrinks = error, shrinks + 1
                elif (
                    error.kind == "session_lost" or (error is overflow and run.has_own_steps)
                ) and not renewed:
                    await self._log.commit(also=[write(bindings.drop, self._log.session_id, route.provider)])
                    overflow, renewed = None, True
                else:
                    await self._pause(route, error, retries)
                    retries += 1
        return "done"

    async def _prewarm_next(self, route: Route) -> None:
        """Only in a chat. Nobody waits on a task, and a batch would start a spare CLI for each item."""
        if self._log.info.mode != "chat":
            return
        passed_over = {route.key, *self._failed, *await self._cooldowns()}
        if following := next(
            (r for r in self._harness.chain if r.key not in passed_over and not r.fault), None
        ):
            self._engines.prewarm(following, self._harness.tools())

    async def _pause(self, route: Route, error: EngineError, retries: int) -> None:
        """Wait for a retry, or raise `error` if none is due."""
        others = [
            r for r in self._harness.chain if r is not route and r.key not in self._failed and not r.fault
        ]
        delay = routing.retry_delay(error, retries, not others, time.time())
        if delay is None or retries >= route.settings.max_retries:
            raise error
        text = f"{route.provider}: {_sentence(self._state.redact(str(error)))} Trying again in {delay:.1f} s."
        self._log.publish(Notice("retry", text))
        await anyio.sleep(delay)

    async def _announce(self, route: Route, run: EngineRun) -> None:
        """Store who has the turn and, if that is a change, why, and what they will not get."""
        if self._announced:
            return
        self._announced = True
        news, self._news = self._news, []
        messages = self._log.messages
        last = next((message for message in reversed(messages) if message.role == "assistant"), None)
        changed = last is not None and not _has_the_word(route, messages)
        seen = run.binding.seen_seq if run.binding else 0
        fresh = messages if changed or last is None else messages[-1:]
        losses = left_out([message for message in fresh if message.seq > seen], run.audience)
        notes: list[Message] = []
        if self._failed or changed or (news and last is None) or (losses and not run.audience.images):
            model = f" ({route.model})" if route.model else ""
            trimmed = f" with {words}" if (words := run.context.history.trim.describe()) else ""
            without = f", without {' or '.join(losses)}" if losses else ""
            text = " ".join([*news, f"{route.provider}{model} goes on{trimmed}{without}."])
            notes.append(Message("note", (Notice("switch", text),), route.provider, route.model))
        self._state.change(provider=route.provider, model=route.model)
        await self._state.save(*notes)
        self._log.publish(AttemptStarted(route.provider, route.model, run.context.window.tokens))

    async def _give_up(self, route: Route, error: EngineError) -> None:
        await self._engines.stop(route.provider)
        kind = "reserve" if isinstance(error, ReserveReached) else error.kind
        failure = self._failed[route.key] = Failure(kind, self._state.redact(str(error)))
        self._route = None
        *earlier, attempt = self._state.task.attempts
        self._state.change(attempts=(*earlier, replace(attempt, error=failure)))
        if kind != "reserve" and (until := routing.cooldown_until(error, time.time())):
            cooldown = Cooldown(route.key, route.provider, route.model, failure.kind, failure.message, until)
            await self._state.save(also=[write(cooldowns.start, cooldown)])
        self._tell(f"{route.provider} {_WHAT_HAPPENED[kind]}: {_sentence(failure.message)}")

    def _tell(self, sentence: str) -> None:
        if sentence not in self._news:
            self._news.append(sentence)

    def _exhausted(self) -> ChainExhausted:
        lines, resets, spent, advice = [], [], True, dict(_WHAT_TO_DO)
        for route in self._harness.chain:
            cooldown = self._cooling.get(route.key)
            if route.key not in self._failed and cooldown:  # a reserve, which was not tried
                self._failed[route.key] = Failure(cooldown.kind, cooldown.message)
            failure = self._failed[route.key]
            words = [f"{route.provider} {_WHAT_HAPPENED[failure.kind]}:", _sentence(failure.message)]
            if cooldown and cooldown.kind in _WORTH_WAITING:
                words.append(f"It is in cooldown until {clock(cooldown.until)}.")
                resets.append(cooldown.until)
            spent = spent and (cooldown is not None or failure.kind == "unsupported")
            lines.append(" ".join([*words, advice.pop(failure.kind, "")]).strip())
        message = lines[0] if len(lines) == 1 else "\n- ".join(["Every provider failed.", *lines])
        resets_at = min(resets) if resets and spent else None
        return ChainExhausted(list(self._failed.values())[-1].kind, message, resets_at)


def _sentence(message: str) -> str:
    text = " ".join(message.split())
    text = text if len(text) <= 400 else text[:400] + "…"
    return text if text.endswith((".", "!", "?", "…")) else text + "."


def _has_the_word(route: Route, messages: Sequence[Message]) -> bool:
    """Whether it spoke last, or was announced last and then stopped before it spoke."""
    for message in reversed(messages):
        switch = any(isinstance(part, Notice) and part.kind == "switch" for part in message.parts)
        if switch or message.role == "assistant":
            return (message.provider, message.model) == (route.provider, route.model)
    return False
