"""A click acts on what was seen, a request acts once, what is shown runs, and nothing typed is lost."""

import re
import signal
import subprocess
import threading

import anyio
from playwright.async_api import expect

from tests.external.web.pages import (
    PHONE,
    box,
    button,
    check_layout,
    link_to,
    opened,
    paste_image,
    send,
    until,
    visit,
)
from tests.server.running import command, served
from tests.support import VEIL
from veil.testing import Call, Pause

SCROLL_AND_CLICK = """async (button) => {
    while (button.ariaDisabled) await new Promise(requestAnimationFrame);
    button.closest(".scroller").scrollTop -= 20;
    button.dispatchEvent(new MouseEvent("click", { bubbles: true, cancelable: true, detail: 1 }));
}"""
"""Within one frame, so the click comes before the browser has reported the scroll."""


async def click_twice(page, first, second):
    """As a double click, and as two clicks, the second of them as soon as `second` has come in its place."""
    await first.click(trial=True)
    place = await first.bounding_box()
    await page.mouse.move(place["x"] + place["width"] / 2, place["y"] + place["height"] / 2)
    await page.evaluate(
        """selector => new MutationObserver((_, observer) => {
            const found = document.querySelector(selector);
            if (!found) return;
            observer.disconnect();
            found.dispatchEvent(new MouseEvent("click", { bubbles: true, cancelable: true, detail: 1 }));
        }).observe(document.body, { subtree: true, childList: true })""",
        second,
    )
    await page.mouse.down()
    await page.mouse.up()
    await page.locator(second).hover()
    await expect(page.locator(second)).to_be_enabled()
    await page.mouse.down(click_count=2)
    await page.mouse.up(click_count=2)


async def hold_up(page, url):
    """The next such request waits for the event that this returns."""
    held = anyio.Event()

    async def slowly(route):
        await held.wait()
        await route.continue_()

    await page.route(url, slowly, times=1)
    return held


async def test_approvals_and_the_mode(browser, chain, project):
    (project / "precious").touch()
    long = Call("write_file", path="notes/long.txt", content="line\n" * 300)
    chain(
        [
            Call("bash", command="touch listed"),
            Call("write_file", path="precious", content="gone"),
            long,
            "Refused twice.",
            ["Working", Pause(threading.Event())],
            Call("bash", command="touch unasked"),
            ["Still working", Pause(threading.Event())],
            Call("bash", command="touch asked"),
            "Allowed.",
        ],
        mode="default",
    )
    async with served() as api, opened(browser, link_to(api)) as page:
        await expect(page.get_by_label("Permission mode")).to_have_value("default")
        await send(page, "Tidy up")
        await until(page, "waiting")
        await expect(page).to_have_title("(1) Waiting · Tidy up · Veil")
        await expect(page.locator("#sessions .badge")).to_have_text("waiting")
        first = await button(page, "Allow once").get_attribute("data-acts")
        await click_twice(
            page, button(page, "Allow once"), f'[data-acts^="Allow once"]:not([data-acts="{first}"])'
        )

        await page.get_by_label("Reason, if you deny").fill("Keep it")
        await page.reload()
        await expect(page.get_by_label("Reason, if you deny")).to_have_value("Keep it")
        assert (project / "listed").exists() and (project / "precious").read_text() == ""
        await button(page, "Deny").click()

        await expect(page.locator(".request .asked")).to_contain_text("notes/long.txt")
        for seen in (page.locator(".request .asked"), button(page, "Allow once")):
            await expect(seen).to_be_in_viewport(ratio=1)
        await check_layout(page, "long-approval")
        await button(page, "Deny").click()
        await until(page, "completed")
        await expect(page).to_have_title("Tidy up · Veil")

        await page.get_by_label("Permission mode").select_option("Never ask")
        await send(page, "Go on")
        await expect(page.locator(".draft")).to_have_text("Working")
        await page.reload()  # in mid-reply
        await expect(page.locator(".draft")).to_have_text("Working")
        await expect(page.locator(".call .outcome")).to_have_text(["[No output]", "denied", "denied"])
        await box(page).dispatch_event("keydown", {"key": "Escape", "isComposing": True})
        await box(page).dispatch_event("keydown", {"key": "Escape", "keyCode": 229})
        await page.reload()
        await until(page, "running")
        await button(page, "Stop").click()
        await until(page, "interrupted")
        await page.reload()
        await expect(page.get_by_label("Permission mode")).to_have_value("bypassPermissions")
        await button(page, "Resume").click()
        await expect(page.locator(".draft")).to_have_text("Still working")
        assert (project / "unasked").exists()

        await button(page, "Stop").click()
        await page.get_by_label("Permission mode").select_option("Ask first")
        await button(page, "Resume").click()
        await expect(page.locator(".request")).to_contain_text("touch asked")
        await button(page, "Allow always").evaluate(SCROLL_AND_CLICK)
        await until(page, "completed")
        assert (project / "asked").exists()
        assert "bash(touch asked)" in (project / ".veil/settings.local.json").read_text()


