"""`veil providers inspect`, `veil doctor --live` and `veil plugins hash`."""

import base64
import hashlib
import re
from io import BytesIO

import pytest
from PIL import Image, ImageColor

from tests.support import configure, veil, veil_json
from veil.app import open_runtime
from veil.cli import inspection
from veil.runtime.probes import probe
from veil.testing import ENGINES, Call, ScriptedModel

COLOURS = {ImageColor.getrgb(name): name for name in ("Red", "Green", "Blue", "Yellow")}


def attentive(seen):
    if seen.images:
        return COLOURS[
            Image.open(BytesIO(base64.b64decode(seen.images[0].data))).convert("RGB").getpixel((0, 0))
        ]
    if "probe_code" in seen.prompt and not seen.results:
        return Call("probe_code")
    return re.findall(r"veil-[0-9a-f]{6}\b", str(seen.results or seen.texts("user")))[-1]


async def probed(name):
    async with open_runtime() as runtime:
        return await probe(runtime.host, runtime.config, name)


@pytest.mark.parametrize("engine", ["openai", "claude-cli", "codex-exec"])
async def test_live_probes_pass_on_other_engines_too(engine):
    with ScriptedModel(attentive) as model:
        configure(providers={"x": model.provider(engine) if engine in ENGINES else _codex_exec(model)})
        findings = await probed("x")
    assert [(f.topic, f.level) for f in findings] == [(t, "ok") for t in ("text", "resume", "image", "mcp")]


def _codex_exec(model):
    return model.provider("codex-cli", type="cli", preset="codex-exec", bundle_mcp=True)


async def test_a_probe_is_not_run_unguarded(acme):
    acme.declare("ok", settings={"permissions": {"deny": ["bash"]}})
    [finding] = await probed("acme")
    assert (finding.level, "the rule bash" in finding.text, acme.runs) == ("error", True, [])


def test_doctor_runs_the_cli_only_when_live(acme):
    acme.declare("Something else.")
    assert [f["level"] for f in veil_json("doctor")["providers"]["acme"]] == ["ok", "warning"]
    assert acme.runs == []
    finding = veil_json("doctor", "--live", "acme", status=1)["providers"]["acme"][-1]
    assert (finding["topic"], "got 'Something else.'" in finding["text"]) == ("text", True)
    expected = hashlib.sha256(acme.program.read_bytes()).hexdigest()
    assert veil("plugins", "hash", acme.program).stdout == expected + "\n"


async def test_inspect_shows_sources_and_no_secret(monkeypatch):
    entry = {
        "type": "codex-exec",
        "modelArg": "-m",
        "api_key": "dummy-key-1234",
        "env": {"A": "pin", "B": "${B}"},
    }
    configure(providers={"x": entry | {"image_arg": "--dummy-key-1234"}})
    async with open_runtime() as runtime:
        assert "needs the environment variable B" in (await inspection.inspect(runtime, "x")).error
    monkeypatch.setenv("B", "private")
    found = veil_json("providers", "inspect", "x")
    sources = [found["sources"][key] for key in ("model_arg", "args", "command", "serialize")]
    assert sources == ["settings", "preset", "preset", "default"]
    assert (found["settings"]["model_arg"], found["capabilities"]["toolless"]) == ("-m", True)
    assert found["settings"]["env"] == {"A": "(hidden)", "B": "${B}"}
    assert "dummy-key" not in str(found)
