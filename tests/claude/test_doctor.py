"""`check()`: the binary, its version, the login and who pays."""

import pytest

from veil.core.engine import Site
from veil.settings.providers import ClaudeProvider
from veil_engines.claude.engine import ClaudeEngine


@pytest.fixture
def check(model, children, project):
    async def check(**overrides):
        provider = ClaudeProvider(**model.provider("claude-cli", **overrides))
        findings = await ClaudeEngine(provider, Site("claude", project, children)).check()
        assert not model.requests
        return [f"{finding.topic} {finding.level}: {finding.text}" for finding in findings]

    return check


async def test_the_bundled_binary_is_the_tested_one_and_a_key_needs_no_login(check):
    binary, version, login, account = await check(path=None)
    assert binary.startswith("binary ok") and binary.endswith("_bundled/claude")
    assert version.startswith("version ok")
    assert login == "login ok: not needed"
    assert account == "account ok: The provider's api_key pays by the token."


async def test_the_login_pays_and_an_exported_key_is_pointed_out(check, login, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_API_KEY", "dummy-stray")
    *_, account, stray = await check(**login)
    assert account == "account ok: The Claude Max subscription pays."
    assert stray.startswith("account warning") and '"api_key": "${ANTHROPIC_API_KEY}"' in stray


async def test_a_missing_login_or_binary_gives_one_line_with_the_fix(check):
    *_, login = await check(api_key=None)
    assert login.startswith("login error") and "claude auth login" in login and "\n" not in login
    (binary,) = await check(path="nowhere/claude")
    assert binary.startswith("binary error") and "`path`" in binary and "\n" not in binary


async def test_an_old_binary_is_named_with_its_complaint(check, tmp_path):
    old = tmp_path / "old"
    old.write_text('#!/bin/sh\necho "1.0.3 (Claude Code)"; echo "unknown option" >&2; exit 1\n')
    old.chmod(0o755)
    _, version, login = await check(path=str(old))
    assert version == "version ok: 1.0.3"
    assert login == "login error: Claude Code exited with status 1 before it had finished. unknown option"


async def test_a_saved_key_helper_is_named_as_the_payer(check, login, home):
    (home / ".claude" / "settings.json").write_text('{"apiKeyHelper": "echo dummy-helped"}')
    *_, account = await check(**login)
    assert "(apiKeyHelper) pays by the token" in account and str(home / ".claude") in account
