"""An AI command line that plays a script, and logs what it was given.

Its folder (FAKE) holds script.json: a list of runs, each a list of steps. The last run repeats.
"""
# Importing pathlib would add to the cost of each run.
# ruff: noqa: PTH109, PTH110, PTH113, PTH123, SIM115

import json
import os
import sys
import time

folder = os.environ["FAKE"]
argv = sys.argv[1:]


def load(path):
    with open(path) as file:
        return json.load(file)


def log(name, value):
    with open(f"{folder}/{name}", "a") as file:
        print(json.dumps(value), file=file)


def server():
    if "--mcp-config" in argv:
        entry = load(argv[argv.index("--mcp-config") + 1])["mcpServers"]["veil"]
        return entry["url"], entry["headers"]["Authorization"]
    entry = load(os.environ["GEMINI_CLI_SYSTEM_SETTINGS_PATH"])["mcpServers"]["veil"]
    return entry["httpUrl"], entry["headers"]["Authorization"]


def rpc(method, params, authorization=None):
    from urllib.error import HTTPError
    from urllib.request import Request, urlopen

    url, own = server()
    headers = {"Content-Type": "application/json", "Accept": "application/json, text/event-stream"}
    headers["Authorization"] = own if authorization is None else authorization
    body = json.dumps({"jsonrpc": "2.0", "id": 1, "method": method, "params": params}).encode()
    try:
        lines = urlopen(Request(url, body, headers)).read().splitlines()
        log("replies", next(json.loads(line[5:])["result"] for line in lines if line.startswith(b"data:")))
    except HTTPError as refusal:
        log("replies", refusal.code)


def side_by_side(*calls):
    from threading import Thread

    for call in calls:
        Thread(target=rpc, args=call, daemon=True).start()


def wait_for(name, lines=0):
    while not os.path.exists(name) or len(open(name).readlines()) < lines:
        time.sleep(0.01)


def write(stream, value):
    text = value if isinstance(value, str) else json.dumps(value) + "\n"
    stream.buffer.write(text.encode(errors="surrogateescape"))
    stream.flush()


files = {}
for path in (
    path for arg in argv for path in arg.split(",") if path.startswith("/") and os.path.isfile(path)
):
    with open(path, errors="replace") as file:
        files[path] = file.read()
log(
    "runs",
    {"argv": argv, "stdin": sys.stdin.read(), "env": dict(os.environ), "cwd": os.getcwd(), "files": files},
)
with open(f"{folder}/runs") as file:
    number = len(file.readlines())
STEPS = {
    "out": lambda value: write(sys.stdout, value),
    "err": lambda value: write(sys.stderr, value),
    "exit": os._exit,
    "sleep": time.sleep,
    "wait_for": wait_for,
    "log": log,
    "rpc": rpc,
    "side_by_side": side_by_side,
    "orphan": lambda: os.fork() or time.sleep(600),
}
for step, *arguments in load(f"{folder}/script.json")[:number][-1]:
    STEPS[step](*arguments)
