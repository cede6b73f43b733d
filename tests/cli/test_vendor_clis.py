"""What the commands say and keep on both real CLIs: estimates, and their own editing tools."""

import pytest

from veil.testing import Call, End


@pytest.mark.parametrize(("engine", "name"), [("claude-cli", "claude-opus-9"), ("codex-cli", "gpt-9-sol")])
def test_a_dollar_limit_holds_on_a_model_that_is_newer_than_the_price_list(chain, cli, engine, name):
    def reply(seen):
        return [Call("bash", command=f"echo {len(seen.results)}"), End(input_tokens=100_000)]

    (model,) = chain(reply, engines=[engine], a={"model": name})
    task = cli("task", "Go", "--max-usd=0.5", "--max-steps=20", "--json", status=3).json
    cost = task["usage"]["cost_usd"]
    assert task["usage"]["estimated"] and 0.5 <= cost < 0.5 + cost / len(model.requests)
    assert "$0.5, by an estimated price" in task["error"]["message"]


def test_a_batchs_total_is_marked_as_an_estimate(chain, cli, project):
    chain(["Hi."], engines=["codex-cli"], a={"model": "gpt-9-sol"})
    (project / "rows.txt").write_text("Hello\n")
    assert "~$" in cli("task", "--batch", "rows.txt").err
    assert [batch["estimated"] for batch in cli("batches", "--json").json] == [True]


def test_they_keep_their_editing_tools_under_the_rule_of_init_and_doctor_says_when_not(chain, cli, project):
    key = "dummy-key-0123456789abcdef"
    write, patch = Call("write_file", path="a.txt", content="x"), Call.patch("*** Add File: b.txt", "+x")
    guess = Call.patch("*** Update File: .env", "@@", "-KEY=dummy", "+KEY=")
    claude, codex = chain(
        [write, "Done."], [guess, patch, "Done."], engines=["claude-cli", "codex-cli"], a={"api_key": key}
    )

    def warnings():
        chain([], engines=["claude-cli"], a={"api_key": key, "path": "absent"})  # spares doctor's hand-over
        found = cli("doctor", "--json", status=1).json["setup"]
        return [finding["text"] for finding in found if "own file tools" in finding["text"]]

    cli("init")
    (project / ".env").write_text(f"KEY={key}\n")
    for provider in "ab":
        cli("task", "Go", "--provider", provider)
    assert "File created successfully" in claude.requests[-1].results[0]  # in Claude Code's own words
    assert "Success" in codex.requests[-1].results[-1] and key not in codex.requests[-1]
    assert {"a.txt", "b.txt"} <= {path.name for path in project.iterdir()}
    assert warnings() == []
    (project / ".env.local").write_text(f"KEY={key}\n")
    assert ".env.local holds a provider's key" in warnings()[0]
