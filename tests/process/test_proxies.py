"""One rule for proxies, for Veil's own connections and for its children's."""

import pytest

from tests.runtime.steps import run
from veil.process.proxies import for_child, proxy_for
from veil.testing import ENGINES, Call, Fail
from veil_engines.child import environment

BOTH = {"https_proxy": "http://proxy.test:3128", "all_proxy": "socks5://proxy.test:1080"}


@pytest.mark.parametrize(
    ("url", "proxy"),
    [
        ("https://api.example.com/v1", BOTH["https_proxy"]),
        ("http://api.example.com/v1", BOTH["all_proxy"]),
        ("https://git.corp.example", None),
        ("https://8.8.4.4", None),
        ("http://localhost:11434/v1", None),
        ("http://[::1]:8080", None),
        ("http://192.168.1.7:1234", None),
        ("http://host.docker.internal", None),
    ],
)
def test_which_proxy_a_request_takes(monkeypatch, url, proxy):
    for name, value in (BOTH | {"no_proxy": "*.corp.example, 8.8.0.0/16"}).items():
        monkeypatch.setenv(name, value)
    assert proxy_for(url) == proxy


def test_a_child_is_told_the_same():
    direct = "corp.example,localhost,127.0.0.1,::1,10.0.0.2"
    assert for_child(BOTH | {"NO_PROXY": "corp.example"}, "http://10.0.0.2/v1", "https://example.com") == {
        "https_proxy": BOTH["https_proxy"],
        "no_proxy": direct,
        "NO_PROXY": direct,
    }
    assert for_child({"PATH": "/bin"}) == {"PATH": "/bin"}


def test_a_tilde_in_a_providers_env_is_the_home_folder(home):
    env = environment({"CLAUDE_CONFIG_DIR": "~/.claude-work", "PATH": "/bin:~/bin", "NOTE": "a~b"})
    assert (env["CLAUDE_CONFIG_DIR"], env["PATH"]) == (f"{home}/.claude-work", f"/bin:{home}/bin")
    assert env["NOTE"] == "a~b"


async def test_every_engine_and_web_fetch_reach_a_local_server_past_a_dead_proxy(chain, monkeypatch):
    for name in "HTTP_PROXY", "https_proxy":
        monkeypatch.setenv(name, "http://127.0.0.1:1")

    def fetch(seen):
        return seen.results[0] if seen.results else Call("web_fetch", url=f"{models[0].url}/v1/models")

    spent = [Fail.usage_limit()]
    models = chain(spent, spent, fetch, engines=ENGINES[::-1], web={"allow_private": True})
    task, _ = await run()
    assert "scripted" in task.output and all(model.requests for model in models)
