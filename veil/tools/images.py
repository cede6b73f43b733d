"""Which images a tool may return. One that a provider refuses would fail every later request too."""

import re
from base64 import b64encode

from veil.core.errors import ToolError
from veil.core.messages import Image

IMAGE_BYTES = 3_750_000
"""5 MB as base64, which is the most that every provider takes."""

_SIGNATURE = re.compile(
    rb"(?P<png>\x89PNG\r\n\x1a\n)|(?P<jpeg>\xff\xd8\xff)|(?P<gif>GIF8[79]a.*\0)|(?P<webp>RIFF.{4}WEBPVP8)",
    re.DOTALL,
)


def media_type(data: bytes) -> str | None:
    """By the first bytes, since names and labels are often wrong."""
    found = _SIGNATURE.match(data)
    return f"image/{found.lastgroup}" if found else None


def encode(data: bytes) -> Image:
    kind = media_type(data)
    if kind is None:
        raise ToolError("The image is not a PNG, JPEG, GIF or WebP file.")
    if len(data) > IMAGE_BYTES:
        raise ToolError(f"The image has more than {IMAGE_BYTES:,} bytes. Make a smaller copy.")
    return Image(kind, b64encode(data).decode())
