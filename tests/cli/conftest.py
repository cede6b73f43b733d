"""The command line run in this process, which costs a tenth of a subprocess, and a scripted model for it."""

import io
import json
from dataclasses import dataclass

import pytest

from tests.settings.conftest import nothing_listens  # noqa: F401
from tests.support import configure
from veil.cli.main import execute
from veil.testing import ScriptedModel


@dataclass
class Done:
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture
def cli(capsys, monkeypatch):
    def cli(*args, status=0, stdin=b""):
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        done = Done(execute(list(map(str, args))), *capsys.readouterr())
        assert done.status == status, done
        return done

    return cli


@pytest.fixture
def model():
    """The provider `a`. It echoes the prompt until it is given another reply."""
    with ScriptedModel(lambda seen: f"You said: {seen.prompt}") as model:
        configure(providers={"a": model.provider(prices={"input": 1, "output": 2})})
        yield model
