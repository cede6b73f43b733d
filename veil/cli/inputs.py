"""What a task is given besides flags: its prompt, its images and the schema of its answer."""

import array
import fcntl
import json
import sys
import termios
from base64 import b64encode
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from veil.cli.output import err
from veil.core.errors import ToolError, UsageError
from veil.core.messages import MAX_IMAGES, Image, JsonObject

MAX_STDIN = 40_000_000
"""Bytes: enough for the longest prompt that the runtime takes, in any script."""


def read_prompt(argument: str | None) -> str:
    """`-` is stdin, and so is no argument when stdin is no terminal."""
    if argument not in (None, "-"):
        try:
            argument.encode()
        except UnicodeEncodeError:
            raise UsageError("The prompt is not UTF-8. Convert it, with iconv for one.") from None
        return argument
    if sys.stdin is None or (argument is None and sys.stdin.isatty()):
        raise UsageError('Give a prompt, as in `veil task "Fix the failing test"`, or - to read stdin.')
    if sys.stdin.isatty():
        err("Type the prompt, and end it with Ctrl-D.", "dim")
    try:
        data = sys.stdin.buffer.read(MAX_STDIN + 1)
        if len(data) > MAX_STDIN:
            raise UsageError("Stdin has more than 40 MB. Put it in a file for the agent to read.")
        return data.decode(json.detect_encoding(data)).replace("\r\n", "\n").rstrip("\n")
    except OSError as error:
        raise UsageError(f"Stdin cannot be read: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise UsageError("Stdin is not UTF-8 text. Convert it, or use --image for a picture.") from None


def with_stdin(argument: str | None) -> str:
    """The prompt, and after it what stdin holds."""
    if argument in (None, "-"):
        return read_prompt("-")
    prompt, data = read_prompt(argument), read_prompt("-")
    if not data.strip():
        err("Stdin is empty, so the prompt goes alone.", "yellow")
        return prompt
    return f"{prompt}\n\n<stdin>\n{data}\n</stdin>"


@contextmanager
def minding_stdin() -> Iterator[None]:
    """Warns of input that nothing in the block reads. It stays unread, since it may be a `while read` loop's.

    A slow writer may have written nothing at the start, so this looks again at the end.
    """
    warned = _warn_of_stdin()
    try:
        yield
    finally:
        if not warned:
            _warn_of_stdin()


def _warn_of_stdin() -> bool:
    waiting = array.array("i", [0])
    with suppress(OSError, ValueError):
        if sys.stdin is not None and not sys.stdin.isatty():
            fcntl.ioctl(sys.stdin.fileno(), termios.FIONREAD, waiting)
    if waiting[0]:
        err(
            "The task does not get what is on stdin. Add --stdin to send it, or </dev/null to hide this.",
            "yellow",
        )
    return bool(waiting[0])


def read_images(paths: Sequence[Path], *, fit: bool = True) -> list[Image]:
    """Without `fit`, each stays as it is in its file."""
    if len(paths) > MAX_IMAGES:
        raise UsageError(f"Give at most {MAX_IMAGES} images.")
    return [read_image(path, fit=fit) for path in paths]


def read_image(path: Path, *, fit: bool = True) -> Image:
    from veil.core.images import IMAGE_BYTES, encode, media_type

    try:
        with path.open("rb") as file:
            image = encode(data := file.read(IMAGE_BYTES + 1))
        return image if fit else Image(media_type(data) or image.media_type, b64encode(data).decode())
    except OSError as error:
        raise UsageError(f"{path}: cannot be read: {error.strerror}.") from None
    except ToolError as error:
        raise UsageError(f"{path}: {error}") from None


def read_schema(path: Path | None) -> JsonObject | None:
    from veil.settings.files import read_object

    return None if path is None else read_object(path, pipe=True)
