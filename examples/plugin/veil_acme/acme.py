"""A tiny AI command line with sessions: the prompt on stdin, JSON lines on stdout."""

import argparse
import json
import os
import sys
from http.client import HTTPException
from pathlib import Path
from typing import Any
from urllib.error import HTTPError
from urllib.request import Request, urlopen


def tell(**event: Any) -> None:
    print(json.dumps(event), flush=True)


def ask(body: dict[str, Any]) -> str:
    url, headers = f"{os.environ['ACME_URL']}/chat/completions", {"Content-Type": "application/json"}
    answer = ""
    for line in urlopen(Request(url, json.dumps(body | {"stream": True}).encode(), headers)):
        if line.strip() == b"data: [DONE]":
            return answer
        if line.startswith(b"data:"):
            chunk = json.loads(line[5:])
            delta = chunk["choices"][0]["delta"] if chunk.get("choices") else {}
            answer += delta.get("content") or ""
            tell(say=delta.get("content"), think=delta.get("reasoning_content"), usage=chunk.get("usage"))
    raise ConnectionError


def main() -> int:
    parser = argparse.ArgumentParser()
    for flag in "--model", "--effort", "--session", "--system-file":
        parser.add_argument(flag)
    args = parser.parse_args()
    file = Path.home() / ".acme" / f"{args.session}.json"
    if args.system_file:
        messages = [{"role": "system", "content": Path(args.system_file).read_text()}]
    else:
        messages = json.loads(file.read_text())
    messages.append({"role": "user", "content": sys.stdin.read()})
    effort = {"reasoning_effort": args.effort} if args.effort else {}
    try:
        answer = ask({"model": args.model, "messages": messages} | effort)
    except HTTPError as refusal:
        tell(error=json.load(refusal)["error"], status=refusal.code)
        return 1
    except (OSError, HTTPException, ValueError):
        tell(disconnected=True)
        return 1
    file.parent.mkdir(exist_ok=True)
    file.write_text(json.dumps([*messages, {"role": "assistant", "content": answer}]))
    return 0


if __name__ == "__main__":
    sys.exit(main())
