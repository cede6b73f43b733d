import json
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.support import configure


class Fake:
    """The program `acme` on PATH: fake_cli.py."""

    def __init__(self, folder):
        self.folder, self.program = folder, folder / "bin" / "acme"
        self.program.parent.mkdir(parents=True)
        source = Path(__file__).with_name("fake_cli.py").read_text()
        self.program.write_text(
            f"#!{sys.executable} -IS\n{source}".replace('os.environ["FAKE"]', repr(str(folder)))
        )
        self.program.chmod(0o755)

    def play(self, *runs):
        """Each run is a list of steps, or just what to print."""
        steps = [run if isinstance(run, list) else [("out", run)] for run in runs]
        (self.folder / "script.json").write_text(json.dumps(steps))

    def entry(self, **fields):
        return {"type": "cli", "command": "acme", "max_retries": 0} | fields

    def declare(self, *runs, settings=None, **fields):
        self.play(*runs)
        configure(providers={"acme": self.entry(**fields)}, **settings or {})

    def logged(self, name):
        path = self.folder / name
        return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []

    @property
    def runs(self):
        return [SimpleNamespace(**run) for run in self.logged("runs")]


@pytest.fixture
def acme(tmp_path, monkeypatch):
    fake = Fake(tmp_path / "fake")
    monkeypatch.setenv("PATH", str(fake.program.parent), prepend=":")
    return fake
