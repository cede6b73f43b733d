from contextlib import ExitStack

import pytest

from tests.support import configure
from veil.app import open_runtime
from veil.core.tasks import TurnOptions
from veil.testing import ScriptedModel, script


@pytest.fixture
def model():
    with ScriptedModel(script()) as model:
        configure(providers={"a": model.provider()})
        yield model
    assert model.flaws == []


@pytest.fixture
def serve():
    """`serve(*replies, vendor=..., window=..., **settings)` makes a scripted model the only provider."""
    with ExitStack() as stack:

        def serve(*replies, vendor=None, window=None, **settings):
            model = stack.enter_context(ScriptedModel(script(*replies), vendor=vendor, context_window=window))
            configure(providers={"a": model.provider(**settings)})
            return model

        yield serve


@pytest.fixture
def notices():
    """Those of all turns that `run` has run."""
    return []


@pytest.fixture
def run(notices):
    """Runs one turn in a fresh runtime, and gives its task and the stored messages."""

    async def run(prompt="Go.", after=None, tools=(), **options):
        async with (
            open_runtime(tools=tools) as runtime,
            runtime.session(after and after.session_id) as session,
        ):
            session.subscribe(lambda event: event.type == "notice" and notices.append(event.text))
            return await session.run(prompt, TurnOptions(**options)), list(session.messages)

    return run
