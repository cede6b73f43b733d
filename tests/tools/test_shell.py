"""bash, with real processes."""

import re
import sys
import tracemalloc
from pathlib import Path

import anyio
import psutil

from tests.tools.calling import Caller, toolbox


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
    assert text.startswith("first\n") and text.endswith("last") and "499,970,011 characters left out" in text
    assert len(text) < 31_000 and peak < 10 << 20


async def test_a_background_child_neither_blocks_nor_survives(call):
    text = await call("bash", command="sleep 600 & echo $! > pid; echo done", timeout=600)
    assert text.startswith("done\n[Its background processes were ended.") and "background: true" in text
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


async def test_progress_bars_leave_their_last_frames(call):
    bar = r"for i in 1 50 100; do printf '\r\033[32m%s %s%%\033[0m\033[K' {} $i; done; echo"
    command = f"{bar.format('a')}; echo warning >&2; {bar.format('b')}"
    assert await call("bash", command=command) == "a 100%\nwarning\nb 100%"


async def test_what_was_cut_is_saved_without_keys_and_fits_the_window(children):
    shown = []
    async with toolbox(children) as box:
        redact = lambda text: text.replace("2501", "[redacted]")  # noqa: E731
        call = Caller(children, box, redact=redact, result_limit=lambda: 2000, progress=shown.append)
        text = await call("bash", command="seq 5000; sleep 0.3")
        assert len(text) <= 2000 and text.endswith("\n5000") and shown[-1].endswith("5000\n")
        last, path, line = re.search(r"(\d+)\n\[.* saved in (\S+) .*offset=(\d+)", text).groups()
        assert int(line) == int(last) + 1
        page = await call("read_file", path=path, offset=2500, limit=2)
        assert page.startswith("2500\t2500\n2501\t[redacted]")
    assert not Path(path).exists()


async def test_a_background_process_is_read_typed_into_and_ends_with_the_session(children):
    told = []
    async with toolbox(children) as box:
        call = Caller(children, box, notify=told.append)
        assert "Process 1 is running" in await call("bash", command=f"{sys.executable} -q", background=True)
        assert "42\n" in await call("process", id=1, input="6 * 7\n", until="42")
        assert "42" not in await call("process", id=1)
        assert "exited with status 3" in await call.error("process", id=1, input="exit(3)\n", wait=30)
        assert "has ended" in await call.error("process", id=1, input="more\n")

        await call("bash", command="until [ -e go ]; do sleep 0.05; done; echo bye", background=True)
        Path("go").touch()
        await box.processes.get(2).ended.wait()
        assert await call("process", id=2) == "bye\n[Process 2 exited with status 0.]"
        assert len(told) == 1 and "process 2" in told[0] and "exited with status 0" in told[0]

        for id in (3, 4):
            await call(
                "bash", command=f"nohup sleep 600 >/dev/null & echo $! > p{id}; echo up", background=True
            )
            while not Path(f"p{id}").exists() or not Path(f"p{id}").read_text():
                await anyio.sleep(0.01)
        assert "was stopped" in await call("process", id=3, stop=True)
        assert (alive("p3"), alive("p4")) == (False, True)
        assert [each.running for each in box.processes.list()] == [False, False, False, True]
        assert "no process 9" in await call.error("process", id=9)
    assert not alive("p4")
