"""A first run with no settings."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from tests.runtime.steps import run
from veil.core.errors import SettingsError
from veil.settings.detection import detect, local_servers
from veil.settings.loading import DETECTED, load
from veil.testing import ScriptedModel


@contextmanager
def serving(body):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(body.encode() if self.path == "/v1/models" else b"")

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/v1"
        finally:
            server.shutdown()


def listing(*names):
    return json.dumps({"data": [{"id": name} for name in names]})


async def test_with_nothing_it_says_how_to_start(home, project, write):
    (home / ".claude").mkdir()  # so the real CLI is asked, and has no login
    write(project / ".veil/settings.json", {"providers": {"p": {"type": "openai"}}})
    with pytest.raises(SettingsError, match=r"(?s)codex login.*OPENAI_API_KEY.*Ollama.*veil trust"):
        await detect(load(project))
    config = load(project, trust=True)
    assert await detect(config) == (config, "")


async def test_logins_come_before_keys_and_keys_before_local_servers(home, project, write, monkeypatch):
    async def chosen():
        config, line = await detect(load(project), servers=dict.fromkeys(local_servers(), url))
        assert "dummy" not in line
        return config, [config.settings.routing.default, *config.settings.routing.fallback], line

    with serving(listing("nomic-embed-text", "${HOME}", "qwen3:8b")) as url:
        config, chain, line = await chosen()
        assert chain == ["ollama", "llama-cpp", "lm-studio"]
        assert (config.provider("ollama").model, config.provider("ollama").base_url) == ("qwen3:8b", url)

        monkeypatch.setenv("OPENAI_API_KEY", "dummy-openai")
        monkeypatch.setenv("OPENAI_BASE_URL", url)
        monkeypatch.setenv("OPENROUTER_API_KEY", "dummy-openrouter")
        monkeypatch.setenv("ANTHROPIC_API_KEY", "dummy-anthropic")
        config, chain, line = await chosen()
        assert chain == ["openai", "openrouter", "anthropic"]
        assert (config.provider("openai").api_key, config.provider("openai").base_url) == (
            "dummy-openai",
            url,
        )

        write(home / ".claude/.credentials.json", "")
        write(home / ".codex/auth.json", "")
        config, chain, line = await chosen()
        assert chain == ["claude", "codex"]
        assert tuple(config.settings.providers) == DETECTED
        assert "uses claude (your Claude Code login), then codex" in line
        assert "for --provider: openai, openrouter" in line

        write(home / ".veil/settings.json", {"routing": {"default": "codex", "fallback": ["ollama/other"]}})
        assert (await chosen())[1] == ["codex", "ollama/other"]
    with pytest.raises(SettingsError, match="'ollama/other', but Veil found only claude, codex"):
        await detect(load(project))


@pytest.mark.parametrize(("vendor", "path"), [("ANTHROPIC", ""), ("OPENAI", "/v1")])
async def test_one_exported_key_is_enough_for_a_turn(project, monkeypatch, vendor, path):
    with ScriptedModel(lambda seen: "Hello.") as model:
        monkeypatch.setenv(f"{vendor}_API_KEY", "dummy")
        monkeypatch.setenv(f"{vendor}_BASE_URL", model.url + path)
        task, *_ = await run("Hi")
    assert (task.output, task.provider) == ("Hello.", vendor.lower())


async def test_codex_is_asked_about_a_login_that_is_in_no_file(home, project, write, monkeypatch):
    config = write(home / ".codex/config.toml", 'model = "gpt-6-sol"')
    with pytest.raises(SettingsError, match="found none"):
        await detect(load(project), servers={})
    write(config, 'model_provider = "gateway"')
    assert "codex (the model_provider" in (await detect(load(project), servers={}))[1]

    logged_in = write(home / "codex", '#!/bin/sh\ntest "$* $DBUS_SESSION_BUS_ADDRESS" = "login status bus"')
    logged_in.chmod(0o755)
    monkeypatch.setattr("codex_cli_bin.bundled_codex_path", lambda: logged_in)
    monkeypatch.setenv("DBUS_SESSION_BUS_ADDRESS", "bus")
    assert "codex (your Codex login)" in (await detect(load(project), servers={}))[1]


@pytest.mark.parametrize("body", ["<html>", "[]", '{"data": null}', '{"data": [{"id": 1}]}', listing()])
async def test_another_program_on_the_port_is_no_provider(project, monkeypatch, body):
    with serving(body) as url:
        monkeypatch.setenv("OLLAMA_HOST", url)
        with pytest.raises(SettingsError, match="found none"):
            await detect(load(project))


@pytest.mark.parametrize(
    ("value", "url"),
    [
        ("", "http://127.0.0.1:11434/v1"),
        ("0.0.0.0", "http://127.0.0.1:11434/v1"),
        (":9", "http://127.0.0.1:9/v1"),
        ("[::1]", "http://[::1]:11434/v1"),
        ("https://localhost/", "https://localhost/v1"),
    ],
)
def test_the_spellings_of_ollama_host(monkeypatch, value, url):
    monkeypatch.setenv("OLLAMA_HOST", value)
    assert local_servers()["ollama"] == url
