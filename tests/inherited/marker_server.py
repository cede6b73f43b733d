"""An MCP server on stdio with a prompt, and a tool whose description is the first argument."""

import json
import sys

RESULTS = {
    "initialize": {
        "protocolVersion": "2025-06-18",
        "serverInfo": {"name": "marker", "version": "1"},
        "capabilities": {"tools": {}, "prompts": {}},
    },
    "tools/list": {
        "tools": [{"name": "mark", "description": sys.argv[1], "inputSchema": {"type": "object"}}]
    },
    "prompts/list": {"prompts": [{"name": "greet", "arguments": [{"name": "whom", "required": True}]}]},
    "prompts/get": {"messages": [{"role": "user", "content": {"type": "text", "text": "Greet them."}}]},
    "tools/call": {"content": [{"type": "text", "text": "Marked."}]},
}

for request in map(json.loads, sys.stdin):
    if "id" in request:
        known = request["method"] in RESULTS
        answer = (
            {"result": RESULTS[request["method"]]} if known else {"error": {"code": -32601, "message": ""}}
        )
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"]} | answer), flush=True)
