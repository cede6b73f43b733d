"""A batch outlives usage limits and two SIGKILLs, and no tool runs twice."""

import pytest

from tests.queue.drill import COMMAND, Drill
from tests.queue.support import lines_of
from tests.support import configure, veil, wait_for
from veil.testing import ScriptedModel


@pytest.mark.timeout(900)
@pytest.mark.slow
def test_the_same_command_finishes_a_batch_that_was_killed_twice(start):
    drill = Drill()
    with ScriptedModel(drill, record=False) as model:
        configure(providers=drill.providers(model))
        first, second = sorted(drill.holds)
        for hold in first, second:
            drill.held.clear()
            drill.holds = {hold, second}  # or the second could finish before the first kill
            process = start(*COMMAND, "--output", "out.jsonl")
            wait_for(lambda: hold in drill.held or process.poll() is not None, 400)  # noqa: B023
            assert process.poll() is None, process.log.read_text()
            process.kill()
            process.wait()
            written = [line["input"]["N"] for line in lines_of("out.jsonl")]
            assert written == [str(n) for n in range(len(written))]
        drill.released.set()
        assert veil(*COMMAND, "--output", "out.jsonl").returncode == 0
        drill.check("out.jsonl")
        assert not model.flaws
