"""`runtime_artifact` fails closed."""

import hashlib
import os

import pytest

from tests.anycli.support import ask, failure, opened
from veil.core.errors import EngineError
from veil_engines.cli.artifact import digest


async def test_a_program_is_verified_before_every_run(acme):
    acme.declare("ok", runtimeArtifact={"sha256": hashlib.sha256(acme.program.read_bytes()).hexdigest()})
    async with opened() as session:
        assert (await session.run("one")).output == "ok"
        acme.program.write_text(acme.program.read_text() + "\n")
        assert "has the hash" in failure(await session.run("two")).message
    assert len(acme.runs) == 1


async def test_the_command_must_lie_in_the_tree(acme, project):
    (project / "tree").mkdir()
    acme.declare("ok", runtime_artifact={"path": "tree", "sha256": digest(project / "tree")})
    assert "leads outside" in failure(await ask()).message
    (project / "link").symlink_to(acme.program)
    tree = acme.program.parent
    acme.declare("ok", command="./link", runtime_artifact={"path": str(tree), "sha256": digest(tree)})
    assert (await ask()).output == "ok"


def test_every_change_to_a_tree_shows(project):
    (project / "lib").mkdir()
    file, link = project / "lib/a.js", project / "main"
    changes = [
        lambda: file.write_text("a"),
        lambda: file.write_text("b"),
        lambda: file.chmod(0o755),
        lambda: link.symlink_to("lib/a.js"),
        lambda: (link.unlink(), link.symlink_to("lib")),
        lambda: file.rename(project / "lib/b.js"),
        (project / ".hidden").touch,
    ]
    assert len({(change(), digest(project))[1] for change in changes}) == len(changes)


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda path: path.symlink_to("../home"), "leads outside"),
        (lambda path: path.symlink_to("../not-yet"), "leads outside"),
        (os.mkfifo, "no regular file"),
        (lambda path: path.parent.rmdir(), "cannot be read"),
    ],
)
def test_what_cannot_be_pinned(project, make, words):
    make(project / "entry")
    with pytest.raises(EngineError, match=words):
        digest(project)
