"""Installing the peers from their registries, into a folder outside the project."""

import json
import os
import shutil
import subprocess
import sys
from functools import cached_property
from pathlib import Path

from benchmarks.room import Invalid

PI = "@earendil-works/pi-coding-agent"
PI_VERSION = "1.10.0"
PYTHON_PEERS = ("openai-agents==0.28.0", "pydantic-ai-slim[openai]==2.82.0")
_OLDEST_NODE = (22, 19)


class Peers:
    """Each is installed when it is first needed, and again if its version here has changed."""

    def __init__(self, cache: Path, node: str | None) -> None:
        self.versions: list[str] = []
        """Of those that were needed."""
        self._cache, self._node = cache, node

    @cached_property
    def pi(self) -> list[str]:
        node, folder, wanted = self._find_node(), self._cache / "pi", f"{PI}@{PI_VERSION}"
        if _lacks(folder, wanted):
            path = f"{node.parent}{os.pathsep}{os.environ['PATH']}"
            _install("npm", "install", "--ignore-scripts", "--prefix", folder, wanted, PATH=path)
            _mark(folder, wanted)
        package = folder / "node_modules" / PI
        self.versions.append(f"pi {PI_VERSION} on Node {'.'.join(map(str, _version(node)))}")
        return [str(node), str(package / json.loads((package / "package.json").read_text())["bin"]["pi"])]

    @cached_property
    def python(self) -> Path:
        """The interpreter that has openai-agents and pydantic-ai."""
        folder, wanted = self._cache / "python", f"{sys.version} {PYTHON_PEERS}"
        if _lacks(folder, wanted):
            _install(sys.executable, "-m", "venv", folder)
            _install(folder / "bin" / "python", "-m", "pip", "install", "--quiet", *PYTHON_PEERS)
            _mark(folder, wanted)
        self.versions += [peer.replace("[openai]", "").replace("==", " ") for peer in PYTHON_PEERS]
        return folder / "bin" / "python"

    def _find_node(self) -> Path:
        own = self._cache / "node" / "bin" / "node"
        for name in [self._node] if self._node else ["node", str(own)]:
            if (found := shutil.which(name)) and _version(Path(found)) >= _OLDEST_NODE:
                return Path(found).absolute()
        if self._node or not shutil.which("micromamba"):
            raise Invalid("pi needs Node 22.19 or later. Give one with --node, or install micromamba.")
        channel = "--override-channels", "--channel", "conda-forge"
        _install("micromamba", "create", "--yes", "--quiet", "--prefix", own.parents[1], *channel, "nodejs")
        return own


def _version(node: Path) -> tuple[int, ...]:
    printed = subprocess.run([node, "--version"], capture_output=True, text=True, check=False).stdout
    return tuple(int(part) for part in printed.strip().removeprefix("v").split(".") if part.isdecimal())


def _lacks(folder: Path, wanted: str) -> bool:
    mark = folder / "installed.txt"
    return not mark.exists() or mark.read_text() != wanted


def _mark(folder: Path, installed: str) -> None:
    (folder / "installed.txt").write_text(installed)


def _install(*command: str | Path, **variables: str) -> None:
    """With the caller's environment, which says how the registries are reached."""
    print("$", *command, file=sys.stderr)
    try:
        subprocess.run(command, env=os.environ | variables, stdout=sys.stderr, check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        raise Invalid(f"A peer could not be installed: {error}") from None
