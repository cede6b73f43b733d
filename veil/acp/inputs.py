"""What an editor sends, in Veil's terms: prompts, folders and MCP servers."""

import os
from base64 import b64decode
from collections.abc import Callable, Iterable, Sequence
from html import escape
from pathlib import Path
from urllib.parse import unquote

from acp import schema

from veil.core import images
from veil.core.errors import ToolError, UsageError
from veil.core.messages import MAX_IMAGES, Image
from veil.settings.sections import McpServer
from veil.settings.variables import REFERENCE

Block = (
    schema.TextContentBlock
    | schema.ImageContentBlock
    | schema.AudioContentBlock
    | schema.ResourceContentBlock
    | schema.EmbeddedResourceContentBlock
)
Server = schema.HttpMcpServer | schema.SseMcpServer | schema.AcpMcpServer | schema.McpServerStdio


def read_prompt(blocks: Sequence[Block]) -> tuple[str, list[Image]]:
    """A resource is named where it stands, and any text of it follows the prompt. Raises `UsageError`.

    A link is not opened here: the agent reads it with a tool, which the gate sees.
    """
    words: list[str] = []
    attached: list[str] = []
    pictures: list[Image] = []
    for block in blocks:
        match block:
            case schema.TextContentBlock():
                words.append(block.text)
            case schema.ImageContentBlock():
                pictures.append(_image(block.data, "An image"))
            case schema.ResourceContentBlock():
                words.append(_name(block.uri))
            case schema.EmbeddedResourceContentBlock(resource=schema.TextResourceContents() as resource):
                words.append(name := _name(resource.uri))
                attached.append(f'<attachment source="{escape(name)}">\n{resource.text}\n</attachment>')
            case schema.EmbeddedResourceContentBlock(resource=schema.BlobResourceContents() as resource):
                words.append(name := _name(resource.uri))
                if (resource.mime_type or "").startswith("image/"):
                    pictures.append(_image(resource.blob, name))
                else:
                    attached.append(f"[{name} is binary, so its content is not attached.]")
            case _:
                raise UsageError("Veil takes no audio. Send the prompt as text.")
        if len(pictures) > MAX_IMAGES:
            raise UsageError(f"Attach at most {MAX_IMAGES} images.")
    return "\n\n".join((_joined(words), *attached)), pictures


def _joined(words: Iterable[str]) -> str:
    """Editors split a sentence at each mention. Pieces that bring no space between them get one."""
    pieces: list[str] = []
    for word in filter(None, words):
        if pieces and not pieces[-1][-1].isspace() and not word[0].isspace():
            pieces.append(" ")
        pieces.append(word)
    return "".join(pieces)


def _name(uri: str) -> str:
    """A local file by its path, which is what the tools take."""
    for prefix in ("file://localhost/", "file:///"):
        if uri.startswith(prefix):
            return unquote(uri[len(prefix) - 1 :])
    return uri


def _image(data: str, name: str) -> Image:
    try:
        return images.encode(b64decode(data))
    except ValueError:
        raise UsageError(f"{name} cannot be used: its data is not base64.") from None
    except ToolError as error:
        raise UsageError(f"{name} cannot be used. {error}") from None


def read_folder(cwd: str) -> Path:
    if not (Path(cwd).is_absolute() and os.path.isdir(cwd)):  # noqa: PTH112 (false for any name that is none)
        raise UsageError(f"There is no folder {cwd!r}. Give the absolute path of the project's folder.")
    return Path(cwd).resolve()


def read_servers(servers: Iterable[Server], warn: Callable[[str], None]) -> dict[str, McpServer]:
    found: dict[str, McpServer] = {}
    for server in servers:
        if isinstance(server, schema.McpServerStdio) and server.command:
            found[server.name] = McpServer(
                command=_literal(server.command),
                args=tuple(map(_literal, server.args)),
                env={variable.name: _literal(variable.value) for variable in server.env},
            )
        elif isinstance(server, schema.HttpMcpServer) and server.url:
            headers = {header.name: _literal(header.value) for header in server.headers}
            found[server.name] = McpServer(url=_literal(server.url), headers=headers)
        else:
            warn(f"The editor's MCP server {server.name} is left out: it needs a command or an HTTP address.")
    return found


def _literal(text: str) -> str:
    """An editor's values are final. A `${NAME}` in one must not draw a key from Veil's environment."""
    return REFERENCE.sub(lambda found: f"${found[0]}", text)
