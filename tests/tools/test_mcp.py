"""The MCP client, against a small server on stdio and the SDK's own server over HTTP."""

import json
import re
import socket
import sys
import threading
from base64 import b64encode
from contextlib import ExitStack, contextmanager
from pathlib import Path
from urllib.parse import urlsplit

import anyio
import psutil
import pytest
import uvicorn
from hypothesis import given
from hypothesis import strategies as st
from mcp import types
from mcp.server.mcpserver import Context, MCPServer
from starlette.middleware.gzip import GZipMiddleware

from tests.cli.samples import PNG
from tests.support import wait_for
from tests.tools.calling import Caller, names, toolbox
from veil.core.errors import NotFound, UsageError
from veil.runtime.askers import Postponing
from veil.tools.mcp.prompts import McpPrompt
from veil.tools.mcp.tools import offered_schema, tool_name

SMALL = {"command": sys.executable, "args": ["-S", str(Path(__file__).with_name("small_server.py"))]}


async def until(condition):
    with anyio.fail_after(60):
        while not condition():
            await anyio.sleep(0.01)


async def test_a_stdio_server(children, monkeypatch):
    monkeypatch.setenv("GIVEN", "for the server")
    monkeypatch.setenv("STRAY", "not for it")
    async with toolbox(children, mcp_servers={"s": SMALL | {"env": {"TOKEN": "${GIVEN}"}}}) as box:
        call, before = Caller(children, box), box.offered([])
        assert await call("mcp__s__echo", text="é" * 1_000_000) == "é" * 1_000_000
        assert await call.error("mcp__s__echo", text="fail") == "fail"
        assert "$.text: 1 is not of type 'string'" in await call.error("mcp__s__echo", text=1)
        assert await call("mcp__s__a_b") == "a_b"
        odd = [name for name in box.servers()[0].tools if re.search("_[0-9a-f]{8}$", name)]
        assert [await call(name) for name in odd] == ["a.b", "x" * 80]
        about = json.loads(await call("mcp__s__about"))
        assert about["TOKEN"] == "for the server" and not {"STRAY", "GIVEN"} & set(about)

        await call("mcp__s__grow")
        await until(lambda: box.get("mcp__s__grown"))
        assert set(before) < set(box.offered([]))
    assert not psutil.pid_exists(about["pid"])


async def test_switching_dying_and_reconnecting(children):
    warnings, servers = [], {"s": SMALL | {"enabled": False, "timeout": 1}}
    async with toolbox(children, warnings, mcp_servers=servers, agent={"tools": ["mcp__s"]}) as box:
        call = Caller(children, box)
        assert (box.servers()[0].state, box.offered([])) == ("off", ())
        await box.switch("s", True)
        assert "No answer within 1 seconds" in await call.error("mcp__s__hang")
        pid = json.loads(await call("mcp__s__about"))["pid"]
        await box.switch("s", False)
        assert not psutil.pid_exists(pid) and box.offered([]) == () and warnings == []

        await box.switch("s", True)
        before = box.offered([])
        assert "unknown; check before repeating" in await call.error("mcp__s__die")
        assert warnings == [
            "The MCP server s stopped, and the next call starts it again: "
            "it ended, after printing: out of luck"
        ]
        assert box.servers()[0].state == "failed" and box.offered([]) == before
        assert await call("mcp__s__echo", text="back") == "back"
        assert box.servers()[0].state == "connected" and box.offered([]) == before
        with pytest.raises(NotFound, match="has: s"):
            await box.reconnect("t")


async def test_a_reply_that_is_nested_too_deeply_is_not_waited_for(children):
    warnings = []
    async with toolbox(children, warnings, mcp_servers={"s": SMALL}) as box:
        call = Caller(children, box)
        assert await call("mcp__s__about", depth=198) == "[No output]"
        assert "was lost" in await call.error("mcp__s__about", depth=199)
    assert "more than 200 levels deep" in warnings[0]


async def test_a_server_that_cannot_start_costs_one_warning(children, capfd):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        broken = {
            "absent": ({"command": "no-such-program"}, "no-such-program"),
            "nowhere": (SMALL | {"cwd": "gone"}, "gone is no folder"),
            "unset": ({"command": "${NOT_SET}"}, "NOT_SET"),
            "quits": ({"command": "sh", "args": ["-c", "echo bad token >&2"]}, "bad token"),
            "silent": ({"command": "sleep", "args": ["600"], "start_timeout": 1}, "did not answer"),
            "down": ({"url": f"http://127.0.0.1:{unheard.getsockname()[1]}/mcp"}, "onnect"),
        }
        warnings, servers = [], {name: entry for name, (entry, _) in broken.items()}
        async with toolbox(children, warnings, mcp_servers=servers | {"good": SMALL}) as box:
            assert await Caller(children, box)("mcp__good__echo", text="fine") == "fine"
            errors = {server.name: server.error for server in box.servers()}
    assert [name for name, (_, cause) in broken.items() if cause not in errors[name]] == [], errors
    assert len(warnings) == len(broken) and capfd.readouterr() == ("", "")


