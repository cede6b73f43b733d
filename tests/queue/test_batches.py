"""Running batches."""

import json
import signal
import sqlite3
import threading
from base64 import b64decode, b64encode
from contextlib import closing
from io import BytesIO
from pathlib import Path

import pytest
from PIL import Image as pillow

from tests.queue.support import git, lines_of
from tests.support import configure, veil, veil_json, wait_for
from veil.app import open_runtime
from veil.core.batches import BatchOrder, Item
from veil.core.encoding import dumps
from veil.core.errors import UsageError
from veil.core.messages import Image
from veil.core.sessions import derived_id
from veil.core.tasks import TurnOptions
from veil.testing import Call, Fail, ScriptedModel


async def run(runtime, prompts, **order):
    batch = await runtime.batches.start(
        BatchOrder(title="t", key="k", **order), [Item(p, p) for p in prompts]
    )
    async with runtime.batches.running(batch.batch_id):
        return [line async for line in runtime.batches.results(batch.batch_id)]


def outcomes(lines):
    return [line["output"] or line["status"] for line in lines]


async def test_an_item_whose_end_the_queue_could_not_store_gives_its_place_back(home, monkeypatch):
    """As on a disk that is full for a moment."""
    monkeypatch.setattr("veil.runtime.queue.worker._ROUND_SECONDS", 0.05)

    def reply(seen):
        with closing(sqlite3.connect(home / ".veil" / "veil.db.queue", timeout=60)) as queue:
            queue.execute("""
                CREATE TRIGGER IF NOT EXISTS no_room BEFORE UPDATE ON workflow_status
                WHEN NEW.status IN ('SUCCESS', 'ERROR') AND OLD.owner_xid IN (SELECT * FROM first_owners)
                BEGIN SELECT RAISE(ABORT, 'database or disk is full'); END
            """)
            queue.execute("CREATE TABLE IF NOT EXISTS first_owners AS SELECT owner_xid FROM workflow_status")
        return seen.prompt.upper()

    with ScriptedModel(reply) as model:
        configure(providers={"api": model.provider()})
        async with open_runtime() as runtime:
            assert outcomes(await run(runtime, "ab", concurrency=1)) == ["A", "B"]
    assert len(model.requests) == 2


async def test_only_what_is_new_or_asked_for_is_paid_for_again():
    broken = {"b"}
    with ScriptedModel(lambda seen: Fail(400) if seen.prompt in broken else seen.prompt.upper()) as model:
        configure(providers={"api": model.provider()})
        async with open_runtime() as runtime:
            first = await run(runtime, "aba")
            assert outcomes(first) == ["A", "failed", "A"]
            assert len({line["session_id"] for line in first}) == 3
            broken.clear()
            assert await run(runtime, "aba") == first
            assert len(model.requests) == 3
            edited = await run(runtime, "cab", retry_failed=True)
            assert outcomes(edited) == ["C", "A", "B"]
            assert sorted(seen.prompt for seen in model.requests[3:]) == ["b", "c"]
            assert model.requests[-1].texts("user") in (["b"], ["c"])
            assert outcomes(await run(runtime, "cab", fresh=True)) == ["C", "A", "B"]
            assert len(model.requests) == 8
            assert [(b.total, b.counts) for b in await runtime.batches.list()] == [(3, {"completed": 3})] * 2


async def test_concurrency_is_reached_and_never_passed():
    together, lock, busy, peaks = threading.Barrier(3), threading.Lock(), [], []

    def reply(seen):
        with lock:
            busy.append(seen)
            peaks.append(len(busy))
        together.wait(60)
        with lock:
            busy.remove(seen)
        return seen.prompt

    with ScriptedModel(reply) as model:
        configure(providers={"api": model.provider()})
        async with open_runtime() as runtime:
            assert outcomes(await run(runtime, "abcdefghi", concurrency=3)) == list("abcdefghi")
    assert max(peaks) == 3


