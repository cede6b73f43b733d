"""Every test runs with an empty environment, a throwaway HOME and a project folder of its own."""

import os
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from tests.support import configure
from veil.process.children import Children
from veil.process.presence import present
from veil.testing import ScriptedModel, script

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def anyio_backend():
    return "asyncio"


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """The throwaway HOME. Veil's own folder is `.veil` in it."""
    for name in [name for name in os.environ if not name.startswith("PYTEST_")]:
        monkeypatch.delenv(name)
    for variable, name in {"HOME": "home", "TMPDIR": "tmp"}.items():
        (tmp_path / name).mkdir()
        monkeypatch.setenv(variable, str(tmp_path / name))
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:/usr/local/bin:{os.defpath}")
    monkeypatch.setenv("LANG", "C.UTF-8")
    return tmp_path / "home"


@pytest.fixture(autouse=True)
def other_binaries(monkeypatch):
    """With PYTEST_CODEX or PYTEST_CLAUDE set to a path, scripted providers use that binary."""
    paths = {"codex-cli": os.environ.get("PYTEST_CODEX"), "claude-cli": os.environ.get("PYTEST_CLAUDE")}
    usual = ScriptedModel.provider

    def provider(self, engine="openai", **overrides):
        return usual(self, engine, **({"path": paths[engine]} if paths.get(engine) else {}) | overrides)

    if any(paths.values()):
        monkeypatch.setattr(ScriptedModel, "provider", provider)


@pytest.fixture(autouse=True)
def unknown_servers(monkeypatch):
    """Ports are reused, so an earlier test's server would pass for this one's. Nor is a slow one given up."""
    monkeypatch.setattr("veil_engines.openai.discovery._found", {})
    monkeypatch.setattr("veil_engines.openai.discovery._PATIENCE_SECONDS", 60)


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    """The working folder."""
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    return tmp_path / "project"


@pytest.fixture
def children(tmp_path):
    with present(tmp_path / "run") as presence:
        children = Children(presence)
        yield children
        children.close()


@pytest.fixture
def chain():
    """`a, b = chain(replies, replies)` serves one scripted model each, as the providers a, b and so on.

    `replies` is a list or a function. `engines` gives their types, and `a={...}` more of a's settings.
    """
    with ExitStack() as stack:

        def serve(*scripts, engines=(), mode="bypassPermissions", **settings):
            models, providers = [], {}
            for index, replies in enumerate(scripts):
                name, engine = "abcd"[index], engines[index] if engines else "openai"
                models.append(
                    stack.enter_context(ScriptedModel(replies if callable(replies) else script(*replies)))
                )
                providers[name] = models[-1].provider(engine, **settings.pop(name, {}))
            configure(mode, providers=providers, **settings)
            return models

        yield serve
