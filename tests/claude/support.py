"""What several of the Claude tests need."""

from tests.support import descendants
from veil.core.events import Used
from veil.core.messages import Image, Notice
from veil_engines.claude.engine import ClaudeEngine

PIXEL = Image(
    "image/png",
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mP8z8DwHwAFBQIAX8jx0gAAAABJRU5ErkJggg==",
)


def running():
    return descendants("claude")


class Recorder:
    """Notes what the engine emits, once the runtime has taken it."""

    def __init__(self, monkeypatch):
        self.events, run = [], ClaudeEngine.run
        events = self.events

        class Watched:
            def __init__(self, turn):
                self._turn = turn

            def __getattr__(self, name):
                return getattr(self._turn, name)

            async def emit(self, *emitted):
                await self._turn.emit(*emitted)
                events.extend(emitted)

        monkeypatch.setattr(ClaudeEngine, "run", lambda engine, turn: run(engine, Watched(turn)))

    def of(self, kind):
        return [event for event in self.events if isinstance(event, kind)]

    def warnings(self):
        return [notice.text for notice in self.of(Notice) if notice.kind == "warning"]

    def metered_usd(self):
        return sum(used.usage.cost_usd or 0 for used in self.of(Used) if used.metered)
