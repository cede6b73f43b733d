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
def run():
    """Runs one turn in a fresh runtime, and gives its task and the stored messages."""

    async def run(prompt="Go.", after=None, tools=(), **options):
        async with (
            open_runtime(tools=tools) as runtime,
            runtime.session(after and after.session_id) as session,
        ):
            return await session.run(prompt, TurnOptions(**options)), list(session.messages)

    return run
