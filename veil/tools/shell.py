"""bash, which runs a command, and process, which looks after one that runs in the background."""

from collections.abc import Callable

import anyio
from pydantic import Field

from veil.core.errors import NotFound, ToolError
from veil.core.tools import Output, Tool, ToolContext
from veil.core.wording import one_line
from veil.tools.capture import END_CHARACTERS
from veil.tools.function import Arguments, tool
from veil.tools.processes import Processes, ShellProcess, reporting

_START = 0.3
"""Seconds in which a background command that fails at once is still reported by its own call."""
_REPLY = 2.0
"""Seconds that a process gets to answer what was typed, unless the call says how long to wait."""
_UNTIL = 30.0
_ORPHANS = "[Its background processes were ended. To keep one, set background: true, and no daemon flag.]"


class ShellCommand(Arguments):
    command: str = Field(min_length=1)
    timeout: float = Field(120, gt=0, le=3600, description="In seconds. A background command has none.")
    background: bool | None = Field(None, description="Return at once, and keep the command running.")


class ProcessRequest(Arguments):
    id: int | None = Field(None, description="Without it, the processes are listed.")
    input: str | None = Field(None, max_length=100_000, description="Text to type. End a line with \\n.")
    wait: float | None = Field(None, ge=0, le=3600, description="Seconds to wait for it to end.")
    until: str | None = Field(None, max_length=1000, description="Wait only until it prints this text.")
    stop: bool | None = None


def shell_tools(processes: Processes) -> tuple[Tool, ...]:
    @tool(ShellCommand, "shell", subject="command")
    async def bash(arguments: ShellCommand, context: ToolContext) -> Output:
        """Run a command in a new bash shell in the working folder, and get its output and exit status.

        There is no input, cd and variables do not carry over, and all that it starts ends with it.
        For a server, a watcher or a REPL, set background: it lasts for the session, and you are told
        when it exits. Long output is cut in the middle, and saved.
        """
        if arguments.background:
            id = await processes.start(arguments.command, context)
            with (started := processes.get(id)).watched(), anyio.move_on_after(_START):
                await started.ended.wait()
            advice = f" process(id={id}) reads its output, types into it, waits for it or stops it."
            if context.confinement and not context.confinement.network:
                advice += " It is in a sandbox without network: nothing outside that can connect to it."
            started.greeting = started.output.recent
            return _news(id, started, context, "" if started.ended.is_set() else advice)
        done = await processes.run(arguments.command, arguments.timeout, context)
        return _result(
            done, arguments.timeout, context, " If it needs longer, raise timeout or set background."
        )

    @tool(ProcessRequest, "shell", subject="input")
    async def process(arguments: ProcessRequest, context: ToolContext) -> Output | str:
        """Get the new output of a command that bash runs in the background.

        It can first type input, wait (use until for a server's ready line, rather than sleep), or stop it.
        """
        if arguments.id is None:
            if arguments.input or arguments.stop or arguments.wait or arguments.until:
                raise ToolError("Give the id of the process. A call with no arguments lists them.")
            lines = (f"{each.id}: {one_line(each.command, 200)} [{each.state}]" for each in processes.list())
            return "\n".join(lines) or "There is no background process."
        try:
            found = processes.get(arguments.id)
        except NotFound as error:
            raise ToolError(str(error)) from None
        greeting, found.greeting = found.greeting, ""
        if arguments.until and arguments.until in greeting and not (arguments.input or arguments.stop):
            return _news(arguments.id, found, context, " It printed that text as it started.")
        with found.watched():
            await _attend(found, arguments, context)
            if arguments.stop:
                await found.stop()
        missed = arguments.until and not (found.ended.is_set() or found.output.has_unread(arguments.until))
        return _news(arguments.id, found, context, " It has not printed that text." if missed else "")

    return bash, process


async def run_once(command: str, seconds: float, context: ToolContext) -> Output:
    """Run one of the user's own commands, outside any session. Raises `ToolError` if it cannot start."""
    return _result(await Processes().run(command, seconds, context), seconds, context)


def _result(done: ShellProcess, seconds: float, context: ToolContext, if_slow: str = "") -> Output:
    notes = [_ORPHANS] if done.status is not None and done.left_children else []
    if done.status is None:
        notes.append(f"[Stopped after {seconds:g} seconds.{if_slow}]")
    elif done.status:
        notes.append(
            f"[Exit status {done.status}]" if done.status > 0 else f"[Killed by signal {-done.status}]"
        )
    return Output(_with_output(done, context, *notes) or "[No output]", is_error=done.status != 0)


async def _attend(process: ShellProcess, request: ProcessRequest, context: ToolContext) -> None:
    output = process.output
    before = latest = output.recent

    def has_answered() -> bool:
        nonlocal latest
        earlier, latest = latest, output.recent
        return before != latest == earlier

    if request.input:
        await process.type(request.input)
    if until := request.until:
        await _wait(process, context, request.wait or _UNTIL, lambda: output.has_unread(until))
    elif request.wait:
        await _wait(process, context, request.wait, lambda: False)
    elif request.input and request.wait is None:
        await _wait(process, context, _REPLY, has_answered)


async def _wait(
    process: ShellProcess, context: ToolContext, seconds: float, enough: Callable[[], bool]
) -> None:
    async with reporting(process, context):
        with anyio.move_on_after(seconds):
            while not (process.ended.is_set() or enough()):
                await anyio.sleep(0.1)


def _news(id: int, process: ShellProcess, context: ToolContext, more: str) -> Output:
    notes = [_ORPHANS] if process.left_children and process.status is not None else []
    text = _with_output(process, context, *notes, f"[Process {id} {process.state}.{more}]")
    return Output(text, is_error=bool(process.status))


def _with_output(process: ShellProcess, context: ToolContext, *notes: str) -> str:
    room = max(context.room(2 * END_CHARACTERS + 300) - 300, 100)
    return "\n".join(filter(None, [process.output.take(room).rstrip("\r\n"), *notes]))
