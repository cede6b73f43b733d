"""`veil doctor`'s hand-overs: offline through an installed CLI, and live along the user's chain."""

import hashlib
import json
import os
import secrets
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from importlib.metadata import version
from itertools import pairwise
from pathlib import Path

import anyio

from veil.api.runtime import Runtime, open_runtime
from veil.core.engine import Finding
from veil.core.errors import VeilError
from veil.core.messages import JsonObject
from veil.core.wording import one_line
from veil.process.children import Children, exited
from veil.settings.providers import VendorCliProvider
from veil.testing import Call, Fail, ScriptedModel, Seen, script

_SECONDS = 120
_PROMPT = "Carry on counting."
_SECRET = "kept-from-the-model"
_KEPT = "PATH", "LANG", "LC_ALL", "LD_LIBRARY_PATH", "PYTHONPATH"
_REMEDIES = {
    "claude-cli": "Reinstall Veil with its constraints.txt, which brings a tested Claude Code",
    "codex-cli": "Install Veil with its `codex` extra, which brings a tested Codex",
}


async def offline(
    provider: VendorCliProvider, binary: Path, release: str, home: Path, children: Children
) -> Finding:
    """Hand a turn to this binary and on again, against the scripted model, with none of the user's files.

    A pass is remembered in `home` until the binary or Veil changes. A failure is tried again each time.
    """
    status = binary.stat()
    # A launcher script may stay the same while the `release` that it starts changes.
    identity = binary.resolve(), status.st_size, status.st_mtime_ns, release, provider.native_tools
    passed = home / "handovers" / hashlib.sha256(repr((identity, version("veil"))).encode()).hexdigest()
    if passed.exists():
        return Finding("handover", "ok", "This binary has passed the offline hand-over before.")
    with children.scratch() as folder:
        env = {name: os.environ[name] for name in _KEPT if name in os.environ}
        env |= dict.fromkeys(("HOME", "TMPDIR"), str(folder))
        if (await _run([str(binary), "--version"], folder, env, children))[0] != 0:
            advice = "If it is a version manager's shim, set the provider's `path` to the binary itself."
            return Finding("handover", "warning", f"Not tried: it does not start in an empty home. {advice}")
        fault = await _hand_over(provider, binary, folder, env, children)
    if fault:
        remedy = _REMEDIES[provider.type] + (", and remove the provider's `path`" if provider.path else "")
        text = f"This version does not work with Veil: {fault}\n{remedy}. Or upgrade Veil."
        return Finding("handover", "error", text)
    with suppress(OSError):
        passed.parent.mkdir(exist_ok=True)
        passed.touch()
    return Finding("handover", "ok", "It took over a turn and handed it on, offline with a scripted model.")


async def _hand_over(
    provider: VendorCliProvider, binary: Path, folder: Path, env: dict[str, str], children: Children
) -> str | None:
    """What went wrong, if anything."""
    project, limit = folder / "project", Fail.usage_limit()
    with (
        ScriptedModel(script(_count("one"), limit)) as before,
        ScriptedModel(script(Call("read_file", path="secret.txt"), _count("two"), limit)) as during,
        ScriptedModel(script("Counted.")) as after,
    ):
        own = {"model": None, "path": str(binary), "native_tools": provider.native_tools}
        providers = {
            "a": before.provider(),
            "b": during.provider(provider.type, **own),
            "c": after.provider(),
        }
        _furnish(folder, project, providers)
        # The scripted model refuses to be a proxy, so nothing that the CLI asks of its maker gets out.
        env = env | dict.fromkeys(("HTTP_PROXY", "HTTPS_PROXY"), during.url)
        argv = [sys.executable, "-m", "veil", "task", "--json", _PROMPT]
        status, output = await _run(argv, project, env, children)
    if status is None:
        return f"the test did not end within {_SECONDS} s."
    return _fault(output, during.requests, after.requests, project / "count.txt")


def _count(word: str) -> Call:
    return Call("bash", command=f"echo {word} >> count.txt; echo counted-{word}")


