"""How the flags, the agent and the caller's wishes combine."""

import pytest

from tests.support import configure
from veil.core.errors import UsageError
from veil.core.tasks import TurnOptions
from veil.mcp_server.bounds import options_for
from veil.settings.agent import Agent
from veil.settings.loading import load
from veil.settings.sections import Limits


@pytest.fixture
def config(project):
    entry = {"type": "openai", "base_url": "http://127.0.0.1:1/v1", "model": "m"}
    configure("acceptEdits", providers={"a": entry, "b": entry})
    return load(project)


@pytest.mark.parametrize(
    ("flag", "own", "wanted", "mode"),
    [
        (None, "bypassPermissions", None, "acceptEdits"),
        ("bypassPermissions", None, None, "bypassPermissions"),
        ("bypassPermissions", None, "default", "default"),
        ("bypassPermissions", "plan", None, "plan"),
        ("plan", "acceptEdits", None, "plan"),
    ],
)
def test_the_strictest_mode_holds(config, flag, own, wanted, mode):
    flags, wishes = TurnOptions(permission_mode=flag), TurnOptions(permission_mode=wanted)
    assert options_for(config, Agent(permission_mode=own), flags, wishes).permission_mode == mode


def test_limits_and_a_fixed_provider_cannot_be_lifted(config):
    agent, flags = Agent(limits=Limits(max_usd=1)), TurnOptions(provider="a", max_steps=5)
    options = options_for(config, agent, flags, TurnOptions(max_steps=50, max_usd=10))
    assert (options.max_steps, options.max_usd) == (5, 1)
    with pytest.raises(UsageError, match="provider a alone"):
        options_for(config, agent, flags, TurnOptions(provider="b"))
