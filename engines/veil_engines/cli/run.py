"""One run of a CLI: its process, the calls that it makes, and what is stored of it."""

import errno
import inspect
import secrets
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, suppress
from dataclasses import asdict, replace

import anyio
from anyio.abc import ByteReceiveStream, Process, TaskGroup
from anyio.streams.text import TextReceiveStream

from veil.core.engine import Stop, Turn
from veil.core.errors import EngineError, ungrouped
from veil.core.events import Bound, EngineEvent, Said, Used
from veil.core.messages import JsonObject, ToolCall, ToolResult
from veil.core.usage import Usage
from veil.process.children import exited
from veil.process.stdio import Tail
from veil_engines import prices
from veil_engines.child import Watchdog, lines
from veil_engines.cli import bundle
from veil_engines.cli.launch import command_line, fill
from veil_engines.cli.preset import Callbacks, Launch, blame
from veil_engines.cli.prompt import Delivery
from veil_engines.cli.reader import Reader

_SETTLE = 0.02
"""Seconds for the words before a call to arrive, since they travel by another way."""
_LINGER = 0.5
"""Seconds of silence after the CLI's exit. A child that it left behind may keep its pipes open for ever."""


class _Heard(ByteReceiveStream):
    """A stream whose every chunk is a sign of life, and which ends soon after its process."""

    def __init__(self, stream: ByteReceiveStream, process: Process, watchdog: Watchdog) -> None:
        self._stream, self._process, self._watchdog = stream, process, watchdog

    async def receive(self, max_bytes: int = 65536) -> bytes:
        while True:
            exited = self._process.returncode is not None
            with anyio.move_on_after(_LINGER):
                chunk = await self._stream.receive(max_bytes)
                self._watchdog.feed()
                return chunk
            if exited:
                raise anyio.EndOfStream

    async def aclose(self) -> None:
        await self._stream.aclose()


