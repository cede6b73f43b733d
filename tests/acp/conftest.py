"""An editor, made of the SDK's client, that starts the real command."""

import os
from contextlib import asynccontextmanager

import acp
import pytest
from acp import schema

from tests.support import VEIL


class Editor:
    """`choices` answer requests for permission in order: an option's id, None to cancel, or a function."""

    def __init__(self):
        self.updates, self.asked, self.choices, self.forms = [], [], [], []

    async def session_update(self, session_id, update, **_):
        self.updates.append(update)

    async def request_permission(self, session_id, tool_call, options, **_):
        self.asked.append((tool_call, options))
        choice = self.choices.pop(0)
        choice = await choice() if callable(choice) else choice
        outcome = schema.AllowedOutcome(option_id=choice) if choice else schema.DeniedOutcome()
        return schema.RequestPermissionResponse(outcome=outcome)

    async def create_elicitation(self, message, mode, **_):
        self.forms.append((message, mode.requested_schema))
        return schema.AcceptElicitationResponse(content={"answer": "blue"})

    async def say(self, session, *blocks):
        """One turn. `updates` then holds that turn's alone."""
        self.updates.clear()
        blocks = [
            schema.TextContentBlock(text=block) if isinstance(block, str) else block for block in blocks
        ]
        return await self.agent.prompt(session_id=session, prompt=blocks)

    async def new(self, cwd, servers=()):
        return (await self.agent.new_session(cwd=str(cwd), mcp_servers=list(servers))).session_id

    def of(self, kind):
        return [update for update in self.updates if update.session_update == kind]

    def text(self, kind="agent_message_chunk"):
        return "".join(update.content.text for update in self.of(kind) if update.content.type == "text")

    def calls(self):
        """Each call as the editor would show it now."""
        calls = {}
        for update in self.updates:
            fields = update.model_dump(exclude_none=True, exclude={"session_update"})
            if update.session_update == "tool_call":
                assert update.tool_call_id not in calls
                calls[update.tool_call_id] = fields
            elif update.session_update == "tool_call_update" and update.tool_call_id in calls:
                calls[update.tool_call_id] |= fields
        return list(calls.values())


@pytest.fixture
def open_editor(tmp_path):
    @asynccontextmanager
    async def open(*flags, cwd=None, **capabilities):
        editor = Editor()
        with (tmp_path / "stderr").open("w") as stderr:
            async with acp.spawn_agent_process(
                editor,
                *VEIL,
                "acp",
                *flags,
                cwd=cwd,
                env=os.environ,
                transport_kwargs={"stderr": stderr, "shutdown_timeout": 60},
                use_unstable_protocol=True,
            ) as (editor.agent, editor.process):
                editor.hello = await editor.agent.initialize(
                    protocol_version=acp.PROTOCOL_VERSION,
                    client_capabilities=schema.ClientCapabilities(**capabilities),
                )
                yield editor
        assert "Traceback" not in (log := (tmp_path / "stderr").read_text()), log
        assert editor.process.returncode == 0, log

    return open
