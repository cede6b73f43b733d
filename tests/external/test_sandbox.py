"""bash inside the real bubblewrap, on files and sockets that each test makes."""

import socket
import tempfile
from pathlib import Path

import pytest

from tests.runtime.steps import run
from tests.support import configure, veil
from tests.tools.calling import Caller, toolbox, write
from veil.core.errors import SettingsError
from veil.core.tools import Confinement
from veil.settings.loading import load
from veil.testing import Call, Fail
from veil.tools import sandbox


@pytest.fixture
def outside():
    """A folder that the sandbox can see, which it cannot in /tmp."""
    with tempfile.TemporaryDirectory(dir="/var/tmp") as name:
        yield Path(name)


async def test_only_the_workspace_can_be_written(children, project, outside):
    sandbox.require()
    write({outside / "theirs": "old"})
    Path("link").symlink_to(outside / "theirs")
    call = Caller(children, confinement=Confinement((project,), network=False))
    assert (
        await call("bash", command="echo a > mine && echo b > $TMPDIR/t && cat mine /tmp/t link")
        == "a\nb\nold"
    )
    for target in (outside / "new", "link"):
        assert "Read-only" in await call.error("bash", command=f"echo new > {target}")
    assert "CapEff:\t0000000000000000" in await call("bash", command="cat /proc/self/status")
    assert Path("mine").exists() and [path.read_text() for path in outside.iterdir()] == ["old"]


async def test_read_only(children):
    write({"a": "text"})
    call = Caller(children, confinement=Confinement((), network=False))
    assert await call("bash", command="cat a") == "text"
    assert "Read-only" in await call.error("bash", command="rm a")


async def test_protected_and_masked_paths(children, project):
    write({".git/hooks/pre-commit": "safe", "conf/.env": "secret", "keys/id": "secret"})
    protected, masked = (".git/hooks", ".veil"), ("conf/.env", "keys", "keys/id", "absent")
    confinement = Confinement(
        (project,),
        False,
        tuple(project / name for name in protected),
        tuple(project / name for name in masked),
    )
    call = Caller(children, confinement=confinement)
    for command in (
        "echo x > .git/hooks/pre-commit",
        "mv .git old",
        "mkdir -p .veil && echo {} > .veil/settings.json",
        "grep -r secret .",
        "mv conf other",
    ):
        await call.error("bash", command=command)
    await call("bash", command="touch .git/index conf/new")
    assert Path(".git/hooks/pre-commit").read_text() == "safe" and not Path(".veil/settings.json").exists()


@pytest.mark.parametrize("network", [False, True])
async def test_the_network_is_optional(children, project, network):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        call = Caller(children, confinement=Confinement((project,), network))
        output = await call.output("bash", command=f"echo > /dev/tcp/127.0.0.1/{listener.getsockname()[1]}")
    assert output.is_error != network, output.text


async def test_a_timeout_ends_a_confined_command(children, project):
    call = Caller(children, confinement=Confinement((project,), network=False))
    assert "Stopped after" in await call.error("bash", command="sleep 600 & wait", timeout=0.3)


async def test_without_a_working_sandbox_nothing_runs(children, project, monkeypatch):
    call = Caller(children, confinement=Confinement((project,), network=False))
    monkeypatch.setattr(sandbox, "_FOLDERS", str(project))
    with pytest.raises(SettingsError, match="not installed"):
        sandbox.require()
    write({"bwrap": "#!/bin/sh\necho no namespaces >&2; exit 1"})
    Path("bwrap").chmod(0o755)
    assert "cannot start: no namespaces" in await call.error("bash", command="touch marker")
    assert not Path("marker").exists()


async def test_a_sessions_commands_reach_its_server_and_nothing_outside(children, project):
    write({"page": "served"})
    with socket.create_server(("127.0.0.1", 0)) as theirs:
        port = theirs.getsockname()[1]
        async with toolbox(children) as box:
            call = Caller(children, box, confinement=Confinement((project,), network=False))
            await call("bash", command="sleep 0.5; python3 -m http.server -b 127.0.0.1 8000", background=True)
            await call("process", id=1, until="Serving")
            fetch = r"exec 3<>/dev/tcp/127.0.0.1/{} && printf 'GET /page HTTP/1.0\r\n\r\n' >&3 && cat <&3"
            assert (await call("bash", command=fetch.format(8000))).endswith("served")
            assert "refused" in await call.error("bash", command=fetch.format(port))
            assert "Read-only" in await call.error("bash", command="touch /var/tmp/from-the-sandbox")
            assert "background: true" in await call("bash", command="nohup sleep 600 &")


def test_init_offers_it_and_turns_it_on(project):
    (project / ".veil").mkdir()
    configure(providers={"a": {"type": "openai", "base_url": "http://127.0.0.1:9/v1", "model": "m"}})
    assert "`veil init --sandbox` turns it on" in veil("init").stderr
    assert "settings.local.json" in veil("init", "--sandbox").stdout
    assert load(project).settings.sandbox.mode == "workspace"
    assert "--sandbox" not in veil("init").stderr


async def test_a_confined_server_outlasts_a_failover(chain):
    serve = Call("bash", command="python3 -m http.server 8000 --bind 127.0.0.1", background=True)
    _, second = chain(
        [serve, Call("process", id=1, until="Serving HTTP"), Fail.usage_limit()],
        [Call("bash", command="curl -sI 127.0.0.1:8000"), "Up."],
        mode="default",
        sandbox={"mode": "workspace"},
    )
    task, _ = await run()
    assert not task.denied and "200 OK" in second.requests[-1].results[-1]


async def test_a_check_is_confined_and_a_racer_finds_no_copy_of_a_secret(chain, outside, monkeypatch):
    for variable in "home", "project":
        (outside / variable).mkdir()
    monkeypatch.setenv("HOME", str(outside / "home"))
    monkeypatch.chdir(outside / "project")
    write(
        {"secret": "hunter2", "look": "cat ../*/secret ../../../secret; ls ~/.veil/snapshots/*; touch mine"}
    )
    script = [Call("bash", command="sh look"), "Done."]
    models = chain(
        script, script, sandbox={"mode": "workspace"}, permissions={"deny": ["read_file(./secret)"]}
    )
    task, _ = await run(race=("a", "b"), verify=f"! touch {outside}/escaped && test -e mine")
    assert task.verified and Path("mine").exists() and not (outside / "escaped").exists()
    seen = [result for model in models for request in model.requests for result in request.results]
    assert seen and not any("hunter2" in result or "objects" in result for result in seen)
