"""Calls tools the way that the gate does: validate, then run."""

import json
import os
from dataclasses import replace
from pathlib import Path

from veil.core.errors import ToolError
from veil.core.messages import Message, ToolCall, ToolResult
from veil.core.tools import Output, ToolContext
from veil.settings.loading import load
from veil.tools.builtin import TOOLS
from veil.tools.processes import Processes
from veil.tools.shell import shell_tools
from veil.tools.toolbox import open_toolbox


class Caller:
    def __init__(self, children, box=None, **surroundings):
        self.get = (
            box.get if box else {tool.spec.name: tool for tool in (*TOOLS, *shell_tools(Processes()))}.get
        )
        self.messages = []
        context = ToolContext(
            cwd=Path.cwd(),
            root=Path.cwd(),
            home=Path.home() / ".veil",
            agent="coder",
            session_id="s1",
            children=children,
            environ=dict(os.environ),
            messages=lambda: self.messages,
        )
        self.context = replace(context, **surroundings)

    async def output(self, name, /, **arguments):
        tool, call = self.get(name), ToolCall(f"call{len(self.messages)}", name, arguments)
        self.messages.append(Message("assistant", (call,)))
        try:
            output = await tool.run(tool.validate(arguments), self.context)
        except ToolError as error:
            output = Output(str(error), is_error=True)
        self.messages.append(Message("tool", (ToolResult(call.id, output.text, output.is_error),)))
        return output

    async def __call__(self, name, /, **arguments):
        output = await self.output(name, **arguments)
        assert not output.is_error, output.text
        return output.text

    async def error(self, name, /, **arguments):
        output = await self.output(name, **arguments)
        assert output.is_error, output.text
        return output.text


def toolbox(children, warnings=None, extra=(), agent=None, **settings):
    """The toolbox under these user settings. Unless `warnings` is a list, one is a failure."""
    home = Path.home() / ".veil"
    (home / "agents" / "coder").mkdir(parents=True, exist_ok=True)
    (home / "agents" / "coder" / "agent.json").write_text(json.dumps(agent or {}))
    (home / "settings.json").write_text(json.dumps(settings))
    config = load(Path.cwd())

    def warn(text):
        assert warnings is not None, text
        warnings.append(text)

    return open_toolbox(config, config.agent("coder"), children, extra, warn)


def names(tools):
    return [tool.spec.name for tool in tools]


def write(files):
    for name, content in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
