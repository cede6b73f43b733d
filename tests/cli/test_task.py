"""`veil task`: its output, its inputs and its exit statuses."""

import json

import pytest

from tests.cli.samples import PNG
from tests.support import configure, veil, veil_json
from veil.testing import ENGINES, Call, End, Fail, ScriptedModel, script


@pytest.mark.parametrize("engine", ENGINES)
def test_a_task_reads_edits_and_tests_a_project_and_is_continued(engine, project, cli):
    (project / "calc.py").write_text("def add(a, b):\n    return a - b\n")
    (project / "check.py").write_text("from calc import add\nassert add(2, 3) == 5\nprint('all pass')\n")
    edit = Call("edit_file", path="calc.py", old_string="    return a - b", new_string="    return a + b")
    steps = Call("read_file", path="calc.py"), edit, Call("bash", command="python check.py")
    with ScriptedModel(script(*steps, "Fixed.", "A sign.")) as model:
        configure(providers={"a": model.provider(engine)})
        done = veil("task", "Fix add")
        assert (done.returncode, done.stdout) == (0, "Fixed.\n")
        assert "edit_file(calc.py)  +1 -1" in done.stderr
        assert "bash(python check.py)  all pass" in done.stderr
        session = done.stderr.split()[-1]
        task = veil_json("task", "What was it?", "--session", session)
    assert (project / "calc.py").read_text() == "def add(a, b):\n    return a + b\n"
    assert (task["session_id"], task["output"], task["provider"]) == (session, "A sign.", "a")
    last = model.requests[-1]
    assert "Fix add" in last
    assert "all pass" in last.results[-1]
    assert cli("tasks", "show", task["task_id"], "--json").json == task
    shown = cli("sessions", "show", session, "--json").json
    assert (shown["external_session_id"] is None) == (engine == "openai")


def test_with_no_terminal_an_approval_is_denied_and_stdout_stays_json(model, project):
    configure("default", providers={"a": model.provider()})
    model.reply = script(
        Call("bash", command="touch marker"), Call("ask_user", question="Why?"), "I could not."
    )
    done = veil("task", "Go", "--json")
    task = json.loads(done.stdout)
    assert (done.returncode, task["status"]) == (0, "completed")
    assert task["denied"][0]["call"]["arguments"]["command"] == "touch marker"
    assert "--permission-mode" in done.stderr
    assert not (project / "marker").exists()


def test_untidy_settings_load_and_broken_ones_give_the_file_and_line(model, project, cli):
    path = project / "more.json"
    entry = json.dumps(model.provider(model="other"))
    path.write_text(f'\ufeff// mine\n{{"providers": {{"a": {entry},}},}}')
    assert cli("--settings", path, "task", "Hi", "--json").json["model"] == "other"
    assert cli("task", "Hi", "--json", "--settings", path).json["model"] == "other"
    path.write_text('{\n"providers": {\n"a" 1}}')
    failure = veil_json("task", "Hi", "--settings", path, status=2)["error"]
    assert failure["kind"] == "settings"
    assert "more.json, line 3" in failure["message"]
    assert len(model.requests) == 2


@pytest.mark.parametrize(
    ("args", "words"),
    [
        (["Hi", "--max-usd", "nan"], "above 0"),
        (["Hi", "--timeout", "inf"], "above 0"),
        (["Hi", "--max-steps", "-1"], "above 0"),
        (["Hi", "--max-tokens", "9" * 400], "at most"),
        (["Hi", "--permission-mode", "yolo"], "acceptEdits"),
        (["Hi", "--session", ""], "empty"),
        (["Hi", "--session", "abcd"], "no session"),
        (["Hi", "--session", "abcd", "--continue"], "not both"),
        (["Hi", "--continue"], "no session in this folder"),
        (["Hi", "--provider", "b"], "no provider"),
        (["Hi", "--agent", "nobody"], "nobody"),
        (["Hi", "--stream-json"], "not both"),
        (["Hi", "--image", "missing.png"], "cannot be read"),
        (["Hi", "--image", "text.png"], "not a PNG"),
        (["Hi", "--image", "huge.png"], "smaller"),
        (["Hi", "--output-schema", "text.png"], "not valid JSON"),
        (["Hi", "--jsn"], "--json"),
        (["caf\udce9"], "not UTF-8"),
        ([" "], "empty"),
        (["-"], "empty"),
    ],
)
def test_bad_usage_is_exit_2_with_a_reason_and_no_request(args, words, model, project, cli):
    (project / "text.png").write_text("words")
    (project / "huge.png").write_bytes(PNG + bytes(32_000_000))
    done = cli("task", *args, "--json", status=2)
    assert words in done.json["error"]["message"]
    assert words in done.err
    assert not model.requests


