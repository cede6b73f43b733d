"""One running Claude Code process, and the session that it holds."""

import importlib
import uuid
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

import anyio
from anyio.abc import Process

from veil.core.engine import Brief, Site
from veil.core.errors import EngineError
from veil.core.messages import JsonObject
from veil.settings.places import absolute
from veil.settings.providers import ClaudeProvider
from veil_engines import prices
from veil_engines.child import Tail
from veil_engines.claude import launch, transcript
from veil_engines.claude.account import Access, find_access
from veil_engines.claude.inbox import Inbox
from veil_engines.claude.journal import Journal
from veil_engines.claude.toolset import Toolset

if TYPE_CHECKING:
    from claude_agent_sdk import ClaudeSDKClient


@dataclass(slots=True)
class ClaudeProcess:
    """It owns no task, so one run can open it and another go on with it."""

    binary: str
    tools: Toolset
    access: Access
    journal: Journal
    child: Process
    client: "ClaudeSDKClient"
    inbox: Inbox
    call_ids: set[str]
    """Of the calls in its transcript."""
    will_write: Callable[[str], None]
    """Takes the path of a file that one of the CLI's own tools is about to write."""
    account: JsonObject | None = None
    """Who pays, as the CLI describes it once connected. It holds no token."""
    context_window: int | None = None
    _stderr: Tail = field(default_factory=Tail)

    @property
    def alive(self) -> bool:
        return self.child.returncode is None and not self.inbox.ended

    async def follow_stderr(self) -> None:
        assert self.child.stderr is not None
        await self._stderr.follow(self.child.stderr)

    async def connect(self) -> JsonObject:
        """Shake hands, once, and give the account. If the CLI dies first, only the inbox tells."""
        if self.account is None:
            try:
                await self.client.connect()
            except Exception as error:  # the SDK raises a bare Exception for a refusal and a timeout
                raise EngineError(
                    "unavailable",
                    f"{self.binary} did not start a session: {error} `veil doctor` checks its version.",
                ) from error
            account = (await self.client.get_server_info() or {}).get("account")
            self.account = account if isinstance(account, dict) else {}
        return self.account

    async def send(self, content: Sequence[JsonObject]) -> None:
        """Add a user message. With no content, the model goes on from the transcript as it stands."""

        async def prompt() -> AsyncIterator[JsonObject]:
            message = {"role": "user", "content": list(content)}
            yield {"type": "user", "uuid": str(uuid.uuid4()), "message": message}

        await self.connect()
        await self.client.query(prompt())

    async def death(self) -> EngineError:
        """Why the output has ended. `follow_stderr` must be running."""
        with anyio.move_on_after(1):
            await self.child.wait()
            await anyio.sleep(0.02)  # for the last of stderr
        status = self.child.returncode
        how = "closed its output" if status is None else f"exited with status {status}"
        return EngineError("crashed", f"Claude Code {how} before it had finished. {self._stderr}".strip())


async def load_libraries(settings: ClaudeProvider) -> None:
    await anyio.to_thread.run_sync(importlib.import_module, f"{__package__}.client", abandon_on_cancel=True)
    await prices.load(settings)


@asynccontextmanager
async def start(
    settings: ClaudeProvider,
    site: Site,
    brief: Brief,
    tools: Toolset,
    journal: Journal,
) -> AsyncIterator[ClaudeProcess]:
    """Run the CLI on a transcript for the length of the block. Nothing of the session is left on disk."""
    binary = launch.binary(settings)

    def prepare(folder: Path) -> tuple[Access, list[str]]:
        access = find_access(settings, site.cwd)
        flags = [*launch.arguments(brief, tools, folder), *launch.settings_flags(settings, access, folder)]
        if journal.entries:
            flags += transcript.resume(folder, journal.session_id, journal.entries)
        return access, [binary, *flags]

    async with AsyncExitStack() as stack:
        try:
            folder = stack.enter_context(site.children.scratch())
            access, argv = await anyio.to_thread.run_sync(prepare, folder)
            # The client is left after the process has ended, so that the CLI never sees a hook fail.
            last = await stack.enter_async_context(AsyncExitStack())
            process = await stack.enter_async_context(
                site.children.spawn(argv, cwd=site.cwd, env=launch.environment(settings, access, folder))
            )
        except (OSError, ValueError) as error:  # the latter for a NUL in a setting
            raise EngineError("unavailable", f"Cannot start {binary}: {error}") from error
        await load_libraries(settings)  # while the binary starts
        from veil_engines.claude import client

        assert process.stdin is not None and process.stdout is not None
        inbox = Inbox()
        sdk = client.create(process.stdin, process.stdout, tools, inbox, journal)
        last.push_async_callback(sdk.disconnect)

        @cache
        def watch(folder: Path) -> None:
            # Claude Code 2.1.358 writes NAME.tmp.PID.RANDOM and renames it, so a kill can leave that behind.
            last.enter_context(site.children.drafts(folder, f"*.tmp.{process.pid}.{'[0-9a-f]' * 12}"))

        def will_write(path: str) -> None:
            watch(absolute(path, site.cwd).parent)

        call_ids = transcript.call_ids(journal.entries)
        yield ClaudeProcess(binary, tools, access, journal, process, sdk, inbox, call_ids, will_write)
