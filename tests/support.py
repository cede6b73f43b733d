"""What most tests need: settings for a scripted model, and the `veil` command as a user runs it."""

import json
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

VEIL = [sys.executable, "-m", "veil"]


def configure(mode="bypassPermissions", /, *, providers, **more):
    """Write the user's settings. Unless `routing` is given, the providers form a chain in their order."""
    first, *rest = providers
    settings = {"providers": providers, "routing": {"default": first, "fallback": rest}} | more
    settings["permissions"] = {"mode": mode} | settings.get("permissions", {})
    path = Path.home() / ".veil" / "settings.json"
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(settings))
    return path


def veil(*args, input=""):
    """Run the command to its end. Whatever the outcome, it must not be a traceback."""
    done = subprocess.run([*VEIL, *map(str, args)], input=input, capture_output=True, text=True, timeout=150)
    assert "Traceback" not in done.stderr, done.stderr
    return done


def veil_json(*args, status=0, input=""):
    done = veil(*args, "--json", input=input)
    assert done.returncode == status, done.stdout + done.stderr
    return json.loads(done.stdout)


def wait_for(condition, seconds=60):
    """Poll until `condition()` is true, and return it. The bound only keeps a failure from hanging."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)
    return value


def descendants(name):
    """This process's, by the program's name. One may end while it is looked at."""
    found = []
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            found += [child] * (child.name() == name)
    return found
