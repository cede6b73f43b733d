"""bash, with real processes."""

import tracemalloc
from pathlib import Path

import anyio
import psutil

from tests.tools.calling import Caller


def alive(pid_file):
    try:
        return psutil.Process(int(Path(pid_file).read_text())).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


async def test_output_status_and_surroundings(children, project, monkeypatch):
    call = Caller(children)
    monkeypatch.setenv("ONLY_IN_VEIL", "key")
    assert await call("bash", command="pwd; cat; echo ${ONLY_IN_VEIL-unset} >&2") == f"{project}\nunset"
    assert await call.error("bash", command="echo out; exit 3") == "out\n[Exit status 3]"
    assert await call.error("bash", command="kill -9 $$") == "[Killed by signal 9]"
    assert await call("bash", command="true") == "[No output]"
    assert "write_file" in await call.error("bash", command="#" * 3_000_000)
    assert "could not start" in await call.error("bash", command="echo \0")


async def test_bad_bytes_are_replaced_and_a_split_character_is_intact(call):
    assert await call("bash", command=r"printf '\377 \303'; sleep 0.05; printf '\251'") == "\ufffd é"
    text = await call("bash", command="printf x; printf '€%.0s' {1..20000}; printf y")
    assert "\ufffd" not in text and text.startswith("x€") and text.endswith("€y")


async def test_500_mb_of_output_takes_little_memory(call):
    tracemalloc.start()
    text = await call("bash", command="echo first; head -c 500000000 /dev/zero; echo last")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert text.startswith("first\n") and text.endswith("last") and "499,970,011 bytes left out" in text
    assert len(text) < 31_000 and peak < 10 << 20


async def test_a_background_child_neither_blocks_nor_survives(call):
    text = await call("bash", command="sleep 600 & echo $! > pid; echo done", timeout=600)
    assert text == "done\n[Its background processes were ended.]"
    assert not alive("pid")


async def test_a_timeout_keeps_the_output_and_ends_even_an_endless_writer(call):
    text = await call.error("bash", command="echo $$ > pid; echo begun; exec yes", timeout=0.5)
    assert text.startswith("begun\ny\n") and "Stopped after 0.5 seconds" in text
    assert not alive("pid")


async def test_cancelling_leaves_no_process_and_no_descriptor(call):
    await call("bash", command="true")
    descriptors = psutil.Process().num_fds()
    async with anyio.create_task_group() as group:
        group.start_soon(lambda: call("bash", command="sleep 600 & echo $! > p; mv p pid; wait"))
        while not Path("pid").exists():
            await anyio.sleep(0.01)
        group.cancel_scope.cancel()
    assert not alive("pid")
    assert psutil.Process().num_fds() <= descriptors
