"""Long sessions, search, long lists, and reports that say what happened."""

import re
import subprocess
import threading

import anyio
from playwright.async_api import expect

from tests.external.web.pages import box, button, check_layout, link_to, opened, send, until, visit
from tests.server.running import TOKEN, served
from veil.core.messages import Message, Text, ToolCall, ToolResult, user_message
from veil.core.sessions import SessionInfo
from veil.testing import Call, End, Fail


def long_history():
    for number in range(1000):
        yield user_message(f"Question {number}")
        yield Message("assistant", (Text(f"Answer {number}"), ToolCall("c", "bash", {"command": "ls"})), "a")
        found = "noise\n" * 200 + "修复了数据库连接的问题\nreconnectTimeout\n" + "noise\n" * 200
        yield Message("tool", (ToolResult("c", (found if number == 300 else "") + f"result {number}"),))


async def test_a_long_session_and_searching_in_it(browser, chain, project):
    chain([])
    async with served() as api, opened(browser, link_to(api)) as page:
        add, info = api.runtime.sessions.add, SessionInfo(session_id="", cwd=str(project), title="Long")
        long = (await add(info, list(long_history()))).session_id
        await add(SessionInfo(session_id="", cwd=str(project), title="Newer"), [user_message("Hello")])
        await visit(page, f"/sessions/{long}")
        await expect(page.get_by_role("heading", name="Long")).to_be_visible()
        await expect(page.get_by_text("result 999")).to_be_in_viewport()
        assert await page.locator(".prompt").count() < 40

        async def shown():
            """The numbers of the questions that are loaded. Each call has its own result."""
            runs = await page.locator(".run:not(:has(+ .gap)) :is(.prose, .outcome)").all_inner_texts()
            numbers = [int(text.split()[1]) for text in runs[::2]]
            assert runs[1::2] == [f"result {number}" for number in numbers]
            return numbers

        oldest = page.get_by_text(f"Answer {(first := (await shown())[0])}")
        await oldest.scroll_into_view_if_needed()
        await expect(page.get_by_text(f"Answer {first - 5}")).to_be_attached()
        await expect(oldest).to_be_in_viewport()
        assert (numbers := await shown()) == list(range(numbers[0], 1000))

        for words in ("数据", "connectTime"):
            await visit(page, "/")
            await page.get_by_label("Search sessions").fill(words)
            await page.keyboard.press("Enter")
            await expect(page.locator(".found")).to_be_in_viewport()
            marked = """() => [...CSS.highlights.get("found")].map((range) => {
                const { x, y } = range.getBoundingClientRect();
                return [String(range), document.elementFromPoint(x + 2, y + 4).tagName];
            })"""
            assert await page.evaluate(marked) == [[words, "PRE"]]
        await check_layout(page, "match")
        newest = max(number for number in await shown() if number < 900)
        await page.get_by_text(f"Answer {newest}").scroll_into_view_if_needed()
        await expect(page.get_by_text(f"Answer {newest + 5}")).to_be_attached()
        await expect(page.get_by_text(f"Answer {newest}")).to_be_in_viewport()

        await page.get_by_label("Search sessions").fill("")
        await button(page, "Fork").click()
        await expect(page.locator("#sessions a").first).to_contain_text("fork")
        await page.get_by_role("link", name="forked from").click()
        await expect(page).to_have_url(re.compile(f"{long}$"))


async def test_a_batch_crowds_nothing_out_and_its_failures_are_one_click_away(browser, chain):
    mended = threading.Event()

    def reply(seen):
        if seen.prompt == "My own task" and not seen.results:
            return Call("agent_spawn", prompt="A helper's job")
        return Fail(400) if seen.prompt.endswith(("f7.py", "f53.py")) and not mended.is_set() else "Done."

    chain(reply)
    async with served(queue=True) as api, opened(browser, link_to(api)) as page:
        await api.say(await api.new_session(), "My own chat")
        await api.ended(await api.ok("POST", "/tasks", {"prompt": "My own task"}))
        prompts = [
            f"{'Add type hints, and keep the style. ' * 12}The file is f{row}.py" for row in range(1, 56)
        ]
        batch = await api.ok("POST", "/batches", {"title": "Hints", "prompts": prompts, "concurrency": 20})
        await api.until(f"/batches/{batch['batch_id']}", lambda now: now["done"] == 55)
        await page.reload()
        await visit(page, "/tasks")
        await expect(page.locator("#sessions .title")).to_have_text(["My own task", "My own chat"])
        await expect(page.locator("tbody a")).to_have_text(["My own task"])

        await page.get_by_role("link", name="2 failed").click()
        await expect(page.locator("td[data-name=Row]")).to_have_text(["7", "53"])
        await expect(page.locator("tbody a")).to_contain_text(["f7.py", "f53.py"])
        await check_layout(page, "batch")
        mended.set()
        await button(page, "Resume").first.click()
        await expect(page.locator(".batch a.badge")).to_contain_text(["54 completed", "1 failed"])


async def test_hand_overs_cooldowns_and_usage(browser, chain):
    spent = End(input_tokens=12_345, output_tokens=67, cached_tokens=11_111)
    chain(
        [Fail.usage_limit()],
        [Fail.usage_limit()],
        lambda seen: ["Done.", spent],
        a={"model": "small"},
        routing={"default": "a/large", "fallback": ["b", "c"]},
    )
    async with served() as api, opened(browser, link_to(api)) as page:
        await expect(box(page)).to_be_visible()
        await send(page, "Go")
        await until(page, "completed")
        await expect(page.locator(".switch header").last).to_have_text("Engine changedb→c")
        await check_layout(page, "hand-overs")
        session = page.url.partition("#")[2]

        await visit(page, "/providers")
        await expect(page.locator("tbody tr").first).to_contain_text("large in cooldown")

        await visit(page, "/usage")
        cells = page.locator("tbody tr").first.locator("td")
        await expect(cells).to_have_text(["c", "1", "12,345", "11,111", "67", "unknown"])
        await expect(page.locator("main")).not_to_contain_text("$0.00")
        await api.say(session, "Again")
        await expect(cells).to_have_text(["c", "2", "24,690", "22,222", "134", "unknown"])


async def test_the_reference_has_an_example_that_follows_a_task_to_its_end(browser, chain):
    chain(["All done."])
    async with served(queue=True) as api, opened(browser, f"{api.base_url}/docs") as page:
        example = await page.locator("pre").first.inner_text()
        assert f":{api.base_url.port}" in example
        done = await anyio.run_process(
            ["sh", "-ec", f"VEIL_TOKEN={TOKEN}\n{example}"], stdin=subprocess.DEVNULL
        )
    last = done.stdout.decode().strip().split("\n\n")[-1]
    assert last.startswith("event: state") and '"status":"completed","output":"All done."' in last
