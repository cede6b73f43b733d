"""A folder that shows, by a lock that the kernel drops on death, that its process is alive."""

import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from veil.process.locks import exclusively, is_held
from veil.process.reaper import sweep


@dataclass(frozen=True, slots=True)
class Presence:
    folder: Path
    descriptor: int

    @property
    def id(self) -> str:
        return self.folder.name


@contextmanager
def present(parent: Path) -> Iterator[Presence]:
    """Hold a new folder in `parent`, after removing those that dead processes left there."""
    parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    folder = parent / uuid.uuid4().hex
    with ExitStack() as held:
        with exclusively(parent):  # so that no sweep meets a folder before its lock
            for other in parent.iterdir():
                if not is_held(other):
                    sweep(other)
            folder.mkdir(mode=0o700)
            descriptor = held.enter_context(exclusively(folder))
        held.callback(sweep, folder)
        yield Presence(folder, descriptor)
