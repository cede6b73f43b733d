"""Times snapshots of the working folder, and `git status` in it, each after the same edit. Prints JSON."""

import json
import subprocess
import sys
import time
from pathlib import Path
from statistics import median

import anyio

from veil.process.children import Children
from veil.process.presence import present
from veil.runtime.workspace.snapshots import Folder
from veil.settings.loading import load


def git(*arguments: str) -> float:
    began = time.perf_counter()
    subprocess.run(["git", *arguments], check=True, capture_output=True)
    return time.perf_counter() - began


async def main(count: int, rounds: int) -> None:
    for number in range(count):
        path = Path(f"package{number // 500}/module{number // 20}/file{number}.py")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("".join(f"value_{line} = {number * line}\n" for line in range(1, 200)))
    Path(".gitignore").write_text("*.pyc\nbuild/\n*.log\n")
    await anyio.sleep(1.2)  # git reads every file again that is as new as its index
    git("init")
    adding = git("add", "-A")
    git("-c", "user.name=b", "-c", "user.email=b@example.com", "-c", "gc.auto=0", "commit", "-qm", "First")
    with present(Path.home() / "run") as presence:
        folder = Folder.of(children := Children(presence), load(Path.cwd()))

        async def snapshot() -> tuple[float, str]:
            began = time.perf_counter()
            async with folder.repository.locked():
                tree = (await folder.snapshot()).tree
            return time.perf_counter() - began, tree

        first, tree = await snapshot()
        assert tree == subprocess.check_output(["git", "rev-parse", "HEAD^{tree}"], text=True).strip()
        same = [((await snapshot())[0], git("--no-optional-locks", "status")) for _ in range(5 * rounds)]
        edited = []
        for number in range(5 * rounds):
            for name in ("package0/module0/file0.py", "package0/module0/file1.py", f"new{number}.py"):
                Path(name).write_text(f"edit = {number}\n")
            seconds, changed = await snapshot()
            assert changed != tree
            tree = changed
            edited.append((seconds, git("--no-optional-locks", "status")))
        children.close()
    figures = {"same": same, "edited": edited, "first": [(first, adding)]}
    print(json.dumps({name: list(map(median, zip(*pairs, strict=True))) for name, pairs in figures.items()}))


anyio.run(main, int(sys.argv[1]), int(sys.argv[2]))
