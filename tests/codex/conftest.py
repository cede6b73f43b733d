"""The real `codex` binary, driven through the real runtime, against a scripted model."""

import os
import subprocess
import sys
from contextlib import asynccontextmanager

import pytest

from tests.support import configure, descendants
from veil.core.engine import Site
from veil.settings.providers import CodexProvider
from veil.testing import ScriptedModel, script
from veil_engines.codex import binary
from veil_engines.codex.engine import CodexEngine


def codex(*args, input=""):
    """Run the program itself, as its user would."""
    program = binary.find(os.environ.get("PYTEST_CODEX"))
    return subprocess.run([program, *args], input=input, text=True, capture_output=True, timeout=120)


def app_servers():
    """npm's Codex is the child of a launcher."""
    return descendants("codex")


@pytest.fixture
def model():
    with ScriptedModel(script()) as model:
        yield model
    assert model.flaws == []


@pytest.fixture
def codex_home(home):
    (home / ".codex").mkdir()
    return home / ".codex"


@pytest.fixture
def chat(model):
    """Opens a session in a fresh runtime whose one provider is Codex."""
    from veil.app import open_runtime

    @asynccontextmanager
    async def chat(id=None, *, mode="bypassPermissions", provider=None, tools=(), agent=None, **settings):
        configure(mode, providers={"codex": model.provider("codex-cli", **provider or {})}, **settings)
        async with open_runtime(tools=tools) as runtime, runtime.session(id, agent=agent) as session:
            yield session

    return chat


@pytest.fixture
def engine(children, project):
    def engine(**settings):
        settings.setdefault("path", os.environ.get("PYTEST_CODEX"))
        return CodexEngine(CodexProvider(**settings), Site("codex", project, children))

    return engine


@pytest.fixture
def wrapper(tmp_path):
    """Makes a program that runs some Python, which may change `args`, and then becomes the real Codex."""

    def wrapper(code):
        path, real = tmp_path / "codex-wrapper", str(binary.find(os.environ.get("PYTEST_CODEX")))
        path.write_text(
            f"#!{sys.executable} -S\nimport os, sys\nargs = sys.argv[1:]\n"
            f"if args[0] == 'app-server':\n    {code}\nos.execv({real!r}, [{real!r}, *args])\n"
        )
        path.chmod(0o755)
        return str(path)

    return wrapper
