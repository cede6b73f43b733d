"""The example plugin, really installed, and manifests that are read without an import."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.anycli.support import ask, failure
from tests.support import configure, veil_json
from veil.core.errors import SettingsError
from veil.settings.loading import load
from veil.settings.plugins import installed

EXAMPLE = Path(__file__).parents[2] / "examples" / "plugin"


def python(*args):
    done = subprocess.run([sys.executable, "-m", *map(str, args)], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.slow
def test_the_example_installs_and_keeps_the_contract(tmp_path, monkeypatch):
    offline = "--no-index", "--no-deps", "--no-build-isolation", "--disable-pip-version-check"
    python("pip", "install", *offline, "--target", tmp_path / "site", EXAMPLE)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"))
    listed = {(p["name"], p["kind"], p["package"]) for p in veil_json("plugins") if p["description"]}
    assert {("acme-cli", "preset", "veil-acme"), ("acme-api", "engine", "veil-acme")} < listed
    assert ("codex-exec", "preset", "veil") in listed
    assert "26 passed" in python(
        "pytest", "-q", "--disable-plugin-autoload", "-p", "anyio", "-p", "no:cacheprovider", EXAMPLE
    )


@pytest.fixture
def install(tmp_path, monkeypatch):
    """A preset whose package fails when it is imported."""

    def install(name, manifest):
        site = tmp_path / "site"
        files = {
            f"{name}-1.dist-info/METADATA": f"Name: {name}\nVersion: 1\n",
            f"{name}-1.dist-info/entry_points.txt": f"[veil.presets]\n{name} = {name}.inner.hooks\n",
            f"{name}/__init__.py": "open('imported', 'w').close(); 1 / 0",
            f"{name}/inner/__init__.py": "",
            f"{name}/inner/veil-plugin.json": manifest,
        }
        for path, text in files.items():
            (site / path).parent.mkdir(parents=True, exist_ok=True)
            (site / path).write_text(text)
        monkeypatch.syspath_prepend(site)

    return install


async def test_settings_override_a_preset_that_is_never_imported_to_be_read(install, project):
    defaults = {"command": "a", "args": ["x"], "modelArg": "-m", "env": {"A": "1", "B": "2"}, "model": "m"}
    install("fragile", json.dumps({"presets": {"fragile": {"description": "Boom.", "defaults": defaults}}}))
    configure(providers={"p": {"type": "fragile", "args": ["y"], "model_arg": None, "env": {"B": "3"}}})
    entry = load(project).provider("p")
    assert (entry.model, entry.args, entry.model_arg, entry.env) == ("m", ("y",), None, {"A": "1", "B": "3"})
    assert (installed("preset")["fragile"].description, Path("imported").exists()) == ("Boom.", False)
    assert "The preset fragile cannot be loaded: ZeroDivisionError" in failure(await ask()).message


@pytest.mark.parametrize(
    ("manifest", "words"), [("{", "line 1"), ('{"presets": []}', "must be an object"), ("{}", "declares it")]
)
def test_a_broken_manifest_harms_only_its_own_users(install, project, manifest, words):
    install("broken", manifest)
    configure(providers={"p": {"type": "codex-exec"}})
    assert load(project).provider("p").command == "codex"
    configure(providers={"p": {"type": "broken"}})
    with pytest.raises(SettingsError, match=words):
        load(project)
