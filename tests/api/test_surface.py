"""What has been released stays. `python -m tests.api.test_surface` prints the surface as it is now."""

import inspect
from importlib import import_module
from pathlib import Path

import typer

from veil.api.options import Options
from veil.cli.main import COMMANDS
from veil.server.routes import batches, files, messages, sessions, setup, tasks

MADE_BY_VEIL = "Runtime", "Session", "Stream", "Site", "Children"


def public(names):
    return [name for name in names if not name.startswith("_") and name != "self"]


def python_names():
    for module in map(import_module, ("veil", "veil.plugin", "veil.testing")):
        for name in module.__all__:
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            if inspect.isclass(value):
                own = [base for base in value.__mro__ if base.__module__.startswith("veil")]
                members = {key: member for base in reversed(own) for key, member in vars(base).items()}
                yield path, public(key for key in members if not key.startswith("model_"))
                for key in public(members) + ["__init__"] * (name not in MADE_BY_VEIL):
                    if inspect.isfunction(members.get(key)) and not key.startswith("model_"):
                        yield f"{path}.{key}", parameters(members[key])
            else:
                yield path, parameters(value) if inspect.isfunction(value) else []
    yield "options of a run", list(Options.__annotations__)


def parameters(function):
    named = inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY
    return public(p.name for p in inspect.signature(function).parameters.values() if p.kind in named)


def flags(path, command):
    yield path, [flag for parameter in command.params for flag in parameter.opts if flag.startswith("-")]
    for name, inner in getattr(command, "commands", {}).items():
        yield from flags(f"{path} {name}", inner)


def surface():
    found = dict(python_names())
    for name in COMMANDS:
        found.update(
            flags(f"veil {name}", typer.main.get_command(import_module(f"veil.cli.commands.{name}").app))
        )
    for module in batches, files, messages, sessions, setup, tasks:
        found.update(
            {f"{verb} /v1{route.path}": [] for route in module.router.routes for verb in route.methods}
        )
    return found


def test_every_released_name_parameter_flag_and_route_is_still_there():
    current, gone = surface(), []
    for line in Path(__file__).with_name("surface.txt").read_text().splitlines():
        name, _, parts = line.partition(":")
        gone += [f"{name} {part}" for part in parts.split() if part not in current.get(name, ())]
        gone += [name] * (name not in current)
    assert gone == []


if __name__ == "__main__":
    for name, parts in surface().items():
        print(f"{name}:", *parts)
