"""Whether the web page is as quick with a long session as with a short one."""

import subprocess
from collections.abc import Iterator
from functools import partial
from statistics import median
from typing import TYPE_CHECKING

from benchmarks import clients
from benchmarks.figures import Row, Setup, interleaved
from benchmarks.room import VEIL, Invalid, open_room

if TYPE_CHECKING:
    from playwright.sync_api import Browser

SHORT, LONG = 40, 10_000
_TYPED = "Now do the same for the other module, and run the tests again."

_OPEN = """async ([session, last]) => {
    const painted = () => new Promise((resolve) => requestAnimationFrame(() => setTimeout(resolve)));
    const began = performance.now();
    location.hash = `/sessions/${session}`;
    while (!document.querySelector(".transcript")?.lastChild?.textContent.includes(last)) {
        if (performance.now() - began > 60000) return null;
        await painted();
    }
    await painted();
    return performance.now() - began;
}"""


def page(setup: Setup) -> Iterator[Row]:
    """Opening a session of 10,000 messages in Chromium, and typing in it, against one of 40."""
    from playwright.sync_api import sync_playwright  # only the `dev` extra has it

    with open_room() as room, sync_playwright() as playwright:
        clients.configure_veil(room, "http://127.0.0.1/never-asked")
        ids = {size: room.ask("long_session.py", size) for size in (SHORT, LONG)}
        browser = playwright.chromium.launch(executable_path="/usr/bin/chromium", env={**room.environment})
        serve = [VEIL, "serve", "--port", "0"]
        with room.start(serve, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as server:
            assert server.stdout is not None
            link = server.stdout.readline().decode().split()[1]
            visits = {str(size): partial(_visit, browser, link, id, size) for size, id in ids.items()}
            interleaved(visits, 1)
            short, long = interleaved(visits, setup.rounds * 3).values()
    for measure, target in (("open", 2), ("CPU per key", 1.25)):
        before, after = (median(visit[measure] for visit in visits) for visits in (short, long))
        yield Row(f"Page, {LONG:,} messages: {measure}", "ms", after, str(SHORT), before, target)


def _visit(browser: "Browser", link: str, session: str, size: int) -> dict[str, float]:
    with browser.new_context() as context:
        tab = context.new_page()
        tab.goto(link)
        tab.wait_for_selector("textarea")
        if (opening := tab.evaluate(_OPEN, [session, f"Message {size}."])) is None:
            raise Invalid("The session's last message was not shown.")
        meter = context.new_cdp_session(tab)
        meter.send("Performance.enable", {"timeDomain": "threadTicks"})

        def busy() -> float:
            metrics = meter.send("Performance.getMetrics")["metrics"]
            return next(float(each["value"]) for each in metrics if each["name"] == "TaskDuration")

        tab.wait_for_timeout(300)
        before = busy()
        tab.keyboard.type(_TYPED, delay=17)  # a frame for each key
        seconds = busy() - before
        if tab.input_value("textarea") != _TYPED:
            raise Invalid("The keys did not reach the message box.")
    return {"open": opening, "CPU per key": seconds * 1000 / len(_TYPED)}
