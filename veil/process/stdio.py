"""What a child that Veil talks to is given, and how its output is read."""

from collections.abc import AsyncIterator, Collection, Mapping
from contextlib import suppress

import anyio
from anyio.abc import ByteReceiveStream

MAX_LINE = 32 << 20

_ALLOWED = frozenset(
    {
        *("PATH", "HOME", "USER", "LOGNAME", "SHELL", "TERM", "TMPDIR", "TZ", "LANG", "LANGUAGE"),
        *("HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY", "NO_PROXY"),
        *("SSL_CERT_FILE", "SSL_CERT_DIR", "NODE_EXTRA_CA_CERTS"),
    }
)


class LineTooLong(Exception):
    def __init__(self) -> None:
        super().__init__(f"a line of more than {MAX_LINE >> 20} MiB")


def allowlisted(environ: Mapping[str, str], also: Collection[str] = ()) -> dict[str, str]:
    """The variables that any program needs, and those named in `also`. A stray API key is not among them."""
    return {
        name: value
        for name, value in environ.items()
        if name.upper() in _ALLOWED or name in also or name.startswith(("LC_", "XDG_"))
    }


async def lines(stream: ByteReceiveStream) -> AsyncIterator[bytes]:
    """The lines of a child's output, without their ends. Raises `LineTooLong` on one over `MAX_LINE`."""
    line = bytearray()
    async for chunk in stream:
        for index, piece in enumerate(chunk.split(b"\n")):
            if index:
                yield bytes(line)
                line.clear()
            line += piece
            if len(line) > MAX_LINE:
                raise LineTooLong
    if line:
        yield bytes(line)


class Tail:
    """The end of a child's stderr, for the message when it dies."""

    def __init__(self, size: int = 2000) -> None:
        self._size, self._bytes = size, b""

    async def follow(self, stream: ByteReceiveStream) -> None:
        with suppress(anyio.ClosedResourceError):
            async for chunk in stream:
                self._bytes = (self._bytes + chunk)[-self._size :]

    def __str__(self) -> str:
        return self._bytes.decode(errors="replace").strip()