def test_with_no_provider_it_says_how_to_start(cli):
    assert "OPENAI_API_KEY" in cli("task", "Hi", status=2).err


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_prompt_on_stdin_is_the_same_however_it_was_saved(encoding, model, cli):
    assert cli("task", "-", stdin="café\r\ntwo\r\n".encode(encoding)).out == "You said: café\ntwo\n"


def test_stdin_that_is_endless_or_no_text_is_refused(model, cli):
    assert "40 MB" in cli("task", "-", stdin=b"y" * 40_000_001, status=2).err
    assert "not UTF-8" in cli("task", stdin=b"caf\xe9 au lait", status=2).err


def test_images_and_choices_reach_the_model(model, project, cli):
    (project / "a.png").write_bytes(PNG)
    cli("task", "Look", "--image", "a.png", "--image", "a.png", "--model", "big", "--effort", "high")
    (seen,) = model.requests
    assert (len(seen.images), seen.model, seen.effort) == (2, "big", "high")


def test_a_structured_answer_is_printed_as_json_also_after_a_resume(model, project, cli):
    (project / "schema.json").write_text('{"type": "string"}')
    model.reply = script(Fail(400), '"yes"')
    task = cli("task", "Well?", "--output-schema", "schema.json", "--json", status=1).json
    assert cli("tasks", "resume", task["task_id"]).out == '"yes"\n'


def test_the_stream_is_one_event_a_line_and_ends_with_the_task(model, cli):
    model.reply = script(Call("bash", command="echo hi"), ["Do", "ne"])
    events = [json.loads(line) for line in cli("task", "Go", "--stream-json").out.splitlines()]
    kinds = [event["type"] for event in events]
    assert (kinds[0], kinds[-1], kinds.count("turn_ended")) == ("turn_started", "turn_ended", 1)
    assert {"tool_started", "tool_finished", "text_delta", "message"} <= set(kinds)
    assert events[-1]["task"]["output"] == "Done"


def test_a_limit_is_exit_3_and_resume_takes_new_flags(model, cli):
    model.reply = script(Call("bash", command="true"), "Done")
    stopped = cli("task", "Go", "--max-steps", 1, status=3)
    assert stopped.out == ""
    (task,) = cli("tasks", "list", "--json").json
    assert f"veil tasks resume {task['task_id']}" in stopped.err
    assert "keeps its agent" in cli("tasks", "resume", task["task_id"], "--agent", "x", status=2).err
    assert cli("tasks", "cancel", task["task_id"], "--json").json["status"] == "cancelled"
    resumed = cli("tasks", "resume", task["task_id"][:6], "--max-steps", 5, "--model", "big", "--json").json
    assert (resumed["status"], resumed["model"]) == ("completed", "big")
    assert cli("tasks", "resume", task["task_id"]).out == "Done\n"
    assert "completed already" in cli("tasks", "cancel", task["task_id"], status=2).err


def test_an_answer_that_was_cut_off_is_printed_but_is_no_success(model, cli):
    model.reply = script(["Half", End("length")])
    assert cli("task", "Go", status=3).out == "Half\n"


def test_retries_switches_and_waits_are_told_on_stderr(model, cli):
    with ScriptedModel(script(Fail(503, retry_after=0), Fail.usage_limit(3600))) as first:
        configure(providers={"a": first.provider(max_retries=1), "b": model.provider()})
        done = cli("task", "Hi")
        assert "Trying again" in done.err
        assert "a hit its usage limit" in done.err
        assert "b (scripted) goes on" in done.err
        waited = cli("task", "Hi", "--provider", "a", "--wait", "--timeout", 0.5, status=3)
        assert "Waiting " in waited.err
    assert cli("task", "Hi", "--quiet").err == ""


def test_no_text_steers_the_terminal(model, cli):
    nasty = "\x1b]0;title\x07\x1b[2J\x9b1m\r\u202e"
    model.reply = script([nasty, Call("bash", command=f"echo '{nasty}'")], f"x{nasty}x")
    task = cli("task", f"Say {nasty}")
    session = task.err.split()[-1]
    (listed,) = cli("tasks", "list", "--json").json
    assert listed["output"] == f"x{nasty}x"
    views = (
        ["tasks"],
        ["tasks", "show", listed["task_id"]],
        ["sessions"],
        ["sessions", "search", "title"],
        *(["sessions", verb, session] for verb in ("show", "tree", "export")),
        ["sessions", "show", session, "--full"],
    )
    for done in (task, cli(nasty, status=2), *(cli(*view) for view in views)):
        assert not set(done.out + done.err) & set("\x1b\x07\x9b\r\u202e")
