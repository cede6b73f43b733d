"""Veil's own records of logins and approvals, once they hold something else."""

import pytest

from veil.settings import logins, trust

DAMAGE = {"torn": b'"bash(l', "binary": b"\xff\x81", "object": b'{"a": 1}', "deep": b"[" * 5000}


@pytest.mark.parametrize("kind", DAMAGE)
def test_a_login_replaces_a_damaged_file(home, kind):
    logins.swap(home, "key", None, "old", None)
    (home / "logins/mcp.json").write_bytes(DAMAGE[kind])
    assert logins.TokenWatch(home)() == []
    assert logins.swap(home, "key", None, "new", None) and logins.get(home, "key") == "new"


@pytest.mark.parametrize("kind", DAMAGE)
def test_approvals_count_again_after_a_damaged_line(home, project, kind):
    trust.approve(home, project, ["bash(ls)"])
    next(home.glob("trusted/*.rules")).write_bytes(DAMAGE[kind] + b"\n")
    trust.approve(home, project, ["bash(make)"])
    assert "bash(make)" in trust.approved(home, project)