class Run:
    def __init__(
        self, turn: Turn, launch: Launch, plan: Delivery, callbacks: Callbacks, metered: bool
    ) -> None:
        self._turn, self._launch, self._plan, self._callbacks = turn, launch, plan, callbacks
        self._settings = settings = launch.settings
        self._metered = metered
        self._reader = Reader(settings, callbacks)
        silence = settings.watchdog.resume if plan.resumed else settings.watchdog.fresh
        self._watchdog = Watchdog(silence or settings.idle_timeout, "watchdog" if silence else "idle_timeout")
        self._stderr = Tail()
        self._recording = anyio.Lock()
        self._open_calls = self._steps = 0
        self._undelivered = False
        """A call was still running when the CLI ended, so its session lacks the result."""

    async def perform(self) -> Stop:
        try:
            with ungrouped(), self._watchdog.watching():
                status = await self._drive()
            stop = self._reader.verdict(status, str(self._stderr), resumed=self._plan.resumed)
        except BaseException:
            if self._reader.usage != Usage():
                with anyio.CancelScope(shield=True):
                    await self._turn.emit(self._used(steps=0))
            raise
        # The tokens of several steps say nothing of the context's size, so they go as an adjustment.
        used = [self._step(), self._used(steps=0)] if self._steps else [self._used(steps=1)]
        events: list[EngineEvent] = [Said(self._reader.parts(final=True)), *used]
        session_id = self._reader.session_id or self._plan.session_id
        if session_id and self._settings.sessions != "none" and not self._undelivered:
            total = self._counted_before() if self._reader.usage == Usage() else self._reader.usage
            events.append(Bound(session_id, self._plan.state | {"usage": asdict(total)}))
        await self._turn.emit(*events)
        return stop

    async def _drive(self) -> int:
        """Return the exit status. The CLI ends first, then the server, then any call that is left."""
        async with anyio.create_task_group() as tasks, AsyncExitStack() as stack:
            stack.callback(tasks.cancel_scope.cancel)
            process = await self._start(stack, tasks)
            assert process.stdout is not None and process.stderr is not None
            async with anyio.create_task_group() as pipes:
                tasks.start_soon(self._send_prompt, process)
                pipes.start_soon(self._stderr.follow, _Heard(process.stderr, process, self._watchdog))
                async for text in self._output(_Heard(process.stdout, process, self._watchdog)):
                    if deltas := self._reader.feed(text):
                        async with self._recording:
                            await self._turn.emit(*deltas)
            await self._turn.emit(*self._reader.close())
            status = await exited(process)
            self._undelivered = self._open_calls > 0
        return status

    async def _start(self, stack: AsyncExitStack, tasks: TaskGroup) -> Process:
        launch = self._launch
        try:
            fill(launch, self._plan)
            if tools := launch.brief.tools:
                with self._watchdog.paused():
                    from veil_engines.cli import bridge  # It imports mcp and uvicorn.

                server = bridge.serve(tools, lambda name, arguments: self._relay(tasks, name, arguments))
                bundle.announce(launch, *await stack.enter_async_context(server))
            await self._resolve()
            spawn = launch.children.spawn(command_line(launch), cwd=launch.cwd, env=launch.env)
            return await stack.enter_async_context(spawn)
        except OSError as error:
            if error.errno == errno.E2BIG:
                raise EngineError("rejected", 'Its arguments are too long. Set "input": "stdin".') from None
            raise EngineError("unavailable", f"Cannot start {launch.program}: {error.strerror}.") from None

    async def _resolve(self) -> None:
        try:
            if (resolve := self._callbacks.resolve_args) and inspect.isawaitable(
                work := resolve(self._launch)
            ):
                await work
        except Exception as error:
            raise blame(self._settings.preset, "cannot resolve the arguments", error) from error

    async def _send_prompt(self, process: Process) -> None:
        assert process.stdin is not None
        # A CLI that ends without reading says why by its exit status.
        with suppress(anyio.BrokenResourceError, anyio.ClosedResourceError, OSError):
            if self._settings.input == "stdin":
                await process.stdin.send(self._launch.prompt.encode(errors="replace"))
            await process.stdin.aclose()

    def _output(self, stream: ByteReceiveStream) -> AsyncIterator[str]:
        if self._settings.output == "jsonl":
            return (line.decode(errors="replace") async for line in lines(stream))
        return TextReceiveStream(stream, "utf-8-sig", "replace")

    async def _relay(self, tasks: TaskGroup, name: str, arguments: JsonObject) -> ToolResult:
        """The call runs in a task of the run's own: a CLI that hangs up cannot cut it short."""
        results: list[ToolResult] = []
        done = anyio.Event()

        async def work() -> None:
            with self._watchdog.paused():
                results.append(await self._call(ToolCall(f"call_{secrets.token_hex(8)}", name, arguments)))
            done.set()

        tasks.start_soon(work)
        await done.wait()
        return results[0]

    async def _call(self, call: ToolCall) -> ToolResult:
        """Calls that overlap count as one step. After the last of them, limits and steering have a say."""
        await anyio.sleep(_SETTLE)
        async with self._recording:
            step = [] if self._open_calls else [self._step()]
            self._open_calls += 1
            self._steps += len(step)
            await self._turn.emit(Said((*self._reader.parts(final=False), call)), *step)
        result = await self._turn.call_tool(call)
        async with self._recording:
            steering = await self._turn.steering() if self._open_calls == 1 else ()
            self._open_calls -= 1
        notes = [f"<user_message>\n{message.text}\n</user_message>" for message in steering]
        return replace(result, text="\n\n".join([result.text, *notes]))

    def _step(self) -> Used:
        """Its tokens are known only when the run ends."""
        return Used(Usage(cost_usd=0.0 if self._settings.prices else None), metered=self._metered)

    def _counted_before(self) -> Usage:
        binding = self._turn.binding
        carried = self._settings.usage_fields.cumulative and self._plan.resumed
        return Usage(**binding.state["usage"]) if carried and binding else Usage()

    def _used(self, steps: int) -> Used:
        usage = _since(self._counted_before(), self._reader.usage)
        usage = prices.priced(usage, self._launch.brief.model, self._settings)
        return Used(usage, metered=self._metered, steps=steps)


def _since(before: Usage, now: Usage) -> Usage:
    if now.input_tokens < before.input_tokens:  # The CLI has begun to count anew.
        return now
    return Usage(
        now.input_tokens - before.input_tokens,
        max(now.output_tokens - before.output_tokens, 0),
        max(now.cached_tokens - before.cached_tokens, 0),
        None if now.cost_usd is None else max(now.cost_usd - (before.cost_usd or 0), 0),
        max(now.cache_write_tokens - before.cache_write_tokens, 0),
    )
