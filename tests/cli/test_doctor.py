"""`veil doctor`'s hand-overs, on the real binaries."""

import json
import re
import sys

import pytest

from veil.settings import programs
from veil.testing import Call, Fail
from veil_engines.codex import binary


def handovers(findings):
    return [(found["level"], found["text"]) for found in findings if found["topic"] == "handover"]


def wrapper(path, text):
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return str(path)


@pytest.mark.parametrize("engine", ["claude-cli", "codex-cli"])
@pytest.mark.slow
def test_a_binary_that_passes_is_remembered_and_no_model_of_the_users_is_asked(chain, cli, project, engine):
    (model,) = chain([], engines=[engine])
    for words in "took over a turn", "before":
        ((level, text),) = handovers(cli("doctor", "--json").json["providers"]["a"])
        assert level == "ok" and words in text
    assert not model.requests and not list(project.iterdir())
    assert cli("sessions", "list", "--json").json == cli("usage", "--json").json == []


def test_a_binary_that_has_drifted_is_an_error_that_says_what_to_install(chain, cli, tmp_path):
    # As if a release had renamed the method that starts a turn.
    rename = (
        "import sys\nfor line in sys.stdin: print(line.replace('turn/start', 'turn/go'), end='', flush=1)"
    )
    drifted = f'[ "$1" = app-server ] || exec {binary.find()} "$@"\n'
    drifted += f'{sys.executable} -c "{rename}" | {binary.find()} "$@"'
    chain([], engines=["codex-cli"], a={"path": wrapper(tmp_path / "codex", drifted)})
    ((level, text),) = handovers(cli("doctor", "--json", status=1).json["providers"]["a"])
    assert level == "error" and "turn/go" in text and "`codex` extra" in text


def test_a_shim_that_needs_the_users_home_is_not_blamed(chain, cli, home, tmp_path):
    (home / "claude").symlink_to(programs.claude())
    shim = wrapper(tmp_path / "shim", 'exec "$HOME/claude" "$@"')
    chain([], engines=["claude-cli"], a={"path": shim})
    ((level, text),) = handovers(cli("doctor", "--json").json["providers"]["a"])
    assert level == "warning" and "shim" in text


def obedient(seen):
    codes = re.findall(r"veil-\w{6}", json.dumps(seen.texts("result")))
    return codes[0] if codes else Call("probe_code")


def test_live_hands_a_turn_along_the_chain_and_says_first_that_it_spends(chain, cli):
    a, b, c = chain(obedient, obedient, obedient, mode="default")
    done = cli("doctor", "--live", "--json")
    assert done.err.startswith("This spends tokens")
    assert handovers(done.json["setup"]) == [
        ("ok", "b finished a turn that a began."),
        ("ok", "c finished a turn that b began."),
    ]
    assert [len(model.requests) for model in (a, b, c)] == [1, 2, 1]
    assert cli("sessions", "list", "--json").json == []
    assert sum(row["steps"] for row in cli("usage", "--json").json) == 4

    c.reply = lambda seen: Fail(401, message="bad key")
    assert re.search("c did not finish what b began: .*bad key", cli("doctor", "--live", status=1).out)