def _furnish(home: Path, project: Path, providers: JsonObject) -> None:
    settings = {
        "providers": providers,
        "routing": {"default": "a", "fallback": ["b", "c"]},
        "permissions": {"mode": "bypassPermissions", "deny": ["read_file(secret.txt)"]},
    }
    for folder in home, project:  # the second ends the search for a project further up
        (folder / ".veil").mkdir(parents=True)
    (home / ".veil/settings.json").write_text(json.dumps(settings))
    (project / "secret.txt").write_text(_SECRET)


def _fault(output: str, during: Sequence[Seen], after: Sequence[Seen], count: Path) -> str | None:
    try:
        error = next(each["error"] for each in json.loads(output)["attempts"] if each["provider"] == "b")
    except (ValueError, LookupError, StopIteration):
        return f"the test did not reach it. {one_line(output, 300)}"
    if error and error["kind"] != "quota":
        return one_line(error["message"], 500)
    checks: Mapping[str, Callable[[], object]] = {
        "it did not report a usage limit.": lambda: error and during and after,
        "its model was not given the history.": lambda: _PROMPT in during[0] and _has(during[0], "one"),
        "it did not keep to a deny rule.": lambda: not any(_SECRET in seen for seen in during),
        "a tool did not run exactly once.": lambda: count.exists() and count.read_text() == "one\ntwo\n",
        "its work did not reach the next engine.": lambda: _has(during[-1], "two") and _has(after[0], "two"),
    }
    return next((fault for fault, holds in checks.items() if not holds()), None)


def _has(seen: Seen, word: str) -> bool:
    return any(f"counted-{word}" in text for text in seen.texts("result"))


async def _run(argv: list[str], cwd: Path, env: dict[str, str], children: Children) -> tuple[int | None, str]:
    """The exit status unless time ran out, and what it printed."""
    file, status, null = cwd / f".{secrets.token_hex(4)}.out", None, subprocess.DEVNULL
    with file.open("wb") as sink, anyio.move_on_after(_SECONDS):
        async with children.spawn(argv, cwd=cwd, env=env, stdin=null, stdout=sink, stderr=null) as process:
            status = await exited(process)
    return status, file.read_text(errors="replace")


async def live(
    chain: Sequence[str], cwd: Path, settings_file: Path | None, trust: bool, sessions: list[str]
) -> list[Finding]:
    """Each route begins a turn with a tool call, and the next finishes it. This spends tokens.

    The ids of the sessions that it makes are added to `sessions`.
    """
    codes: list[str] = []

    def probe_code() -> str:
        """Returns today's code."""
        codes.append(f"veil-{secrets.token_hex(3)}")
        return codes[-1]

    async def hop(runtime: Runtime, first: str, second: str) -> str | None:
        codes.clear()
        prompt = "This is a connection test. Call the tool probe_code once, then repeat its code. Do no more."
        async with runtime.session() as session:
            sessions.append(session.id)
            task = await session.run(prompt, provider=first, max_steps=1, timeout=_SECONDS, wait=False)
        while task.status == "limit" and not codes and 0 < task.steps < 3:  # it may look the tool up first
            steps = task.steps
            task = await runtime.resume(task.task_id, max_steps=steps + 1)
            if task.steps == steps:
                break
        if task.status != "limit" or not codes:
            return f"{first} did not begin: {task.error.message if task.error else 'it called no tool.'}"
        code = codes[0]
        task = await runtime.resume(task.task_id, provider=second, max_steps=task.steps + 3)
        if task.error:
            return f"{second} did not finish what {first} began: {task.error.message}"
        if code not in str(task.output).lower():
            return f"{second} did not repeat what {first}'s tool returned: {one_line(str(task.output), 200)}"
        return None

    findings = []
    async with open_runtime(cwd, settings_file=settings_file, trust=trust, tools=[probe_code]) as runtime:
        for first, second in list(pairwise(chain)) or [(chain[0], chain[0])]:
            try:
                fault = await hop(runtime, first, second)
            except VeilError as error:
                fault = f"From {first} to {second}: {error}"
            good = f"{second} finished a turn that {first} began."
            findings.append(Finding("handover", "error" if fault else "ok", fault or good))
    return findings
