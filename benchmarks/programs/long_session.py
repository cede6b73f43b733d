"""Stores a session of so many messages, with prompts, calls, results and Markdown, and prints its id."""

import json
import sys

import anyio

from veil.app import open_runtime
from veil.core.messages import Message, Text, ToolCall, ToolResult, user_message
from veil.core.sessions import SessionInfo

_ANSWER = """The **cause** is in `retry.py`:

- it never stops
- it doubles

```python
delay = min(2**n, 60)
```

"""


def turn(last: int) -> list[Message]:
    call = ToolCall(f"call{last}", "bash", {"command": "pytest -q"})
    return [
        user_message("Why does it fail?"),
        Message("assistant", (Text("I will run the tests."), call), "a"),
        Message("tool", (ToolResult(call.id, "a line of output\n" * 100),)),
        Message("assistant", (Text(f"{_ANSWER}Message {last}."),), "a"),
    ]


async def main(size: int) -> None:
    history = [message for last in range(4, size + 1, 4) for message in turn(last)]
    async with open_runtime() as runtime:
        info = await runtime.sessions.add(SessionInfo(session_id="", cwd=runtime.place.cwd), history)
    print(json.dumps(info.session_id))


if __name__ == "__main__":
    anyio.run(main, int(sys.argv[1]))