async def test_a_batch_can_be_read_in_pages_and_cancelled():
    with ScriptedModel(lambda seen: "ok") as model:
        configure(providers={"api": model.provider()})
        async with open_runtime() as runtime:
            items = [Item(str(n), {"n": n}) for n in range(250)]
            id = (await runtime.batches.start(BatchOrder(title="t"), items)).batch_id
            page = await runtime.batches.items(id[:6], 2, 248)
            assert [(line["input"]["n"], line["status"]) for line in page] == [
                (248, "queued"),
                (249, "queued"),
            ]
            assert [line async for line in runtime.batches.results(id, wait=False)] == []
            assert (await runtime.batches.cancel(id)).counts == {"cancelled": 250}
    assert not model.requests


async def test_one_items_rate_limit_moves_the_others_along_the_chain():
    with ScriptedModel(lambda seen: Fail(429, retry_after=600)) as a, ScriptedModel(lambda seen: "ok") as b:
        configure(providers={"a": a.provider(max_concurrency=1), "b": b.provider()})
        async with open_runtime() as runtime:
            assert [line["provider"] for line in await run(runtime, "abcdef")] == ["b"] * 6
    assert len(a.requests) == 1


async def test_a_budget_covers_the_batch_and_raising_it_goes_on():
    def reply(seen):
        return Call("list_dir") if seen.prompt == "loop" or not seen.results else "done"

    with ScriptedModel(reply) as model:
        configure(providers={"api": model.provider()})
        async with open_runtime() as runtime:
            order = {"concurrency": 1, "options": TurnOptions(max_steps=2)}
            lines = await run(runtime, ["loop", "a", "b", "c"], max_steps=5, **order)
            assert outcomes(lines) == ["limit", "done", "limit", "limit"]
            assert len(model.requests) == 5
            lines = await run(runtime, ["loop", "a", "b", "c"], max_steps=50, **order)
            assert outcomes(lines) == ["limit", "done", "done", "done"]
            assert len(model.requests) == 8


async def test_each_item_works_in_a_worktree_under_the_projects_own_settings(project, monkeypatch):
    def reply(seen):
        calls = [
            Call("write_file", path="made.txt", content=seen.prompt),
            Call("write_file", path="locked/x", content="x"),
            Call("memory_write", scope="shared", content=f"from {seen.prompt}"),
        ]
        assert "Untracked role" in seen.system
        return "done" if seen.results else calls

    with ScriptedModel(reply) as model:
        configure("default", providers={"api": model.provider()})
        async with open_runtime() as runtime:
            with pytest.raises(UsageError, match="git repository"):
                await run(runtime, "a", worktree=True)
        app = project / "app"
        (app / ".veil/agents/mine").mkdir(parents=True)
        (app / "kept.txt").write_text("kept")
        git("init"), git("add", "."), git("commit", "-m", "First")
        (app / ".veil/agents/mine/AGENT.md").write_text("Untracked role")
        rules = {"mode": "acceptEdits", "deny": ["write_file(./locked/**)"]}
        (app / ".veil/settings.local.json").write_text(json.dumps({"permissions": rules}))
        monkeypatch.chdir(app)
        assert veil("trust").returncode == 0
        async with open_runtime() as runtime:
            lines = await run(runtime, "ab", worktree=True, agent="mine")
        alone = veil_json("task", "c", "--worktree", "--agent", "mine")
    for prompt, line in zip("abc", [*lines, alone], strict=True):
        folder = Path(line["worktree"], "app")
        assert (folder / "made.txt").read_text() == prompt
        assert (folder / "kept.txt").exists()
        assert not (folder / "locked").exists()
        assert git("branch", "--show-current", cwd=folder).strip() == line["branch"]
        assert f"from {prompt}" in (app / ".veil/memory/MEMORY.md").read_text()
    assert not (app / "made.txt").exists()
    assert "worktrees" not in git("status", "--porcelain", "--untracked-files=all")


async def test_a_worktree_that_was_half_made_is_made_again():
    Path("kept.txt").write_text("kept")
    git("init"), git("add", "."), git("commit", "-m", "First")
    with ScriptedModel(lambda seen: "done") as model:
        configure(providers={"api": model.provider()})
        async with open_runtime() as runtime:
            place = await runtime.pool.new_worktree()
            folder = Path(place.cwd)
            git("worktree", "add", "--lock", "--no-checkout", "-b", f"veil/{folder.name}", str(folder))
            folder.with_suffix(".making").touch()
            async with runtime.session(place=place):
                assert (folder / "kept.txt").read_text() == "kept"


