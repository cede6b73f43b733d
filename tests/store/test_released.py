"""What a release stored must open, whole, in every later one. Never change the files in `released`.

Each folder there holds a release's database, made against the scripted model in /srv/project, what that
release read from it, and an exported session.
"""

import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from tests.store.make_release import contents
from tests.support import configure, veil_json
from veil.app import open_runtime
from veil.core.tasks import TurnOptions
from veil.testing import ScriptedModel


@pytest.fixture(params=sorted(Path(__file__).with_name("released").iterdir()), ids=lambda path: path.name)
def release(request, home):
    (home / ".veil").mkdir()
    for path in request.param.glob("veil.db*"):
        shutil.copy(path, home / ".veil")
    return request.param


def holds(now, then):
    """A later release may add fields."""
    if isinstance(then, dict):
        return all(key in now and holds(now[key], value) for key, value in then.items())
    if isinstance(then, list):
        return len(now) == len(then) and all(map(holds, now, then))
    return now == then


async def test_everything_reads_as_it_did(release):
    then = json.loads((release / "contents.json").read_text())
    async with open_runtime() as runtime:
        now = await contents(runtime)
        found = await runtime.sessions.search("plum")
    for name, values in now.items():
        assert values and holds(values, then[name]), name
    assert [match.session_id for match in found] == [then["ids"]["conversation"]]


async def test_its_work_goes_on(release, home, project):
    ids = json.loads((release / "contents.json").read_text())["ids"]
    with closing(sqlite3.connect(home / ".veil" / "veil.db")) as database, database:
        database.execute("UPDATE tasks SET request = replace(request, '/srv/project', ?)", [str(project)])
        database.execute("UPDATE sessions SET cwd = ?", [str(project)])
    engines = {"claude": "claude-cli", "codex": "codex-cli", "api": "openai"}
    with ScriptedModel(lambda seen: " ".join(seen.results)) as model:
        configure(providers={name: model.provider(engine) for name, engine in engines.items()})
        async with open_runtime() as runtime:
            assert (await runtime.resume(ids["waiting"], answer="The blue one")).output == "The blue one"
            assert (await runtime.resume(ids["stopped"])).output.strip() == "one"
            async with runtime.session(ids["conversation"]) as session:
                for name in engines:
                    assert "plum" in (await session.run("Go on", TurnOptions(provider=name))).output
                    assert model.requests[-1].texts("user")[0] == "Fix app.py" and model.requests[-1].images


def test_its_export_is_imported(release):
    exported = json.loads((release / "export.json").read_text())
    veil_json("sessions", "delete", exported["session"]["session_id"])
    imported = veil_json("sessions", "import", release / "export.json")
    assert holds(veil_json("sessions", "show", imported["session_id"])["messages"], exported["messages"])


def test_an_export_is_known_by_the_digest_that_the_first_release_gave_it():
    imported = veil_json("sessions", "import", Path(__file__).with_name("released") / "0.1.0/export.json")
    assert imported["origin"] == "export:5ee828e2f407b0d37499a605acbd353e"
