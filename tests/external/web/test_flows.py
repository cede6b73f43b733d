"""The main flows, in Chromium."""

import re
import signal
import subprocess
import threading

from playwright.async_api import expect

import veil
from tests.external.web.pages import check_layout, link_to, opened, send
from tests.server.running import TOKEN, command, served
from tests.support import VEIL, configure
from veil.testing import Call, End, Fail, Pause, ScriptedModel, Think, script


async def test_a_session_goes_from_the_terminal_through_the_browser_and_a_failover_to_python(
    browser, project
):
    (project / "retry.py").write_text("def delay(attempt):\n    return 2**attempt\n")
    watched, streamed = threading.Event(), threading.Event()
    edit = Call("edit_file", path="retry.py", old_string="2**attempt", new_string="min(2**attempt, 60)")
    check = "python -c 'import retry; print(retry.delay(20))' | tee -a runs"

    def finish(seen):
        assert "Why do retries stall" in seen and "60" in seen.results[-1]
        answer = (
            "The cap is in, and `delay(20)` now returns **60**. The check had run, so I did not repeat it."
        )
        return [answer[:14], Pause(streamed), answer[14:]]

    claude = script(
        Call("read_file", path="retry.py"),
        [Pause(watched), "`delay()` doubles with no upper bound, so the 20th attempt waits **12 days**."],
        edit,
        Call("bash", command=check),
        Fail.usage_limit(),
    )
    with ScriptedModel(claude) as first, ScriptedModel(script(finish)) as second:
        configure(providers={"claude": first.provider("claude-cli"), "codex": second.provider("codex-cli")})
        terminal = subprocess.Popen(
            [*VEIL, "task", "Why do retries stall for days?"], stdin=subprocess.DEVNULL
        )
        with terminal, command() as server:
            try:
                async with opened(browser, server.greeting.split()[1]) as page:
                    await page.get_by_role("link", name="Why do retries stall").click()
                    assert "token" not in page.url
                    await expect(page.locator(".call")).to_contain_text("retry.py")
                    await expect(page.locator(".status")).to_contain_text("running")
                    watched.set()
                    await expect(page.locator(".prose strong")).to_have_text("12 days")
                    await expect(page.locator(".status")).to_contain_text("completed")

                    await send(page, "Cap it at a minute, and check that it works.")
                    await expect(page.locator(".draft")).to_have_text("The cap is in,")
                    streamed.set()
                    await expect(page.locator(".run").last).to_contain_text("did not repeat it")
                    await expect(page.locator(".switch header")).to_have_text("Engine changedclaude→codex")
                    await expect(page.locator(".switch p")).to_contain_text("claude hit its usage limit")
                    await expect(page.locator(".diff .inserted")).to_contain_text("min(2**attempt, 60)")
                    await expect(page.locator(".status")).to_contain_text("completed")
                    await expect(page.locator("#cooldowns")).to_have_text("1 in cooldown")
                    await check_layout(page, "web")
                    session_id = page.url.rpartition("/")[2]

                    server.send_signal(signal.SIGINT)
                    await expect(page.locator(".status")).to_contain_text("The connection is lost")
                    assert server.wait(60) == 130
            finally:
                watched.set()
        assert terminal.returncode == 0
    assert (project / "runs").read_text() == "60\n"
    async with veil.open_runtime() as runtime:
        messages = await runtime.messages(session_id)
    assert [m.provider for m in messages if m.role == "assistant"] == ["claude"] * 4 + ["codex"]
    assert len([m for m in messages if m.role == "user" and not m.automatic]) == 2


