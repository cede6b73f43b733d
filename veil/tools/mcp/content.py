"""What a server sends, as text and images for a model. Each piece of data comes once."""

import json
import re
from base64 import b64decode
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import anyio
from mcp import types

from veil.core import images
from veil.core.errors import ToolError
from veil.core.messages import Image
from veil.core.tools import Output

IMAGES = 8

_LONG = 100
"""From this many characters on, a text that comes a second time is replaced by a note."""


async def render(
    blocks: Sequence[types.ContentBlock], structured: Any = None, is_error: bool = False
) -> Output:
    return await anyio.to_thread.run_sync(_render, blocks, structured, is_error)


def _render(blocks: Sequence[types.ContentBlock], structured: Any, is_error: bool) -> Output:
    texts: list[str] = []
    pictures: list[Image] = []
    surplus = 0
    for block in blocks:
        if len(pictures) == IMAGES and _is_image(block):
            surplus += 1
        elif isinstance(part := _part(block), Image):
            pictures.append(part)
        else:
            texts.append(part)
    binary = [data for block in blocks if len(data := _base64(block)) >= _LONG]
    for data in binary[:IMAGES]:
        texts = [text.replace(data, "[base64 left out]") for text in texts]
    if structured is not None and _adds_to(blocks, structured):
        given = {*binary, *(text for text in texts if len(text) >= _LONG)}
        texts.append(json.dumps(_without(structured, given), ensure_ascii=False))
    if surplus:
        texts.append(f"[Only {IMAGES} of {IMAGES + surplus} images are shown.]")
    text = "\n".join(texts) or ("[An image]" if pictures else "[No output]")
    return Output(text, is_error, tuple(pictures))


def _part(block: types.ContentBlock) -> str | Image:
    if _is_image(block):
        try:
            return images.encode(b64decode(_base64(block)))
        except (ToolError, ValueError) as error:
            return f"[An image was left out. {error}]"
    match block:
        case types.TextContent():
            return block.text
        case types.EmbeddedResource(resource=types.TextResourceContents() as resource):
            return f"[{resource.uri}]\n{resource.text}"
        case types.EmbeddedResource():
            return f"[{block.resource.uri} is binary and was left out.]"
        case types.ResourceLink():
            return f"[A link to {block.uri}: {block.description or block.name}]"
        case _:
            return f"[Content of type {block.type} was left out.]"


def _is_image(block: types.ContentBlock) -> bool:
    match block:
        case types.EmbeddedResource(resource=types.BlobResourceContents(mime_type=str(kind))):
            return kind.startswith("image/")
    return isinstance(block, types.ImageContent)


def _base64(block: types.ContentBlock) -> str:
    match block:
        case types.ImageContent() | types.AudioContent():
            return block.data
        case types.EmbeddedResource(resource=types.BlobResourceContents() as resource):
            return resource.blob
    return ""


def _adds_to(blocks: Sequence[types.ContentBlock], structured: Any) -> bool:
    """Whether it has a value that the blocks lack. Servers give the same data in both, or just a summary."""
    decoded = []
    for block in blocks:
        if isinstance(block, types.TextContent):
            with suppress(ValueError, RecursionError):
                decoded.append(json.loads(block.text))
    if structured in decoded:  # the form that the protocol asks for, and far quicker to see
        return False
    sent = [block.model_dump(mode="json", exclude_none=True) for block in blocks]
    return not blocks or not Counter(_words(structured)) <= Counter(_words(sent)) | Counter(_words(decoded))


def _words(value: Any) -> Iterator[str]:
    pending = [value]
    while pending:
        match item := pending.pop():
            case dict():
                pending += item.values()
            case list():
                pending += item
            case _:
                yield from re.findall(r"[\w+/-]+", item if isinstance(item, str) else json.dumps(item))


def _without(value: Any, given: set[str]) -> Any:
    match value:
        case dict():
            return {key: _without(item, given) for key, item in value.items()}
        case list():
            return [_without(item, given) for item in value]
        case str() if value in given or value.rpartition(";base64,")[2] in given:
            return "[as given beside this]"
    return value
