"""One allow, ask or deny rule: its spellings, and what it matches."""

import fnmatch
import re
import shlex
from contextlib import suppress
from urllib.parse import unquote, urlsplit

from veil.core.errors import SettingsError
from veil.core.tools import ToolSpec
from veil.gate.names import AGENT_STARTERS, FILE_WRITERS, NAMING, veil_name
from veil.gate.paths import Location, PathPattern

_SHAPE = re.compile(r"\s*([\w.*-]+)\s*(?:\((.*)\))?\s*", re.DOTALL)
_FILE_TOOLS = FILE_WRITERS | {"read_file", "list_dir", "glob", "grep"}


def _wildcards(pattern: str) -> re.Pattern[str]:
    """Only `*` is special."""
    return re.compile(fnmatch.translate(re.sub(r"[?\[]", r"[\g<0>]", pattern)))


def host_of(url: str) -> str:
    """The host that a URL names, in the form that DNS sees. Raises `ValueError` if that is in doubt."""
    parts = urlsplit(url.strip() if "://" in url else f"//{url.strip()}")
    if not parts.hostname or re.search(r"[\\%\s]", parts.netloc):
        raise ValueError(f"{url!r} names no valid host")
    return parts.hostname.encode("idna").decode().rstrip(".")


def _port_and_path(url: str) -> tuple[int | None, str]:
    parts = urlsplit(url.strip() if "://" in url else f"//{url.strip()}")
    segments: list[str] = []
    for segment in unquote(parts.path).split("/"):
        if segment == "..":
            del segments[-1:]
        elif segment not in ("", "."):
            segments.append(segment)
    return parts.port, "".join(f"/{segment}" for segment in segments)


class Rule:
    """`tool` or `tool(pattern)`. Raises `SettingsError` if the text is neither."""

    def __init__(self, text: str, root: str, cwd: str, *, restricts: bool) -> None:
        # With a no-break space, as copied from a web page, a deny rule would never match.
        self.text, self._restricts = text.replace("\xa0", " ").strip(), restricts
        self.path: PathPattern | None = None
        try:
            self._read(root, cwd)
        except ValueError as error:
            raise SettingsError(
                f"The permission rule {text!r} is malformed: {error}. "
                "Write a tool's name, alone or with one pattern, as in bash(git *) or read_file(.env)."
            ) from None

    def _read(self, root: str, cwd: str) -> None:
        if not (shape := _SHAPE.fullmatch(self.text)):
            raise ValueError("it has not the form tool or tool(pattern)")
        self.tool = veil_name(shape[1])
        whole_server = self.tool.startswith("mcp__") and self.tool.count("__") == 1 and "*" not in self.tool
        self._names = _wildcards(f"{self.tool}__*" if whole_server else self.tool)
        pattern = "*" if shape[2] is None else shape[2].strip()
        if re.search(r"\)[\s,]+\w+\(", pattern):
            raise ValueError("it holds several rules")
        if not pattern:
            raise ValueError("its brackets are empty")
        if self.tool in ("bash", "skill"):
            pattern = re.sub(r":\*$", " *", pattern)
            with suppress(ValueError):
                pattern = " ".join(shlex.split(pattern))
        elif self.tool == "web_fetch":
            pattern = pattern.removeprefix("domain:").strip()
        self.pattern = None if pattern == "*" else pattern
        self.written = (shape[2] or "").strip()
        self._text = _wildcards(pattern)
        if self.pattern is None:
            return
        if self.tool in _FILE_TOOLS:
            self.path = PathPattern(pattern, root, cwd, restricts=self._restricts)
        elif self.tool == "web_fetch":
            self._host = _wildcards(host_of(pattern))
            self._port, path = _port_and_path(pattern)
            self._url_path = _wildcards(f"{path.removesuffix('/*')}/*")
        elif self.tool != "bash" and self.tool not in NAMING:
            raise ValueError("only bash, web_fetch, skill, agent_spawn and the file tools take a pattern")

    def covers(self, spec: ToolSpec) -> bool:
        """Whether it speaks of this tool. Tools that can do the same to a file share their rules."""
        if self.tool in FILE_WRITERS and spec.effect == "write":
            return True
        if self._restricts and spec.name == "notebook_edit" and self._names.match("edit_file"):
            return True
        if self.tool == "bash" and spec.effect == "shell":
            return True
        if self.tool == "agent_spawn" and self.pattern and spec.name in AGENT_STARTERS:
            return True
        if self.tool == "read_file" and spec.effect == "read" and (self.path or spec.name == "grep"):
            return True
        return self._names.match(spec.name.lower()) is not None

    def matches_path(self, location: Location) -> bool:
        if self.path is None:
            return self.pattern is None
        if self.path.matches(location.real):
            return True
        return self._restricts and location.written != location.real and self.path.matches(location.written)

    def matches_text(self, text: str) -> bool:
        """`git *` also matches a bare `git`."""
        return bool(self._text.match(text) or self._text.match(f"{text} "))

    def might_match(self, start: str, shape: str) -> bool:
        """Whether it could match a command of these words, one that fits the glob `shape`, and any more."""
        fixed, star, _ = (self.pattern or "").partition("*")
        if not fixed.startswith(f"{start} "):
            return bool(star) and start.startswith(fixed)
        word, space, _ = fixed[len(start) + 1 :].partition(" ")
        return bool(star and not space) or fnmatch.fnmatchcase(word, shape)

    def matches_subject(self, subject: str) -> bool:
        """A URL, or the name of a skill or an agent."""
        if self.pattern is None:
            return True
        return self.matches_text(subject) if self.tool in NAMING else self._matches_url(subject)

    def _matches_url(self, url: str) -> bool:
        """A restriction on a host covers its subdomains. A permission does not."""
        labels = host_of(url).split(".")
        hosts = (".".join(labels[start:]) for start in range(len(labels) if self._restricts else 1))
        port, path = _port_and_path(url)
        return (
            any(map(self._host.match, hosts))
            and self._port in (None, port or (80 if url.lower().startswith("http:") else 443))
            and self._url_path.match(f"{path}/") is not None
        )