async def test_an_error_in_the_block_comes_out_as_itself(children):
    with pytest.raises(NotFound):
        async with toolbox(children, mcp_servers={"s": SMALL}):
            raise NotFound("mine")


async def test_a_bad_tool_or_list_costs_only_itself(children):
    warnings, entry = [], SMALL | {"env": {"ODD": "1"}, "disabled_tools": ["die"]}
    servers = {"s": entry, "few": SMALL | {"enabled_tools": ["echo", "die"], "disabled_tools": ["die"]}}
    async with toolbox(children, warnings, mcp_servers=servers) as box:
        call = Caller(children, box)
        assert [await call(f"mcp__s__{name}") for name in ("bare", "halved")] == ["bare", "halved"]
        assert not any(map(box.get, ("mcp__s__listy", "mcp__s__die", "mcp__s__read_resource")))
        assert box.servers()[1].tools == ("mcp__few__echo",)
        mixed = {"content": [{"type": "hologram"}, {"type": "text", "text": "kept"}]}
        assert await call("mcp__s__bare", result=mixed) == "[A malformed part was left out.]\nkept"
    assert len(warnings) == 3 and "s's listy is malformed" in warnings[0] and "no database" in warnings[2]


async def test_data_and_images_come_once(children):
    def text(value):
        return {"type": "text", "text": value}

    rows, page = [{"id": 7, "name": "Zoë\nB"}], "a line of the file\n" * 20
    data = b64encode(PNG + bytes(200)).decode()
    image = {"type": "image", "data": data, "mimeType": "image/png"}
    cases = [
        ([text(json.dumps({"rows": rows}, indent=2))], {"rows": rows}, json.dumps({"rows": rows}, indent=2)),
        ([text("1"), text("2")], {"result": [1, 2]}, "1\n2"),
        ([text('{"a": 1}')], {"content": '{"a": 1}'}, '{"a": 1}'),
        ([text("1 row")], {"rows": rows}, '1 row\n{"rows": [{"id": 7, "name": "Zoë\\nB"}]}'),
        ([text("Page 12")], {"count": 1}, 'Page 12\n{"count": 1}'),
        (
            [text(page)],
            {"text": page, "more": True},
            f'{page}\n{{"text": "[as given beside this]", "more": true}}',
        ),
        ([], {"rows": []}, '{"rows": []}'),
        ([image], {"content": [image]}, "[An image]"),
        ([image], {"src": f"data:image/png;base64,{data}"}, '{"src": "[as given beside this]"}'),
        ([image, text(json.dumps({"png": data}))], {"png": data}, '{"png": "[base64 left out]"}'),
    ]
    async with toolbox(children, mcp_servers={"s": SMALL}) as box:
        call = Caller(children, box)
        for content, structured, expected in cases:
            output = await call.output(
                "mcp__s__a_b", result={"content": content, "structuredContent": structured}
            )
            assert (output.text, len(output.images)) == (expected, content.count(image))
        many = await call.output("mcp__s__a_b", result={"content": [image] * 9})
        assert (many.text, len(many.images)) == ("[Only 8 of 9 images are shown.]", 8)


async def test_the_root_is_the_project_unless_the_user_chose_folders(children, project):
    (project / "data").mkdir()
    servers = {
        "plain": SMALL | {"cwd": "data"},
        "named": SMALL | {"args": [*SMALL["args"], "data"]},
        "chosen": SMALL | {"roots": ["data"]},
    }
    async with toolbox(children, mcp_servers=servers) as box:
        call, asking = Caller(children, box), {"text": "", "request": {"method": "roots/list"}}
        plain, named, chosen = [json.loads(await call(f"mcp__{name}__echo", **asking)) for name in servers]
        assert json.loads(await call("mcp__plain__about"))["cwd"] == str(project / "data")
    assert plain == {"roots": [{"uri": project.as_uri(), "name": "project"}]} and "roots" not in named
    assert chosen["roots"][0]["uri"] == (project / "data").as_uri()


