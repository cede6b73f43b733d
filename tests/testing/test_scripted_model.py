"""The scripted model itself: what it refuses, and that every wire format reads alike."""

import json
import subprocess
import sys

import httpx2
import pytest

from veil.testing import Call, Fail, ScriptedModel, script

USER, CALL, RESULT = "user", "call", "result"
ARGUMENTS = {"path": "a.txt"}


def chat(steps):
    function = {"name": "read_file", "arguments": json.dumps(ARGUMENTS)}
    forms = {
        USER: lambda text: {"role": "user", "content": text},
        CALL: lambda id: {"role": "assistant", "tool_calls": [{"id": id, "function": function}]},
        RESULT: lambda id: {"role": "tool", "tool_call_id": id, "content": "alpha"},
    }
    messages = [{"role": "system", "content": "Be brief."}, *(forms[kind](value) for kind, value in steps)]
    tools = [{"type": "function", "function": {"name": "read_file"}}]
    return "/v1/chat/completions", {"messages": messages, "tools": tools, "reasoning_effort": "low"}


def anthropic(steps):
    reminded = "alpha\n<system-reminder>\nIt is Friday.\n</system-reminder>"
    forms = {
        USER: lambda text: ("user", {"type": "text", "text": text}),
        CALL: lambda id: (
            "assistant",
            {"type": "tool_use", "id": id, "name": "Read", "input": {"file_path": "a.txt"}},
        ),
        RESULT: lambda id: ("user", {"type": "tool_result", "tool_use_id": id, "content": reminded}),
    }
    messages = [{"role": role, "content": [block]} for role, block in (forms[k](value) for k, value in steps)]
    more = {"system": "Be brief.", "tools": [{"name": "Read"}], "output_config": {"effort": "low"}}
    return "/v1/messages?beta=true", {"messages": messages, **more}


def responses(steps):
    function = {"name": "read_file", "arguments": json.dumps(ARGUMENTS)}
    forms = {
        USER: lambda text: {"role": "user", "content": [{"type": "input_text", "text": text}]},
        CALL: lambda id: {"type": "function_call", "call_id": id, **function},
        RESULT: lambda id: {"type": "function_call_output", "call_id": id, "output": "alpha"},
    }
    items = [{"role": "developer", "content": "Be brief."}, *(forms[kind](value) for kind, value in steps)]
    tools = [{"type": "namespace", "name": "veil", "tools": [{"type": "function", "name": "read_file"}]}]
    return "/v1/responses", {"input": items, "tools": tools, "reasoning": {"effort": "low"}}


def send(model, wire, *steps, stream=True):
    path, body = wire([(USER, "hello"), *steps])
    return httpx2.post(model.url + path, json=body | {"model": "m", "stream": stream}, verify=False)


every_wire = pytest.mark.parametrize("wire", [chat, anthropic, responses])


@every_wire
def test_every_wire_reads_alike(wire):
    with ScriptedModel(script("Hi.")) as model:
        assert "Hi." in send(model, wire, (CALL, "x"), (RESULT, "x")).text
    [seen] = model.requests
    assert (seen.model, seen.effort, seen.system, seen.prompt) == ("m", "low", "Be brief.", "hello")
    assert (seen.tools, seen.calls, seen.results) == (
        ["read_file"],
        [Call("read_file", ARGUMENTS)],
        ["alpha"],
    )
    assert "alpha" in seen
    assert "beta" not in seen


@every_wire
def test_a_broken_history_is_refused_before_the_script(wire):
    broken = [
        [(CALL, "x")],
        [(RESULT, "x")],
        [(CALL, "x"), (USER, "wait"), (RESULT, "x")],
        [(CALL, "x"), (RESULT, "x"), (RESULT, "x")],
        [(CALL, "x"), (RESULT, "x"), (CALL, "x"), (RESULT, "x")],
        [(CALL, "x"), (CALL, "y"), (RESULT, "x"), (CALL, "z"), (RESULT, "y"), (RESULT, "z")],
        [(CALL, "x." * 40), (RESULT, "x." * 40)],
    ]
    with ScriptedModel(lambda seen: pytest.fail(f"accepted: {seen}")) as model:
        assert {send(model, wire, *steps).status_code for steps in broken} == {400}
    assert len(model.flaws) >= len(broken)


@every_wire
def test_a_probe_leaves_the_script_alone_and_a_used_up_script_says_so(wire):
    with ScriptedModel(script(Fail(429, retry_after=30))) as model:
        assert send(model, wire, stream=False).status_code == 200
        assert send(model, wire).headers["retry-after"] == "30"
        assert "only 1 replies" in send(model, wire).text


def test_a_call_goes_out_as_what_was_offered():
    with ScriptedModel(lambda seen: Call("read_file", path="b.txt")) as model:
        native, spaced = send(model, anthropic).text, send(model, responses).text
    assert '"name": "Read"' in native
    assert "file_path" in native
    assert '"namespace": "veil"' in spaced


def test_a_failed_assertion_in_the_reply_fails_the_test():
    def reply(seen):
        assert seen.prompt == "goodbye"

    with pytest.raises(AssertionError, match="goodbye"), ScriptedModel(reply) as model:
        send(model, chat)


def test_it_needs_neither_pytest_nor_a_vendor_package():
    code = "import sys, veil.testing; print({'pytest', 'openai', 'sqlalchemy'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