async def test_a_conversation_by_keyboard_in_which_all_text_stays_text(browser, chain, project):
    markup = '<img src="http://127.0.0.1:9/a.png" onerror="document.title = 1"><script>1</script>'
    answer = (
        f"## Report\n\n{markup} ![b](http://127.0.0.1:9/b.png) [c](javascript:1)\n\n"
        "| a | b |\n|---|--:|\n| 1 | 2 |\n\n- one\n- two\n\n```python\ndef f(x):\n    return 'y'  # z\n```"
    )
    write = Call("write_file", path="a.html", content=markup + "\n")
    steered = threading.Event()
    (a,) = chain(
        [
            [Think("Let me see."), write],
            write,
            Call("ask_user", question=markup, options=["Left", "Right"]),
            answer,
            ["Working", Pause(steered)],
            ["Hurrying", Pause(threading.Event())],
            "Resumed.",
        ],
        mode="default",
    )
    async with served() as api, opened(browser, link_to(api).partition("#")[0]) as page:
        for token in ("wrong", TOKEN):
            await page.locator("#token").fill(token)
            await page.keyboard.press("Enter")
            await expect(page.locator("#refused" if token == "wrong" else "#app")).to_be_visible()
        await expect(page.locator("#sessions")).to_have_text("No sessions yet.")
        await expect(page.get_by_label("Message")).to_be_focused()
        await check_layout(page, "start")
        await send(page, markup)

        await expect(page.locator(".request .inserted")).to_contain_text(markup)
        await check_layout(page, "approval")
        await page.get_by_label("Reason, if you deny").fill("ok")
        await page.keyboard.press("Enter")
        await expect(page.locator(".call .outcome").first).to_have_text("denied")
        await expect(page.get_by_label("Reason, if you deny")).to_have_value("")
        assert not (project / "a.html").exists()
        await page.get_by_role("button", name="Allow once").press("Enter")
        await page.get_by_role("button", name="Right").press("Enter")
        await expect(page.locator(".prose")).to_contain_text(markup)
        await expect(page.locator(".prose td.md-right")).to_have_text("2")
        assert await page.locator("main :is(img, script, a[href^=javascript])").count() == 0
        assert "Right" in a.requests[-1].results[-1] and (project / "a.html").exists()

        await page.emulate_media(color_scheme="dark")
        await expect(page.locator("body")).to_have_css("background-color", "rgb(22, 24, 29)")
        await check_layout(page, "markdown")

        await expect(page.locator(".status")).to_contain_text("completed")
        await send(page, "More")
        await expect(page.locator(".draft")).to_have_text("Working")
        await expect(page.get_by_role("button", name="Steer")).to_be_visible()
        async with page.expect_response("**/messages"):
            await send(page, "Faster")
        steered.set()
        await expect(page.locator(".draft")).to_have_text("Hurrying")
        await page.keyboard.press("Escape")
        await page.get_by_role("button", name="Resume").click()
        await expect(page.locator(".prose").last).to_have_text("Resumed.")
        await expect(page.locator(".status")).to_contain_text("completed")

        await page.get_by_role("button", name="Take back").nth(1).click()
        await page.get_by_role("dialog").get_by_role("button", name="Take back").click()
        await expect(page.locator(".prompt")).to_have_count(1)
        await expect(page.get_by_label("Message")).to_have_value("More")

        await page.get_by_role("button", name="Rename").click()
        await page.get_by_label("Title").fill("Walrus")
        await page.keyboard.press("Enter")
        await expect(page).to_have_title("Walrus · Veil")
        await page.keyboard.press("/")
        await page.keyboard.type("nowhere")
        await expect(page.locator("#sessions")).to_have_text("No session has these words.")
        for words, shown in (("walr", "project"), ("Report", "## Report")):
            await page.get_by_label("Search sessions").fill(words)
            await expect(page.locator("#sessions a")).to_contain_text(shown)
        await page.keyboard.press("ArrowDown")
        await expect(page.locator("#sessions a")).to_be_focused()

        await api.ok("DELETE", page.url.partition("#")[2])
        await expect(page.locator("main")).to_contain_text("This session has been deleted")
        await page.reload()
        await expect(page.locator("main")).to_contain_text("There is no session")


async def test_tasks_batches_providers_usage_and_the_reference(browser, chain):
    hold = threading.Event()

    def reply(seen):
        return [*[Pause(hold)] * ("slow" in seen.prompt), "Done.", End(cost_usd=0.25)]

    chain([["Done.", End(cost_usd=0.5)], Fail.usage_limit()], reply)
    async with served(queue=True) as api, opened(browser, link_to(api)) as page:
        for view, words in (
            ("Usage", "Nothing spent"),
            ("Approvals", "Nothing is waiting"),
            ("Tasks", "No tasks"),
        ):
            await page.get_by_role("link", name=view).click()
            await expect(page.locator(".empty")).to_contain_text(words)
        await page.get_by_label("A job for the background").fill("Tidy the changelog")
        await page.keyboard.press("Enter")
        await expect(page.get_by_role("row", name="Tidy")).to_contain_text("completed")

        prompts = ["Fix api.py", "Fix cli.py", "Fix slow.py"]
        await api.ok("POST", "/batches", {"title": "Type hints", "prompts": prompts, "concurrency": 1})
        await expect(page.get_by_role("progressbar")).to_have_attribute("aria-valuenow", "2")
        await check_layout(page, "tasks")
        await page.get_by_role("link", name="Type hints").click()
        await expect(page.get_by_role("heading", name="Batch", exact=True)).to_be_visible()
        hold.set()
        await expect(page.get_by_role("row", name="slow.py")).to_contain_text("completed")

        await page.get_by_role("link", name="Providers").click()
        await expect(page.get_by_role("row", name="in cooldown")).to_contain_text("quota")
        await check_layout(page, "providers")
        await page.get_by_role("button", name="Clear").click()
        await expect(page.get_by_text("no cooldown")).to_have_count(2)

        await page.get_by_role("link", name="Usage").click()
        await expect(page.locator(".bar[role]")).to_have_attribute(
            "aria-label", re.compile(r"a: \$0.50\nb: \$0.75")
        )
        await expect(page.locator(".figure").first).to_contain_text("$1.25")
        await page.locator(".bar[role]").focus()
        await check_layout(page, "usage")

        await page.get_by_role("link", name="API reference").click()
        await page.get_by_text("Create Task").click()
        await expect(page.locator("details[open]")).to_contain_text("Run on this provider alone.")
        await check_layout(page, "reference")
