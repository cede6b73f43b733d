"""The agents of a folder, as other programs are told of them."""

from dataclasses import dataclass

from veil.core.errors import SettingsError
from veil.core.tasks import AgentMode
from veil.runtime import routing
from veil.settings.loading import Configuration


@dataclass(frozen=True, slots=True)
class ListedAgent:
    name: str
    chain: list[str]
    description: str = ""
    error: str | None = None
    """Why its files cannot be used."""


def listed(config: Configuration, mode: AgentMode = "chat") -> list[ListedAgent]:
    """One broken agent does not hide the others."""

    def one(name: str) -> ListedAgent:
        chain = routing.configured(config.settings, name)
        try:
            return ListedAgent(name, chain, config.agent(name, mode).description)
        except SettingsError as error:
            return ListedAgent(name, chain, error=str(error))

    return [one(name) for name in config.agent_names()]
