"""The rules for files, on the arguments of an MCP server's tools."""

from veil.core.tools import ToolSpec


def test_a_restricted_file_is_restricted_for_a_server_too(policy, project, home):
    (project / "deep/down").mkdir(parents=True)
    (project / ".env").touch()
    (project / "link").symlink_to(".env")
    (project / "hop").symlink_to("deep/down")
    (project / "docs").mkdir()
    deny = ["read_file(.env)", f"read_file(/{home}/private/**)", "edit_file(*.lock)", "edit_file(docs/**)"]
    rules = policy("default", allow=["mcp__fs"], deny=deny, ask=["read_file(*.csv)"])

    def action(read_only=False, **arguments):
        spec = ToolSpec("mcp__fs__do", "", {}, "unknown", folders=(str(home),), claims_read_only=read_only)
        return rules.judge(spec, arguments).action

    denied = [
        {"path": ".env"},
        {"filePath": f"{project}/new/.env"},
        {"paths": ["a", "link"]},
        {"path": "hop/../link"},
        {"moves": [{"source": "private/key"}]},
        {"uri": f"FILE://{project}/%2Eenv"},
        {"input": ".env"},
        {"path": "~/.veil/logins/mcp.json"},
        {"path": "~/.codex/auth.json"},
    ]
    assert [each for each in denied if {action(**each), action(True, **each)} != {"deny"}] == []
    free = [
        {"path": "a"},
        {"text": "see a/.env"},
        {"label": "docs"},
        {"path": "\0"},
        {"uri": "file://[", "n": 1},
    ]
    assert [each for each in free if action(**each) != "allow"] == []
    assert (action(path="uv.lock"), action(True, path="uv.lock")) == ("deny", "allow")
    assert (action(path=".veil/settings.json"), action(True, path=".veil/settings.json")) == ("ask", "allow")
    assert action(True, path="a.csv") == "ask"
