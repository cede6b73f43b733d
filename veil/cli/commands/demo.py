"""`veil demo`."""

import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import chdir, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import anyio

from veil.cli import demo_script
from veil.cli.options import Common, Json, new_app
from veil.cli.output import Style, is_terminal, out_json
from veil.cli.progress import Progress
from veil.cli.running import run
from veil.core.encoding import dumps
from veil.core.errors import EngineError, VeilError
from veil.core.events import AttemptStarted, Event, Recorded, ToolFinished
from veil.core.messages import JsonObject
from veil.core.tasks import Task
from veil.core.wording import count
from veil.runtime.runtime import Runtime
from veil.settings.providers import ClaudeProvider
from veil.testing import ScriptedModel
from veil_engines.claude import launch
from veil_engines.codex import binary

app = new_app()

_NAMES = {"claude-cli": "Claude Code", "codex-cli": "Codex", "openai": "Veil's own loop"}
_DIFF_STYLES: dict[str, Style] = {"+": "green", "-": "red"}
_KEPT = "PATH", "LANG", "LC_ALL", "LC_CTYPE", "TERM", "NO_COLOR", "TZ", "LD_LIBRARY_PATH"


@app.command()
def demo(json: Json = False) -> None:
    """Watch one turn change engines, in a temporary folder.

    The engines and tools are real, and the model is scripted. It needs no key and no network, and
    neither reads nor changes your settings, logins and sessions.
    """
    first, second = _engines()
    stream = sys.stderr if json else sys.stdout
    stage = Progress(stream=stream)
    stage.line("One conversation, any engine", "bold")
    stage.line(f"{_NAMES[first[1]]} starts a fix and hits its usage limit. {_NAMES[second[1]]} finishes it.")
    stage.line("The engines, tools and tests are real. The model is scripted: no key, no network.", "dim")
    stage.line("")
    stage.line(f"> {demo_script.PROMPT}", "bold")
    pace = 0.9 if is_terminal(stream) else 0
    with (
        _elsewhere() as folder,
        ScriptedModel(demo_script.opening(pace)) as opening,
        ScriptedModel(demo_script.ending(pace)) as ending,
    ):
        providers = {first[0]: opening.provider(first[1]), second[0]: ending.provider(second[1])}
        _furnish(folder, providers)
        stage.cwd = str(Path.cwd())
        task = run(Common(), lambda runtime: _perform(runtime, stage))
        if task.status != "completed":
            raise VeilError(f"The demo did not finish. {task.error.message if task.error else task.status}")
        tests = subprocess.run(demo_script.TEST, shell=True, stdin=subprocess.DEVNULL, capture_output=True)
        if tests.returncode or not ending.requests:
            raise VeilError("The demo went wrong: the turn did not change hands, or the tests still fail.")
    handed = count(len(ending.requests[0].results), "tool call")
    stage.line(f"\n{task.output}\n")
    stage.line(f"{_NAMES[second[1]]} got the prompt and {handed} with their results, as real turns.", "green")
    stage.line("The demo ran the tests again, outside the agent, and they pass.", "green")
    stage.line("With your own providers: `veil doctor`, then `veil chat`.", "dim")
    if json:
        out_json(task)


def _engines() -> list[tuple[str, str]]:
    """The name and type of the first two that are installed."""
    found = []
    for name, find in (("claude", lambda: launch.binary(ClaudeProvider())), ("codex", binary.find)):
        try:
            find()
        except EngineError:
            continue
        found.append((name, f"{name}-cli"))
    return [*found, ("openai", "openai"), ("fallback", "openai")][:2]


@contextmanager
def _elsewhere() -> Iterator[Path]:
    """A temporary project and home. With the environment goes every key, proxy and `VEIL_*` setting."""
    before = dict(os.environ)
    with TemporaryDirectory(prefix="veil-demo-", ignore_cleanup_errors=True) as name:
        folder = Path(name).resolve()
        for made in ("home/.veil", "shop/.veil"):  # the second ends the search for a project further up
            (folder / made).mkdir(parents=True)
        os.environ.clear()
        os.environ.update({key: before[key] for key in _KEPT if key in before})
        path = f"{Path(sys.executable).parent}{os.pathsep}{before.get('PATH', os.defpath)}"
        os.environ.update(HOME=str(folder / "home"), TMPDIR=name, PATH=path, PYTHONDONTWRITEBYTECODE="1")
        try:
            with chdir(folder / "shop"):
                yield folder
        finally:
            os.environ.clear()
            os.environ.update(before)


def _furnish(folder: Path, providers: dict[str, JsonObject]) -> None:
    first, second = providers
    settings = {
        "providers": providers,
        "routing": {"default": first, "fallback": [second]},
        "permissions": {"mode": "acceptEdits", "allow": [f"bash({demo_script.TEST})"]},
    }
    (folder / "home/.veil/settings.json").write_text(dumps(settings))
    for name, text in demo_script.FILES.items():
        (folder / "shop" / name).write_text(text)


async def _perform(runtime: Runtime, stage: Progress) -> Task:
    def watch(event: Event) -> None:
        if isinstance(event, AttemptStarted):
            stage.line(f"\n{_NAMES[runtime.config.settings.providers[event.provider].type]}", "cyan")
            stage.provider = event.provider
            return
        if isinstance(event, Recorded) and event.message.role == "note":
            stage.line("")
        stage(event)
        if isinstance(event, ToolFinished):
            for line in (event.result.diff or "").partition("\n@@")[2].splitlines()[1:]:
                if style := _DIFF_STYLES.get(line[:1]):
                    stage.line(f"      {line}", style)

    async with anyio.create_task_group() as group, runtime.session() as session:
        group.start_soon(stage.tick)
        session.subscribe(watch)
        task = await session.run(demo_script.PROMPT)
        group.cancel_scope.cancel()
        stage.clear()
    return task
