"""What `veil claude` adds to Claude Code's start, and how soon the next UI asks its model at a limit."""

import sys
import time
from collections.abc import Iterator
from functools import partial

from benchmarks.figures import Row, Setup, medians
from benchmarks.room import VEIL, Invalid, Room, open_room
from benchmarks.terminal import open_chat
from veil.settings import programs
from veil.testing import Fail, Reply, ScriptedModel, Seen

_PROMPT = "\N{HEAVY RIGHT-POINTING ANGLE QUOTATION MARK ORNAMENT}"
_AS_LEADER = (sys.executable, "-c", "import os, sys; os.login_tty(0); os.execv(sys.argv[1], sys.argv[1:])")
"""Makes the terminal the program's own, as a shell would."""


def relay(setup: Setup) -> Iterator[Row]:
    """The prompt of `veil claude` beside the bare one, and the switch from one UI to the next."""
    with open_room() as room, ScriptedModel(lambda seen: "Done.") as model:
        _set_up(room, model, model, "claude", "codex")
        commands = {"veil": [VEIL, "claude"], "bare": [str(programs.bundled_claude())]}
        contenders = {name: partial(_prompt, room, command) for name, command in commands.items()}
        medians(contenders, 1)
        took = medians(contenders, 3 * setup.rounds)
    yield Row("Prompt of `veil claude`", "s", took["veil"], "bare `claude`", took["bare"], None)
    yield Row("Prompt of `veil claude`, added", "s", took["veil"] - took["bare"], "the limit", 0.5, 1)
    pairs = {
        "Codex": ("claude", "codex"),
        "Claude Code": ("codex", "claude"),
        "`veil chat`": ("claude", "api"),
    }
    took = medians({name: partial(switch, *pair) for name, pair in pairs.items()}, setup.rounds)
    for name, seconds in took.items():
        yield Row(f"From the countdown to {name}'s request", "s", seconds, "the limit", 3, 1)


def _set_up(room: Room, first: ScriptedModel, second: ScriptedModel, *names: str) -> None:
    """Both CLIs as a user has them, and a deny rule, so that Veil's hook is in place."""
    models = dict(zip(names, (first, second), strict=True))
    trusted = {str(room.project): {"hasTrustDialogAccepted": True}}
    room.write(".claude.json", {"hasCompletedOnboarding": True, "projects": trusted})
    room.environment.update(
        ANTHROPIC_BASE_URL=models["claude"].url,
        CLAUDE_CODE_OAUTH_TOKEN="dummy",
        CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC="1",
    )
    (room.home / ".codex").mkdir()
    (room.home / ".codex/config.toml").write_text(
        'model_provider = "m"\ncheck_for_update_on_startup = false\nanalytics.enabled = false\n'
        f'features.plugins = false\nprojects."{room.project}".trust_level = "trusted"\n'
        f'model_providers.m = {{ name = "m", base_url = "{models.get("codex", second).url}/v1" }}\n'
    )
    providers = {
        "claude": {"type": "claude-cli", "path": str(programs.bundled_claude())},
        "codex": {"type": "codex-cli", "path": str(programs.bundled_codex())},
        "api": second.provider(),
    }
    settings = {
        "providers": {name: providers[name] for name in names},
        "routing": {"default": names[0], "fallback": names[1:]},
        "permissions": {"deny": ["bash(rm *)"]},
    }
    room.write(".veil/settings.json", settings | {"switch": {"countdown": "ask"}})


def _prompt(room: Room, command: list[str]) -> float:
    """It counts only if a line that is typed right then is answered."""
    began = time.perf_counter()
    with open_chat(room, [*_AS_LEADER, *command]) as ui:
        ui.read_until(_PROMPT)
        seconds = time.perf_counter() - began
        ui.type("Go.")
        ui.settle()
        ui.type("\r")
        ui.read_until("Done.")
    return seconds


def switch(first: str, second: str) -> float:
    """Seconds from the key that ends the countdown."""
    asked: list[Seen] = []

    def answer(seen: Seen) -> Reply:
        if seen.tools and not seen.output_schema:
            asked.append(seen)
        return "Done."

    with (
        open_room() as room,
        ScriptedModel(lambda seen: Fail.usage_limit()) as spent,
        ScriptedModel(answer) as following,
    ):
        _set_up(room, spent, following, first, second)
        with open_chat(room, [*_AS_LEADER, VEIL, first, "Go."]) as ui:
            ui.read_until("Enter: switch")
            began = time.monotonic()
            ui.type("\r")
            ui.read_until("Done.")
    if [seen.texts("user") for seen in asked] != [["Go."]]:
        raise Invalid(f"The turn did not go from {first} to {second} once.")
    return asked[0].at - began