class Answering:
    def __init__(self, *answers, seconds=0):
        self.answers, self.questions, self.seconds, self.waiting = list(answers), [], seconds, False

    async def ask(self, question):
        self.questions.append(question)
        self.waiting = True
        try:
            await anyio.sleep(self.seconds)
        finally:
            self.waiting = False
        return self.answers.pop(0)


def form(required=(), **properties):
    schema = {"type": "object", "properties": properties, "required": list(required)}
    return {"method": "elicitation/create", "params": {"message": "Which?", "requestedSchema": schema}}


async def test_elicitation(children):
    async def elicit(asker, request):
        text = await Caller(children, box, asker=asker)("mcp__s__echo", text="", request=request)
        reply, _, note = text.partition("\n")
        return json.loads(reply) | ({"note": note} if note else {})

    sure = form(sure={"type": "boolean", "default": True})
    everything = form(
        ["age"],
        age={"type": "integer", "minimum": 18},
        note={"type": "string"},
        sure={"type": "boolean"},
        size={"type": "string", "oneOf": [{"const": "s", "title": "Small"}]},
        tags={"type": "array", "items": {"type": "string", "enum": ["a", "b"]}},
    )
    async with toolbox(children, mcp_servers={"s": SMALL | {"timeout": 2}}) as box:
        user = Answering("twelve", "12", " 30 ", "", "no", "small", "A, b")
        content = {"age": 30, "sure": False, "size": "s", "tags": ["a", "b"]}
        assert await elicit(user, everything) == {"action": "accept", "content": content}
        assert user.questions[0].text == "The MCP server s asks: Which?\n\nage"
        assert "minimum of 18" in user.questions[2].text and user.questions[5].options == ("Small", "Decline")
        assert (await elicit(Answering("yes", seconds=2.2), sure))["content"] == {"sure": True}
        assert (await elicit(Answering("Accept"), form()))["action"] == "accept"
        for answers in (["decline"], [""], ["hm"] * 3):
            assert await elicit(Answering(*answers), sure) == {"action": "decline"}
        for nobody in (None, Postponing()):
            reply = await elicit(nobody, sure)
            assert reply["action"] == "decline" and "Nobody is there" in reply["note"]

        slow = Answering(seconds=600)
        await Caller(children, box, asker=slow)("mcp__s__a_b", request=sure)
        await until(lambda: slow.questions and not slow.waiting)


@pytest.mark.parametrize(
    ("typed", "expected"),
    [
        ("a.py", {"file": "a.py"}),
        ("  a.py don't  be kind ", {"file": "a.py", "focus": "don't  be kind"}),
        ('"my file" "x y"', {"file": "my file", "focus": "x y"}),
        ("\u201cmy file\u201d x=1", {"file": "my file", "focus": "x=1"}),
        ('Focus="x y" a.py', {"file": "a.py", "focus": "x y"}),
        ("file=a.py focus=x\ny", {"file": "a.py", "focus": "x\ny"}),
    ],
)
def test_a_prompts_arguments_as_they_are_typed(typed, expected):
    assert McpPrompt("p", "", ("file", "focus"), frozenset({"file"}), "p").arguments(typed) == expected


@contextmanager
def serving(app, port=0):
    with socket.create_server(("127.0.0.1", port)) as listener:
        server = uvicorn.Server(uvicorn.Config(app, log_config=None, timeout_graceful_shutdown=1))
        thread = threading.Thread(target=server.run, args=[[listener]])
        thread.start()
        try:
            wait_for(lambda: server.started)
            yield f"http://127.0.0.1:{listener.getsockname()[1]}/mcp"
        finally:
            server.should_exit = True
            thread.join()


async def test_an_http_server(children, monkeypatch):
    server = MCPServer("web")

    def later() -> str:
        return "added"

    @server.tool()
    async def whoami(context: Context) -> str:
        server.add_tool(later)
        await context.notify_tools_changed()
        return context.request_context.request.headers["authorization"]

    monkeypatch.setenv("TOKEN", "dummy")
    with serving(server.streamable_http_app()) as url:
        entry = {"url": url, "headers": {"Authorization": "Bearer ${TOKEN}"}}
        async with toolbox(children, mcp_servers={"web": entry}, agent={"tools": ["mcp__*"]}) as box:
            assert names(box.offered([])) == ["mcp__web__whoami"]
            assert await Caller(children, box)("mcp__web__whoami") == "Bearer dummy"
            await until(lambda: box.get("mcp__web__later"))


