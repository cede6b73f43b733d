"""From a provider's settings to the program, the arguments and the environment of one run."""

import base64
import json
import mimetypes
import os
import shutil
from pathlib import Path

import anyio

from veil.core.engine import Site
from veil.core.errors import EngineError
from veil.settings.cli_provider import SESSION_ID, CliProvider, preset_defaults
from veil.settings.places import expand_user
from veil_engines.child import environment
from veil_engines.cli import artifact, prompt
from veil_engines.cli.preset import Callbacks, Launch, blame
from veil_engines.cli.prompt import Delivery

MAX_ARGUMENT = (128 << 10) - 1
"""Bytes. Linux takes no longer one."""


def variables(settings: CliProvider) -> dict[str, str]:
    named = ((settings.base_url_env, settings.base_url), (settings.api_key_env, settings.api_key))
    extra = {"NO_COLOR": "1"} | {name: value for name, value in named if name and value} | settings.env
    return environment(extra, *settings.inherit_env)


async def find_program(settings: CliProvider, site: Site, callbacks: Callbacks) -> Path:
    """Verified, if it is pinned. Raises `EngineError`."""
    command = expand_user(settings.command)
    if (
        settings.preset
        and callbacks.find_command
        and command == preset_defaults(settings.preset).get("command")
    ):
        try:
            program = callbacks.find_command()
        except Exception as error:
            raise blame(settings.preset, "cannot find its command", error) from error
    elif found := shutil.which(
        site.cwd / command if os.sep in command else command, path=variables(settings).get("PATH")
    ):
        program = Path(found).absolute()
    else:
        advice = "Put its arguments in args." if " " in command else "Install it, or correct the command."
        raise EngineError("unavailable", f"There is no program {command!r} that can be run. {advice}")
    if pin := settings.runtime_artifact:
        for args in {settings.args[:1], (settings.resume_args or settings.args)[:1]}:
            await anyio.to_thread.run_sync(
                artifact.verify, pin, program, args, site.cwd, abandon_on_cancel=True
            )
    return program


def fill(launch: Launch, plan: Delivery) -> None:
    """Set the arguments and the prompt that the declared fields call for."""
    settings, brief = launch.settings, launch.brief
    declared = settings.resume_args if plan.resumed and settings.resume_args else settings.args
    launch.args = [SESSION_ID.sub(lambda _: plan.session_id or "", arg) for arg in declared]
    if not brief.ephemeral and not any(map(SESSION_ID.search, declared)):
        add_flag(launch, settings.session_arg, plan.session_id)
    add_flag(launch, settings.model_arg, brief.model and settings.model_aliases.get(brief.model, brief.model))
    add_flag(launch, settings.effort_arg, brief.effort)
    if settings.output_schema_arg and brief.output_schema:
        schema = launch.write("schema.json", json.dumps(brief.output_schema))
        add_flag(launch, settings.output_schema_arg, str(schema))
    if settings.image_arg:
        paths = [
            str(launch.write(f"image-{n}{_suffix(image.media_type)}", base64.b64decode(image.data)))
            for n, image in enumerate(prompt.images(plan.messages), 1)
        ]
        for value in paths if settings.image_mode == "repeat" else [",".join(paths)]:
            add_flag(launch, settings.image_arg, value)
    if not launch.native_tools:
        add(launch, *settings.native_tools_off_args)
    launch.prompt = prompt.compose(plan.messages, _instruct(launch, plan))


def _suffix(media_type: str) -> str:
    return mimetypes.guess_extension(media_type) or "." + media_type.rpartition("/")[2]


def _instruct(launch: Launch, plan: Delivery) -> str:
    """Pass the system prompt by a flag, or return it for the preamble."""
    settings, text = launch.settings, launch.brief.system_prompt
    if not text or settings.system_prompt_when == "never":
        return ""
    if plan.resumed and settings.system_prompt_when == "first":
        return text if plan.instructions_changed else ""
    if settings.system_prompt_file_arg:
        add_flag(launch, settings.system_prompt_file_arg, str(launch.write("system.md", text)))
    elif settings.system_prompt_arg and _size(f"{settings.system_prompt_arg} {text}") <= MAX_ARGUMENT:
        add_flag(launch, settings.system_prompt_arg, text)
    else:
        return text
    return ""


def add(launch: Launch, *args: str) -> None:
    """At the end, but before a `--`."""
    end = launch.args.index("--") if "--" in launch.args else len(launch.args)
    launch.args[end:end] = args


def add_flag(launch: Launch, flag: str | None, value: str | None) -> None:
    if flag and value:
        add(launch, *([flag + value] if flag.endswith("=") else [flag, _no_option(value)]))


def command_line(launch: Launch) -> list[str]:
    """Raises `EngineError` if the prompt is too long to be an argument."""
    settings, args = launch.settings, list(launch.args)
    if settings.input == "arg":
        # Only a declared argument is a template: the system prompt may well hold the same word.
        templates = {arg for arg in (*settings.args, *(settings.resume_args or ())) if "{prompt}" in arg}
        place = next((index for index, arg in enumerate(args) if arg in templates), len(args))
        text = (args[place:] or ["{prompt}"])[0]
        bare = text.startswith("{prompt}") and "--" not in args[:place]
        text = text.replace("{prompt}", _no_option(launch.prompt) if bare else launch.prompt)
        if _size(text) > MAX_ARGUMENT:
            raise EngineError(
                "rejected",
                f"The prompt has {_size(text):,} bytes, and an argument holds {MAX_ARGUMENT:,}. "
                'Set "input": "stdin" if the CLI can read it there.',
            )
        args[place : place + 1] = [text]
    return [
        str(launch.program),
        *(arg.replace("\0", "\ufffd").encode(errors="replace").decode() for arg in args),
    ]


def _no_option(text: str) -> str:
    """Not every CLI knows `--`, but none takes an argument that starts with a space for an option."""
    return f" {text}" if text.startswith("-") else text


def _size(text: str) -> int:
    return len(text.encode(errors="replace"))
