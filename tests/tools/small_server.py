"""An MCP server on stdio, written without the SDK so that it starts at once and can misbehave."""

import json
import os
import sys

TEXT = {"type": "object", "properties": {"text": {"type": "string"}}, "required": ["text"]}
tools = {"a.b": {}, "a_b": {}, "echo": TEXT, "about": {}, "grow": {}, "hang": {}, "die": {}, "x" * 80: {}}
tools |= {f"spare{number}": {} for number in range(int(os.environ.get("SPARE_TOOLS", 0)))}


def send(**message):
    print(json.dumps({"jsonrpc": "2.0", **message}), flush=True)


def run(name, arguments):
    if name == "die":
        sys.exit("out of luck")
    if name == "grow":
        tools["grown"] = {}
        send(method="notifications/tools/list_changed")
    text = json.dumps({"pid": os.getpid(), **os.environ}) if name == "about" else arguments.get("text", name)
    return {"content": [{"type": "text", "text": text}], "isError": text == "fail"}


def page(start):
    listed = [{"name": name, "inputSchema": {"type": "object"} | tools[name]} for name in tools]
    return {"tools": listed[start : start + 3]} | (
        {"nextCursor": str(start + 3)} if listed[start + 3 :] else {}
    )


print("A banner that is no JSON", flush=True)
for request in map(json.loads, sys.stdin):
    params = request.get("params") or {}
    if "id" not in request or params.get("name") == "hang":
        continue
    match request["method"]:
        case "initialize":
            about = {"protocolVersion": "2025-06-18", "serverInfo": {"name": "small", "version": "1"}}
            send(id=request["id"], result=about | {"capabilities": {"tools": {"listChanged": True}}})
        case "tools/list":
            send(id=request["id"], result=page(int(params.get("cursor") or 0)))
        case "tools/call":
            send(id=request["id"], result=run(params["name"], params.get("arguments") or {}))
        case _:
            send(id=request["id"], error={"code": -32601, "message": "Method not found"})