@pytest.mark.parametrize("kind", ["http", "sse"])
async def test_resources_prompts_and_progress(children, monkeypatch, kind):
    server = MCPServer("web")
    server.resource("notes://today", name="today", description="What is on")(lambda: "Buy milk")
    server.resource("notes://logo", name="logo", mime_type="image/png")(lambda: PNG)
    server.resource("users://{name}", name="user")(lambda name: f"About {name}")
    server.prompt("code review", description="Reviews")(lambda file, focus="bugs": f"Find {focus} in {file}")

    @server.tool()
    async def work(context: Context) -> str:
        await context.report_progress(1, 2)
        return "done"

    monkeypatch.setenv("HTTP_PROXY", "http://127.0.0.1:1")  # a local address goes without
    with serving(server.sse_app(sse_path="/mcp") if kind == "sse" else server.streamable_http_app()) as url:
        async with toolbox(children, mcp_servers={"web": {"type": kind, "url": url}}) as box:
            shown = []
            call = Caller(children, box, progress=shown.append)
            assert await call("mcp__web__work") == "done" and shown == ["1 of 2\n"]
            assert "notes://today (today) What is on" in await call("mcp__web__list_resources")
            assert await call("mcp__web__list_resources", templates=True) == "users://{name} (user)"
            assert await call("mcp__web__read_resource", uri="users://ann") == "[users://ann]\nAbout ann"
            assert len((await call.output("mcp__web__read_resource", uri="notes://logo")).images) == 1
            assert "notes://never" in await call.error("mcp__web__read_resource", uri="notes://never")

            (prompt,) = box.prompts()
            assert (prompt.name, prompt.argument_hint) == ("mcp__web__code_review", "FILE [FOCUS]")
            assert (await box.expand_prompt(prompt.name, "a.py slow loops")).text == "Find slow loops in a.py"
            with pytest.raises(UsageError, match=r"Give /mcp__web__code_review FILE \[FOCUS\]"):
                await box.expand_prompt(prompt.name, "")


async def test_a_question_in_the_newest_protocol(children):
    server = MCPServer("web")

    @server.tool()
    async def greet(context: Context) -> str | types.InputRequiredResult:
        if answers := context.input_responses:
            return f"{answers['who'].action}: {answers['who'].content}"
        request = types.ElicitRequest.model_validate(form(name={"type": "string"}))
        return types.InputRequiredResult(input_requests={"who": request})

    with serving(server.streamable_http_app()) as url:
        async with toolbox(children, mcp_servers={"web": {"url": url}}) as box:
            assert (
                await Caller(children, box, asker=Answering("Ann"))("mcp__web__greet")
                == "accept: {'name': 'Ann'}"
            )
            assert (await Caller(children, box)("mcp__web__greet")).startswith("decline: None\n[Nobody")


async def test_a_plain_http_reply_is_limited_once_it_is_unpacked(children, monkeypatch):
    monkeypatch.setattr("veil.process.stdio.MAX_LINE", 1 << 20)
    server = MCPServer("web")
    server.add_tool(lambda: "x" * 2000, name="small", structured_output=False)
    server.add_tool(lambda: "x" * (2 << 20), name="large", structured_output=False)
    with serving(GZipMiddleware(server.streamable_http_app(json_response=True))) as url:
        async with toolbox(children, mcp_servers={"web": {"url": url}}) as box:
            call = Caller(children, box)
            assert await call("mcp__web__small") == "x" * 2000
            assert "a reply of more than 1 MiB" in await call.error("mcp__web__large")


async def test_an_http_server_that_goes_away(children):
    def app():
        server = MCPServer("web")
        server.add_tool(lambda: "pong", name="ping")
        return server.streamable_http_app()

    warnings = []
    with ExitStack() as running:
        url = running.enter_context(serving(app()))
        async with toolbox(children, warnings, mcp_servers={"web": {"url": url}}) as box:
            call = Caller(children, box)
            running.close()
            assert "was lost" in await call.error("mcp__web__ping")
            with serving(app(), urlsplit(url).port):
                assert await call("mcp__web__ping") == "pong" and warnings == []
            assert "was lost" in await call.error("mcp__web__ping")
            assert "not connected" in await call.error("mcp__web__ping")
            assert len(warnings) == 1 and box.servers()[0].state == "failed"


@given(st.text(), st.text())
def test_any_name_becomes_valid_for_every_provider(server, tool):
    first = tool_name(server, tool)
    for name in (first, tool_name(server, tool, {first})):
        assert re.fullmatch("[A-Za-z0-9_-]{1,64}", f"mcp__veil__{name}")


def test_a_schema_is_offered_as_a_plain_object():
    either = {"oneOf": [{"properties": {"a": {}}, "required": ["a"]}, {"properties": {"b": {}}}]}
    assert offered_schema(either) == {"type": "object", "properties": {"a": {}, "b": {}}}
