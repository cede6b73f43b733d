"""The order of messages. `cat` plays the app-server, since the real one shows each order only by chance."""

import anyio
import pytest

from veil_engines.codex.feed import Feed
from veil_engines.codex.rpc import Connection

METHODS = {
    "C": "currentTime/read",
    "i": "item/completed",
    "u": "thread/tokenUsage/updated",
    "l": "account/rateLimits/updated",
}
LETTERS = {method: letter for letter, method in METHODS.items()}


async def passed_on(sent):
    async with await anyio.open_process(["cat"]) as process, anyio.create_task_group() as group:
        rpc = Connection(process)
        group.start_soon(rpc.listen)
        for letter in sent:
            await rpc.send(method=METHODS[letter], params={"threadId": "t", "turnId": "1"})
            await rpc.send(method=METHODS["u"], params={"threadId": "t", "turnId": "an earlier one"})
        feed = Feed(rpc, "t", "1")
        letters = [LETTERS[(await feed.next()).method] for _ in sent]
        await process.stdin.aclose()
    rpc.close()
    return "".join(letters)


@pytest.mark.parametrize(
    ("sent", "expected"),
    [
        ("CiulCi", "CiulCi"),
        ("CiCuli", "CiuCli"),
        ("CCiuli", "CiuCli"),
        ("CiuClCiul", "CiuCliuCl"),  # the late limits of one step do not close the next
        ("CCilCil", "CilCilC"),  # a provider that states no usage
        ("CCiuCiu", "CiuCiuC"),  # or no limits
    ],
)
async def test_the_clock_waits_for_the_tally_of_the_step_before(monkeypatch, sent, expected):
    monkeypatch.setattr("veil_engines.codex.feed._LATE_SECONDS", 3600)
    assert await passed_on(sent) == expected


async def test_the_clock_goes_through_when_no_tally_comes(monkeypatch):
    monkeypatch.setattr("veil_engines.codex.feed._LATE_SECONDS", 0.01)
    assert await passed_on("CiC") == "CiC"