async def test_messages_arrive_once_and_with_their_images(browser, chain):
    go_on = threading.Event()
    (model,) = chain(lambda seen: ["Heard.", *[Pause(go_on)] * (seen.prompt == "one")])
    async with served() as api, opened(browser, link_to(api)) as page:
        held = await hold_up(page, "**/messages")
        await send(page, "one")
        await paste_image(page)
        async with page.expect_response(lambda r: "/messages" in r.url and "two" in r.request.post_data):
            await send(page, "two")
            await box(page).fill("not sent yet")
            held.set()
        go_on.set()
        await until(page, "completed")
        await expect(page.locator(".prompt .text")).to_have_text(["one", "two"])
        await expect(page.locator(".prompt").last.locator("img")).to_have_count(1)
        await expect(box(page)).to_have_value("not sent yet")
        session = page.url.partition("#")[2]
        turns = f"/tasks?session_id={session.rpartition('/')[2]}"
        assert len(await api.ok("GET", turns)) == 1 and len(await api.ok("GET", "/sessions")) == 1

        async def lose_the_reply(route):
            await route.fetch()
            await route.abort()

        await page.route("**/messages", lose_the_reply, times=1)
        await send(page, "three")
        await expect(page.locator("#toast")).to_contain_text("does not answer")
        await page.reload()
        await expect(box(page)).to_have_value("three")
        async with page.expect_response("**/messages"):
            await box(page).press("Enter")
        await expect(box(page)).to_have_value("")
        await until(page, "completed")
        assert len(await api.ok("GET", turns)) == 2

        await paste_image(page)
        await visit(page, "/usage")
        await page.go_back()
        await page.reload()
        await expect(page.locator(".attachments")).to_contain_text("shot.png")
        await box(page).press("Enter")
        await expect(page.locator(".prompt .text")).to_have_text(["one", "two", "three", ""])
        await expect(page.locator(".prose").last).to_be_visible()
        await api.until(turns, lambda tasks: [task["status"] for task in tasks] == ["completed"] * 3)
        assert len(model.requests[-1].images) == 2

        await button(page, "Take back").last.click()
        await page.get_by_role("dialog").get_by_role("button", name="Take back").click()
        await expect(page.locator(".prompt")).to_have_count(3)
        await expect(page.locator(".attachments button")).to_have_count(1)


async def test_queueing_cancelling_and_answering_tasks(browser, chain):
    def reply(seen):
        if seen.prompt.startswith("Slow"):
            return ["Working", Pause(threading.Event())]
        return f"Took {seen.results[-1]}" if seen.results else Call("ask_user", question="Which colour?")

    (model,) = chain(reply)
    async with served(queue=True) as api, opened(browser, link_to(api)) as page:
        await visit(page, "/tasks")
        held = await hold_up(page, "**/v1/tasks")
        await send(page, "Slow job\nwith a second line")
        await send(page, "Paint it")
        await box(page).fill("A third")
        held.set()
        slow, asking = (page.get_by_role("row", name=name) for name in ("Slow job", "Paint it"))
        await expect(asking).to_contain_text("waiting")
        await expect(slow).to_contain_text("running")
        await page.reload()
        await expect(box(page)).to_have_value("A third")

        await click_twice(page, slow.get_by_role("button", name="Cancel"), '[data-acts^="Resume"]')
        await page.set_viewport_size(PHONE)
        await page.get_by_role("button", name="Menu").click()
        await check_layout(page, "menu")
        await page.get_by_role("link", name="Approvals").click()
        await expect(page.locator(".request")).to_contain_text("Which colour?")
        await check_layout(page, "approvals")
        await page.locator(".request a").click()
        await expect(page.locator(".composer .primary")).to_have_text("Answer")
        await check_layout(page, "question")
        await send(page, "Green")
        await expect(page.locator(".prose")).to_contain_text("Green")
        await until(page, "completed")
        assert [task["status"] for task in await api.ok("GET", "/tasks")] == ["completed", "cancelled"]
        assert [seen.prompt for seen in model.requests].count("Slow job\nwith a second line") == 1

        task = await api.ok("POST", "/tasks", {"prompt": "Paint the door"})
        await api.until(f"/tasks/{task['task_id']}", lambda now: now["status"] == "waiting")
        await visit(page, f"/sessions/{task['session_id']}")
        await page.locator(".status").get_by_role("button", name="Cancel").click()
        await until(page, "cancelled")
        await expect(page.locator(".request")).to_have_count(0)


async def test_another_process_that_asks_and_a_server_that_restarts(browser, chain):
    chain([Call("bash", command="touch it")], mode="default")
    asking = "import anyio, veil\n" + ASKING
    with subprocess.Popen([VEIL[0], "-c", asking]) as terminal, command() as server:
        try:
            link = server.greeting.split()[1]
            async with opened(browser, link) as page:
                await page.get_by_role("link", name="From a terminal").click()
                await until(page, "waiting")
                await expect(page).to_have_title(re.compile(r"^\(1\) Waiting"))
                await expect(page.locator(".request")).to_contain_text("in the terminal")
                await expect(page.locator(".request button")).to_have_count(0)

                await box(page).fill("Half a thought")
                await page.set_viewport_size(PHONE)
                server.send_signal(signal.SIGINT)
                await expect(page.locator("#offline")).to_be_in_viewport()
                await check_layout(page, "offline")
                server.wait(60)
                with command("--port", re.search(r":(\d+)", link)[1]) as again:
                    await expect(page.locator("#why")).to_contain_text("a new one each time it starts")
                    await check_layout(page, "token")
                    await page.locator("#token").fill(again.greeting.split()[1])
                    await page.keyboard.press("Enter")
                    await until(page, "waiting")
                    await expect(page.locator("#offline")).to_be_hidden()
                    await page.reload()
                    await expect(box(page)).to_have_value("Half a thought")
        finally:
            terminal.kill()


ASKING = """
async def main():
    async with veil.open_runtime(on_approval=lambda approval: anyio.sleep_forever()) as runtime:
        await runtime.run("From a terminal")

anyio.run(main)
"""
