"""The benchmarks still drive Veil, and give no figure for a run that skipped its work."""

import sys

import pytest

from benchmarks import batches, clients, drawing, engines, loop
from benchmarks.clients import Client
from benchmarks.figures import Row, interleaved, table
from benchmarks.model import ANSWER, Script, write_files
from benchmarks.room import Invalid, open_room


@pytest.mark.slow
def test_veil_does_the_work_of_a_task_a_batch_and_a_chat():
    assert loop.per_step(clients.veil(api="responses"), 30) > 0
    assert batches.load(clients.veil(concurrency=3), 3, 2).megabytes > 0
    assert drawing.per_chunk("mixed Markdown", 500) > 0


@pytest.mark.slow
def test_every_step_of_a_long_history_reaches_a_small_model():
    assert engines.long_handover("openai", 32_000, 100_000)["s"] > 0


def test_a_file_that_did_not_reach_the_model_whole_voids_the_run():
    with open_room() as room:
        write_files(room.project, 2)
        (room.project / "1.txt").write_bytes((room.project / "1.txt").read_bytes()[:-100])
        with pytest.raises(Invalid, match="0 of 1 conversations held every file"):
            clients.veil().work(room, Script(2))


@pytest.mark.parametrize(
    ("code", "complaint"),
    [(f"print({''.join(ANSWER)!r})", "0 of 0 conversations"), ("exit('broken')", "ended with 1:\nbroken")],
)
def test_a_client_that_asks_nothing_or_fails_has_no_figure(code, complaint):
    client = Client("idler", lambda room, url, tasks: [sys.executable, "-c", code])
    with open_room() as room, pytest.raises(Invalid, match=complaint):
        client.work(room, Script(0))


def test_nothing_of_the_callers_environment_reaches_a_run(monkeypatch, home):
    monkeypatch.setenv("OPENAI_API_KEY", "the-callers-own")
    with open_room() as room:
        seen = room.run(["env"]).output
    assert "the-callers-own" not in seen
    assert f"HOME={home}\n" not in seen
    assert not room.home.exists()


def test_rounds_alternate_their_order():
    turns = iter(range(6))
    assert interleaved({"a": turns.__next__, "b": turns.__next__}, 3) == {"a": [0, 3, 4], "b": [1, 2, 5]}


def test_the_table_says_which_targets_are_missed():
    rows = [Row("Start", "s", veil, "pi", 2, target) for veil, target in [(3, 1.5), (3.1, 1.5), (9, None)]]
    assert table(rows).splitlines()[2:] == [
        "| Start   | 3.00 s | pi: 2.00 s | 1.50  | 1.5, met    |",
        "| Start   | 3.10 s | pi: 2.00 s | 1.55  | 1.5, MISSED |",
        "| Start   | 9.00 s | pi: 2.00 s | 4.50  |             |",
    ]
