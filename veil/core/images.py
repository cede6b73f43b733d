"""Fits each image that enters a session to what every provider takes. It is sent again with each request."""

import re
import threading
import warnings
import zlib
from base64 import b64decode, b64encode
from io import BytesIO
from typing import TYPE_CHECKING

import anyio

from veil.core.errors import ToolError
from veil.core.messages import Image

if TYPE_CHECKING:
    from PIL.Image import Image as Bitmap

IMAGE_BYTES = 32_000_000
"""The largest file that is read."""
MAX_PIXELS = 40_000_000
"""The most that are decoded. A JPEG may have more, since it can be decoded at a fraction of its size."""
SENT_BYTES = 3_750_000
"""5 MB as base64, which is the most that every provider takes."""
SENT_SIDE = 2000
"""In pixels. Anthropic takes 8,000, but only until a conversation holds more than 20 images."""

_SIGNATURE = re.compile(
    rb"(?P<png>\x89PNG\r\n\x1a\n)|(?P<jpeg>\xff\xd8\xff)|(?P<gif>GIF8[79]a.*\0)|(?P<webp>RIFF.{4}WEBPVP8)",
    re.DOTALL,
)
_TOO_LARGE = f"The image has more than {MAX_PIXELS:,} pixels. Make a smaller copy."
_ONE_AT_A_TIME = threading.Lock()
"""Bounds the memory, however many calls read images side by side."""


def media_type(data: bytes) -> str | None:
    """By the first bytes, since names and labels are often wrong."""
    found = _SIGNATURE.match(data)
    return f"image/{found.lastgroup}" if found else None


async def fit(data: bytes) -> Image:
    """`encode`, off the event loop."""
    return await anyio.to_thread.run_sync(encode, data, abandon_on_cancel=True)


def scaled(image: Image, longest: int) -> Image:
    """A stored image, for a server that has refused it. The same object if it fits or cannot be decoded."""
    try:
        copy = encode(b64decode(image.data), longest)
    except (ToolError, ValueError):
        return image
    return image if copy == image else copy


def encode(data: bytes, longest: int = SENT_SIDE) -> Image:
    """The file as it is if every provider takes it, else a smaller copy. Raises `ToolError`."""
    kind = media_type(data)
    if kind is None:
        raise ToolError("The image is not a PNG, JPEG, GIF or WebP file.")
    if len(data) > IMAGE_BYTES:
        raise ToolError(f"The image has more than {IMAGE_BYTES:,} bytes. Make a smaller copy.")
    from PIL import Image as pillow

    if kind == "image/png":
        data = _without_damaged_extras(data)
    try:
        with _ONE_AT_A_TIME:
            with warnings.catch_warnings(action="ignore"):  # of a size that is checked below
                bitmap = pillow.open(BytesIO(data), formats=[kind.removeprefix("image/")])
            with bitmap:
                kind, data = _fitted(bitmap, kind, data, longest)
    except pillow.DecompressionBombError:
        raise ToolError(_TOO_LARGE) from None
    except (OSError, ValueError, SyntaxError, EOFError):
        raise ToolError("The image is damaged or cut short. Save it again, or a smaller copy.") from None
    return Image(kind, b64encode(data).decode())


def _without_damaged_extras(png: bytes) -> bytes:
    """Browsers skip an optional chunk, such as a colour profile, whose checksum is wrong. Pillow fails."""
    kept, start = bytearray(png[:8]), 8
    while len(head := png[start : start + 8]) == 8 and head[4:].isalpha() and head[4:] != b"IDAT":
        end = start + 12 + int.from_bytes(head[:4])
        if head[4:5].isupper() or zlib.crc32(png[start + 4 : end - 4]) == int.from_bytes(png[end - 4 : end]):
            kept += png[start:end]
        start = end
    return bytes(kept) + png[start:]


def _fitted(bitmap: "Bitmap", kind: str, data: bytes, longest: int) -> tuple[str, bytes]:
    from PIL import ImageOps

    # OpenAI refuses an animated GIF, and no model sees more than its first frame.
    fine = max(bitmap.size) <= longest and len(data) <= SENT_BYTES and not getattr(bitmap, "is_animated", 0)
    bitmap.draft(None, (longest, longest))
    if bitmap.width * bitmap.height > MAX_PIXELS:
        raise ToolError(_TOO_LARGE)
    bitmap.load()
    if fine:
        return kind, data
    if bitmap.mode == "I;16":  # `convert` would clip its values, not scale them
        bitmap = bitmap.point(lambda value: value / 256)
    if bitmap.mode not in ("RGB", "RGBA"):  # a palette cannot be scaled smoothly
        bitmap = bitmap.convert("RGBA" if bitmap.has_transparency_data else "RGB")
    bitmap.thumbnail((longest, longest))
    ImageOps.exif_transpose(bitmap, in_place=True)  # the copy has no tag to say which way is up
    if kind != "image/jpeg" and len(lossless := _saved(bitmap, "PNG")) <= SENT_BYTES:
        return "image/png", lossless
    return "image/jpeg", _saved(_on_white(bitmap), "JPEG")


def _on_white(bitmap: "Bitmap") -> "Bitmap":
    from PIL import Image as pillow

    paper = pillow.new("RGB", bitmap.size, "white")
    paper.paste(bitmap, mask=bitmap if bitmap.mode == "RGBA" else None)
    return paper


def _saved(bitmap: "Bitmap", format: str) -> bytes:
    """At this quality, even pure noise of the full size stays within `SENT_BYTES` as a JPEG."""
    file = BytesIO()
    bitmap.save(file, format, quality=80, icc_profile=None)
    return file.getvalue()
