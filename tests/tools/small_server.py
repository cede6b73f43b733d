"""An MCP server on stdio, written without the SDK so that it starts at once and can misbehave."""

import json
import os
import sys
import time
from pathlib import Path

TEXT = {"type": "object", "properties": {"text": {"type": "string"}}, "required": ["text"]}
tools = {"a.b": {}, "a_b": {}, "echo": TEXT, "about": {}, "grow": {}, "hang": {}, "die": {}, "x" * 80: {}}
ODD = [
    {"name": "bare"},
    {"name": "halved", "description": "cut \ud83d", "inputSchema": {"required": None}, "outputSchema": 1},
    {"name": "listy", "inputSchema": {"type": "array"}},
    {"description": "nameless"},
]
odd = "ODD" in os.environ
tools |= {f"spare{number}": {} for number in range(int(os.environ.get("SPARE_TOOLS", 0)))}


def send(**message):
    print(json.dumps({"jsonrpc": "2.0", **message}), flush=True)


def run(name, arguments):
    if name == "die":
        sys.exit("out of luck")
    if name == "grow":
        tools["grown"] = {}
        send(method="notifications/tools/list_changed")
    if "depth" in arguments:
        return {
            "content": [],
            "_meta": json.loads('{"a":' * arguments["depth"] + "1" + "}" * arguments["depth"]),
        }
    if "result" in arguments:
        return arguments["result"]
    if "request" in arguments:
        send(id="mine", **arguments["request"])
        if name == "a_b":  # goes on without the answer
            time.sleep(0.2)
        else:
            reply = json.loads(next(sys.stdin))
            arguments["text"] = json.dumps(reply.get("result") or reply["error"])
    text = json.dumps({"pid": os.getpid(), "cwd": str(Path.cwd()), **os.environ})
    text = text if name == "about" else arguments.get("text", name)
    return {"content": [{"type": "text", "text": text}], "isError": text == "fail"}


def page(start):
    listed = [{"name": name, "inputSchema": {"type": "object"} | tools[name]} for name in tools] + ODD * odd
    return {"tools": listed[start : start + 3]} | (
        {"nextCursor": str(start + 3)} if listed[start + 3 :] else {}
    )


print("A banner that is no JSON", flush=True)
for request in map(json.loads, sys.stdin):
    params = request.get("params") or {}
    if "id" not in request or "method" not in request or params.get("name") == "hang":
        continue
    match request["method"]:
        case "initialize":
            about = {"protocolVersion": "2025-06-18", "serverInfo": {"name": "small", "version": "1"}}
            has = {"tools": {"listChanged": True}} | ({"prompts": {}, "resources": {}} if odd else {})
            send(id=request["id"], result=about | {"capabilities": has})
        case "prompts/list":
            send(id=request["id"], error={"code": -32603, "message": "no database"})
        case "tools/list":
            send(id=request["id"], result=page(int(params.get("cursor") or 0)))
        case "tools/call":
            send(id=request["id"], result=run(params["name"], params.get("arguments") or {}))
        case _:
            send(id=request["id"], error={"code": -32601, "message": "Method not found"})
