"""Which tools an agent has: name patterns, Python functions and deferring."""

import json
import subprocess
import sys
from datetime import date
from typing import Annotated

import pytest
from jsonschema import Draft202012Validator
from pydantic import BaseModel, Field

from tests.tools.calling import Caller, names, toolbox, write
from veil.core.errors import SettingsError, UsageError
from veil.core.messages import user_message
from veil.tools.agents import agent_tools
from veil.tools.python import from_function
from veil.tools.tasks import task_tools


async def test_every_spec_is_fit_for_a_provider(children):
    async with toolbox(children) as box:
        assert box.offered([]) == box.offered([])
        for spec in (tool.spec for tool in box.offered([])):
            Draft202012Validator.check_schema(spec.parameters)
            assert spec.description and "anyOf" not in json.dumps(spec.parameters)
            assert spec.subject is None or spec.subject in spec.parameters["properties"]
        assert "path: Field required; file: Extra" in await Caller(children, box).error("read_file", file="a")


def test_heavy_libraries_wait_until_they_are_used():
    code = "import sys, veil.tools.toolbox; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    heavy = {"mcp", "claude_agent_sdk", "httpx2", "bs4", "ddgs", "jsonschema", "wcmatch", "pypdf"}
    assert not heavy & set(loaded.split())


async def test_an_agent_has_only_the_tools_that_it_names(children):
    warnings = []
    async with toolbox(children, warnings, agent={"tools": ["read_file", "todo_*", "Bash"]}) as box:
        assert names(box.offered([])) == ["read_file", "todo_write", "todo_read"]
        assert box.get("bash") is None
    assert len(warnings) == 1 and "Bash" in warnings[0]
    async with toolbox(children, agent={"tools": []}) as box:
        assert box.offered([]) == ()


class Guest(BaseModel):
    name: str


def book(day: date, /, guest: Guest, json: int | None, _nights: Annotated[int, Field(gt=0)] = 1):
    """Book a room."""
    return {"day": day, "guest": guest.name, "json": json, "nights": _nights}


async def leave(how: str = Field("exit", description="In what way.")):
    raise SystemExit(2) if how == "exit" else KeyError(how)


async def test_typed_functions(children):
    async with toolbox(children, extra=[from_function(book), from_function(leave)]) as box:
        call, spec = Caller(children, box), box.get("book").spec
        assert (spec.description, spec.parameters["required"]) == ("Book a room.", ["day", "guest", "json"])
        booked = await call("book", day="2030-01-02", guest={"name": "Zoë"}, json=None)
        assert booked == '{"day": "2030-01-02", "guest": "Zoë", "json": null, "nights": 1}'
        assert "_nights" in await call.error("book", day="2030-01-02", guest={"name": "a"}, json=1, _nights=0)
        assert box.get("leave").spec.parameters["properties"]["how"]["description"] == "In what way."
        assert await call.error("leave") == "SystemExit: 2"
        assert await call.error("leave", how="key") == "KeyError: 'key'"


def test_what_cannot_be_a_tool_is_refused():
    def loose(*words): ...
    def opaque(process: subprocess.Popen): ...
    def endless():
        yield

    for function in (loose, opaque, endless, lambda: 1, 7):
        with pytest.raises(UsageError):
            from_function(function)


async def test_python_tools_in_the_settings(children, capsys, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    source = "from __future__ import annotations\nfrom my_factor import N\nprint('hello')\n"
    source += "def times(x: int) -> int: return x * N\ndef bash(): ...\n"
    write({"own/tools.py": source, "own/my_factor.py": "N = 3", "broken.py": "def ("})
    async with toolbox(children, python_tools=["own/tools.py:times", "textwrap:dedent"]) as box:
        assert await Caller(children, box)("times", x=2) == "6"
        assert await Caller(children, box)("dedent", text=" a") == "a"
    assert capsys.readouterr().out == ""
    for reference, cause in {
        "own/tools.py": "file.py:name",
        "own/tools.py:absent": "no function named absent",
        "own/tools.py:bash": "Two tools are named bash",
        "absent.py:f": "No such file",
        "broken.py:f": "SyntaxError.*line 1",
    }.items():
        with pytest.raises(SettingsError, match=cause):
            async with toolbox(children, python_tools=[reference]):
                pass


def numbered(count):
    def make(number):
        def function():
            return f"ran {number}"

        function.__name__ = f"service_{number}"
        function.__doc__ = "Refund an invoice." if number == 7 else "Show an invoice."
        return from_function(function)

    return [make(number) for number in range(count)]


async def test_many_tools_are_deferred_until_they_are_activated(children):
    async with toolbox(children, extra=numbered(40)) as box:
        assert "service_39" in names(box.offered([])) and "tool_search" not in names(box.offered([]))
    tools = numbered(100)
    async with toolbox(children, extra=tools, agent={"tools": ["bash", "service_*"]}) as box:
        call, always = Caller(children, box), ["bash", "process", "tool_search", "tool_activate"]
        assert (await call("tool_search", query="invoice refund")).startswith("service_7: Refund an invoice.")
        assert "None of the 100" in await call("tool_search", query="weather")
        assert "Did you mean service_7?" in await call.error("tool_activate", names=["service_1", "servic_7"])
        assert names(box.offered(call.messages)) == always
        await call("tool_activate", names=["service_7"])
        assert await call("service_7") == "ran 7"
        assert names(box.offered(call.messages)) == [*always, "service_7"]
        assert names(box.offered(call.messages[:4])) == always
        await call("tool_activate", names=names(tools[60:]))
        assert names(box.offered(call.messages)) == always + names(tools[60:])


async def test_overlapping_tools_are_offered_once_they_are_named(children):
    def process(): ...

    def team(box, *prompts):
        offered = names(box.offered([user_message(prompt) for prompt in prompts]))
        return [name for name in offered if name.startswith(("agent_", "task_"))]

    extra = [*agent_tools(None), *task_tools(None), from_function(process)]
    async with toolbox(children, extra=extra) as box:
        assert team(box) == ["agent_spawn", "agent_message", "task_create", "task_status"]
        assert box.get("task_spawn") and box.get("process") is extra[-1]
        assert "task_spawn" in team(box, "Use task_spawn.")
    async with toolbox(children, extra=extra, agent={"tools": ["task_*"]}) as box:
        assert len(team(box)) == 5
