"""The tools as the protocol lists and calls them, on stdio."""

import json
from functools import cache
from importlib.metadata import version
from inspect import cleandoc
from typing import Any, cast

import anyio
from mcp import MCPError, types
from mcp.server import Server, ServerRequestContext
from mcp.server.stdio import stdio_server
from pydantic import TypeAdapter

from veil.core import encoding
from veil.core.asking import Question
from veil.core.errors import ToolError, VeilError
from veil.core.messages import JsonObject
from veil.core.tasks import Task, TurnOptions
from veil.mcp_server.jobs import Jobs
from veil.mcp_server.tools import TOOLS, AgentList, CallContext
from veil.mcp_server.waiting import lines
from veil.process.wire import Wire
from veil.runtime.runtime import Runtime
from veil.tools.function import check, parameters_of

_INSTRUCTIONS = (
    "Veil runs agents on this project's files, and carries a task over to another provider when one fails "
    "or reaches a usage limit. Hand over a self-contained job with start_task, and call wait_task while it "
    "is running. Tasks run side by side."
)
_LATEST = 10
"""How many messages of a running task are summed up."""


@cache
def _schema(result: type) -> JsonObject:
    schema = TypeAdapter[Any](result).json_schema(mode="serialization")
    if result is Task:
        schema["properties"]["next"] = {"type": "string", "description": "What to do, if it is unfinished."}
    return schema


async def _list_tools(context: ServerRequestContext[Any], params: object) -> types.ListToolsResult:
    tools = [
        types.Tool(
            name=name,
            description=cleandoc(entry.run.__doc__ or ""),
            input_schema=parameters_of(entry.arguments),
            output_schema=_schema(entry.result),
            annotations=types.ToolAnnotations(read_only_hint=entry.read_only),
        )
        for name, entry in TOOLS.items()
    ]
    return types.ListToolsResult(tools=tools)


async def _call_tool(call: CallContext, name: str, arguments: JsonObject) -> types.CallToolResult:
    """A task that failed is a result like any other. An error means that the call itself was refused."""
    if name not in TOOLS:
        raise MCPError(
            types.INVALID_PARAMS, f"There is no tool {name[:100]!r}. There are {', '.join(TOOLS)}."
        )
    try:
        result = await TOOLS[name].run(check(TOOLS[name].arguments, arguments, name), call)
        advice = await _advice(result, call.jobs.runtime)
    except (ToolError, VeilError) as error:
        return types.CallToolResult(content=[_text(str(error))], is_error=True)
    # Claude Code and Codex show their model the structured content in place of the text.
    fields = json.loads(encoding.dumps(result)) | ({"next": advice} if advice else {})
    data = _text(json.dumps(fields, ensure_ascii=False))
    return types.CallToolResult(
        content=[data, _text(advice)] if advice else [data], structured_content=json.loads(data.text)
    )


async def _advice(result: Task | AgentList, runtime: Runtime) -> str | None:
    """What to do next. It repeats the latest progress, which most clients do not show to their model."""
    match result:
        case Task(status="running" | "queued"):
            after = (await runtime.sessions.get(result.session_id)).last_seq - _LATEST
            messages = await runtime.sessions.messages(result.session_id, max(after, 0), _LATEST)
            latest = [line for message in messages for line in lines(message, runtime.place.cwd)][-_LATEST:]
            advice = f"The task is still {result.status}. Call wait_task for its outcome."
            return "\n".join((f"{advice} Its latest steps:", *latest)) if latest else advice
        case Task(status="waiting", pending=Question()):
            return "The task waits for an answer to the question in `pending`. Call answer_question."
        case Task(status="interrupted" | "limit"):
            return "The task is not finished. resume_task carries it on."
    return None


def _text(text: str) -> types.TextContent:
    """The SDK cannot write half of a surrogate pair, and a model can send one."""
    return types.TextContent(text=text.encode(errors="replace").decode())


async def serve(runtime: Runtime, flags: TurnOptions) -> None:
    """Until stdin ends. The tasks that are still running are then stored as interrupted."""
    wire = cast(anyio.AsyncFile[str], Wire())
    jobs = Jobs(runtime, flags)

    async def call_tool(
        context: ServerRequestContext[Any], params: types.CallToolRequestParams
    ) -> types.CallToolResult:
        call = CallContext(jobs, context.session.report_progress, anyio.current_time())
        return await _call_tool(call, params.name, params.arguments or {})

    server = Server[Any](
        "veil",
        version=version("veil"),
        instructions=_INSTRUCTIONS,
        on_list_tools=_list_tools,
        on_call_tool=call_tool,
    )
    async with stdio_server(wire, wire) as (incoming, outgoing):
        await server.run(incoming, outgoing, server.create_initialization_options())
    await runtime.supervisor.suspend_all()
