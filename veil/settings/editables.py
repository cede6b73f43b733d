"""Makes Python import a worktree's code, where `pip install -e` or PYTHONPATH points at the original."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from veil.settings.places import absolute, project_of, repository_of, worktree_of

_MAPPED = re.compile(r"""['"](/.*?)['"][,}]""")


def python_path(cwd: Path, environ: Mapping[str, str]) -> dict[str, str]:
    """The PYTHONPATH for commands that run in `cwd`, if it needs one of its own."""
    if (worktree := worktree_of(cwd)) is None:
        return {}
    project = project_of(cwd)
    top = repository_of(project) or project
    given = list(filter(None, environ.get("PYTHONPATH", "").split(os.pathsep)))
    prefixes = [project / ".venv", *(Path(entry).parent for entry in os.get_exec_path(environ))]
    roots = [*given, *(root for prefix in dict.fromkeys(prefixes) for root in _installed_in(prefix))]
    copies = [
        str(worktree / root.relative_to(top))
        for root in dict.fromkeys(absolute(root) for root in roots if root.startswith("/"))
        if root.is_relative_to(top) and not worktree_of(root)
    ]
    return {"PYTHONPATH": os.pathsep.join([*copies, *given])} if copies else {}


def _installed_in(prefix: Path) -> Iterator[str]:
    """Installers list the folders in .pth files. For a flat layout, setuptools lists packages in a module."""
    for pattern in ("*.pth", "__editable__*_finder.py"):
        with suppress(OSError):
            for file in filter(Path.is_file, sorted(prefix.glob(f"lib/python*/site-packages/{pattern}"))):
                for line in os.fsdecode(file.read_bytes()).splitlines():
                    if file.suffix == ".pth":
                        yield line.rstrip()
                    elif line.startswith("MAPPING"):
                        yield from (str(Path(package).parent) for package in _MAPPED.findall(line))
