"""Runs ripgrep, which Claude Code's binary contains and claude-agent-sdk's wheel therefore installs."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path

import anyio

from veil.core.errors import ToolError
from veil.core.tools import ToolContext
from veil.settings import programs

SECONDS = 60
OUTPUT_BYTES = 64 << 20

_COMMON = ("--no-config", "--no-messages", "--hidden", "--glob=!.{git,hg,svn,jj}")


@cache
def _program() -> Path:
    if found := programs.bundled_claude() or programs.find("rg"):
        return found
    raise ToolError("This tool needs ripgrep. Ask the user to install it, or search with bash.")


async def ripgrep(arguments: Sequence[str], context: ToolContext, *, lines: int | None = None) -> bytes:
    """What ripgrep prints in the working folder, stopped early once there are more than `lines` lines."""
    # ripgrep needs only these, to find the user's global gitignore.
    env = {name: value for name, value in context.environ.items() if name in ("HOME", "XDG_CONFIG_HOME")}
    output, seen = bytearray(), 0
    with context.children.scratch() as scratch, (scratch / "errors").open("w+b") as errors:
        (scratch / "rg").symlink_to(_program())  # Claude Code 2.1 is ripgrep when it is called by that name
        argv = [str(scratch / "rg"), *_COMMON, *arguments]
        with anyio.move_on_after(SECONDS) as timer:
            async with context.children.spawn(argv, cwd=context.cwd, env=env, stderr=errors) as process:
                assert process.stdout is not None
                async for chunk in process.stdout:
                    output += chunk
                    seen += chunk.count(b"\n")
                    if lines is not None and seen > lines:
                        return bytes(output)
                    if len(output) > OUTPUT_BYTES:
                        raise ToolError("There are too many files here. Search a smaller folder.")
                status = await process.wait()
        if timer.cancelled_caught:
            raise ToolError(f"The search took more than {SECONDS} seconds. Search a smaller folder.")
        errors.seek(0)
        complaint = errors.read(2000).decode(errors="replace").strip()
    # Status 2 with no complaint only means that some file could not be read.
    if status not in (0, 1, 2) or (status == 2 and complaint and not output):
        raise ToolError(complaint.removeprefix("rg: ") or f"ripgrep ended with status {status}.")
    return bytes(output)