@pytest.mark.slow
def test_the_command_pauses_at_ctrl_c_and_tells_of_failures(start):
    asked, hold = threading.Event(), threading.Event()

    def reply(seen):
        if seen.prompt == "slow" and not asked.is_set():
            asked.set()
            hold.wait(60)
        return Fail(400, message="no good") if seen.prompt == "bad" else "\x1b[2J" + seen.prompt

    Path("in.txt").write_text("first\nslow\nbad\n")
    with ScriptedModel(reply) as model:
        configure(providers={"api": model.provider()})
        process = start("task", "--batch", "in.txt", "--concurrency", "1")
        wait_for(asked.is_set)
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 130
        assert "same command" in process.log.read_text()
        hold.set()
        done = veil("task", "--batch", "in.txt")
    assert done.returncode == 1
    lines = [json.loads(line) for line in done.stdout.splitlines()]
    assert [(line["input"], line["status"]) for line in lines] == [
        ("first", "completed"),
        ("slow", "completed"),
        ("bad", "failed"),
    ]
    assert [seen.prompt for seen in model.requests].count("first") == 1
    assert "Item 3" in done.stderr
    assert "dbos" not in done.stderr.lower()


def test_a_bad_row_stops_the_batch_before_any_token_is_spent():
    Path("in.jsonl").write_text('{"prompt": "a"}\n{oops\n')
    Path("out.jsonl").write_text("earlier")
    with ScriptedModel(lambda seen: "done") as model:
        configure(providers={"api": model.provider()})
        done = veil("task", "--batch", "in.jsonl", "--output", "out.jsonl")
    assert (done.returncode, model.requests, Path("out.jsonl").read_text()) == (2, [], "earlier")
    assert "in.jsonl, line 2" in done.stderr


def test_a_background_batch_writes_its_output(start):
    with ScriptedModel(lambda seen: seen.prompt.upper()) as model:
        configure(providers={"api": model.provider()})
        batch = veil_json("task", "--batch", "-", "--background", "--output", "out.jsonl", input="a\nb\n")
        assert batch["total"] == 2
        wait_for(lambda: len(lines_of("out.jsonl")) == 2)
    assert outcomes(lines_of("out.jsonl")) == ["A", "B"]


@pytest.mark.slow
def test_workers_pause_at_a_limit_and_a_resume_fills_the_output(start):
    spent = True
    with ScriptedModel(lambda seen: Fail.usage_limit() if spent and seen.prompt != "a" else "ok") as model:
        configure(providers={"api": model.provider()})
        Path("rows.txt").write_text("\n".join("abcdefghijkl"))
        flags = "--batch", "rows.txt", "--output", "out.jsonl", "--concurrency", 2, "--background"
        batch_id = veil_json("task", *flags)["batch_id"]
        followed = veil("batches", "results", batch_id)
        assert followed.returncode == 3 and f"veil batches resume {batch_id}" in followed.stderr
        assert len(model.requests) <= 4
        spent = False
        resumed = veil("batches", "resume", batch_id, "--json")
        assert json.loads(resumed.stdout)["paused"] is False and "in the background" in resumed.stderr
        wait_for(lambda: Path("out.jsonl").read_text().count("\n") == 12)
    assert {line["status"] for line in lines_of("out.jsonl")} == {"completed"}


def test_a_batch_is_known_by_its_image_and_not_by_the_scaled_copy(project):
    pillow.new("L", (2560, 20)).save("wide.png")
    given = Image("image/png", b64encode(Path("wide.png").read_bytes()).decode())
    Path("items.txt").write_text("a\n")
    with ScriptedModel(lambda seen: "Seen.") as model:
        configure(providers={"api": model.provider()})
        assert veil("task", "--batch", "items.txt", "--image", "wide.png").returncode == 0
    shape = dumps([False, None, [given]])  # as 0.1.0 has it
    with closing(sqlite3.connect(Path.home() / ".veil/veil.db")) as database:
        ((key,),) = database.execute("SELECT key FROM batches")
        (body,) = database.execute("SELECT body FROM messages ORDER BY seq").fetchone()
    assert key == derived_id(f"{project}/items.txt\n-", project, "default", shape)
    assert pillow.open(BytesIO(b64decode(json.loads(body)["parts"][-1]["data"]))).width == 2000
