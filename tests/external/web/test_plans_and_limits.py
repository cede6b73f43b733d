"""Commands, plans, background processes, and work that limits hold up."""

import json
import re
import threading

import anyio
import psutil
from playwright.async_api import expect

from tests.external.web.pages import box, button, check_layout, link_to, opened, send, until, visit
from tests.server.running import served
from tests.support import veil, wait_for
from veil.testing import Call, End, Fail, Pause, Plan

PLAN = "## Cap the delay\n\n1. Change `retry.py`\n2. Start the server"


async def test_a_command_a_plan_and_a_process(browser, chain, project):
    (project / ".claude/commands").mkdir(parents=True)
    (project / ".claude/commands/fix-issue.md").write_text(
        "---\ndescription: Mend one issue\nargument-hint: NUMBER\n---\nMend issue $ARGUMENTS."
    )
    planner, doer = chain(
        [Call("present_plan", plan="Rewrite it all"), Call("present_plan", plan=PLAN)],
        [
            Call("write_file", path="retry.py", content="DELAY = 60\n"),
            Call("bash", command="echo $$ > pid; echo Listening; exec sleep 600", background=True),
            "It runs.",
            ["Working", Pause(threading.Event())],
        ],
        mode="default",
    )
    async with served() as api, opened(browser, link_to(api)) as page:
        await page.get_by_label("Permission mode").select_option("Plan only")
        await box(page).press_sequentially("/iss")
        await expect(page.get_by_role("listbox")).to_have_text("/fix-issue NUMBERMend one issue")
        await check_layout(page, "commands")
        await page.keyboard.press("Enter")
        await page.keyboard.type("42\n")

        await expect(page.locator(".request .prose")).to_have_text("Rewrite it all")
        assert "Mend issue 42." in planner.requests[0]
        await expect(button(page, "Send back with this")).to_be_visible()
        await send(page, "ok")
        await expect(page.locator(".request h2")).to_have_text("Cap the delay")
        assert "They say: No: ok" in planner.requests[1].results[-1]
        await button(page, "Edit").click()
        await page.get_by_label("The plan").fill(f"{PLAN}\n3. Leave it running")
        await page.reload()
        await expect(page.locator(".request li").last).to_have_text("Leave it running")
        await page.get_by_label("Who carries it out").select_option("On b")
        await check_layout(page, "plan")
        await button(page, "Yes, accepting edits").click()

        await expect(page.locator(".request .asked")).to_contain_text("exec sleep 600")
        assert "Leave it running" in doer.requests[0].results[-1] and (project / "retry.py").exists()
        await expect(page.get_by_label("Permission mode")).to_have_value("acceptEdits")
        await expect(page.get_by_label("Provider", exact=True)).to_have_value("b")
        await expect(page.locator(".call .outcome")).to_contain_text(["sent back", "approved"])
        await button(page, "Allow once").click()
        await until(page, "completed")

        await page.locator(".processes summary").click()
        await expect(page.locator(".processes pre")).to_contain_text("Listening")
        await check_layout(page, "process")
        await button(page, "End").click()
        await expect(page.locator(".processes .outcome")).to_contain_text("stopped")
        assert not psutil.pid_exists(int((project / "pid").read_text()))

        await send(page, "More")
        await expect(page.locator(".draft")).to_have_text("Working")
        async with page.expect_response("**/messages"):
            await send(page, "Words that no step has read")
        await button(page, "Stop").click()
        await expect(page.locator(".prompt .text").last).to_have_text("Words that no step has read")


async def test_a_plan_runs_low_and_a_task_sleeps(browser, chain):
    chain([["Hello.", End(plan=Plan(92, 40))], Fail.usage_limit(7200), "Awake."], engines=["codex-cli"])
    async with served(queue=True) as api, opened(browser, link_to(api)) as page:
        await api.say(await api.new_session(), "Hello")
        await visit(page, "/providers")
        await expect(page.locator(".quota")).to_contain_text(["8% left of 5 hours", "60% left of 7 days"])
        await check_layout(page, "plans")

        await api.ok("POST", "/tasks", {"prompt": "A patient job", "wait": True})
        await visit(page, "/tasks")
        await expect(page.locator(".standing")).to_have_text(re.compile(r"sleepinguntil .*\d:\d\d"))
        batch = await api.ok("POST", "/batches", {"prompts": ["A patient row"], "wait": True})
        await expect(page.locator(".batch .standing")).to_have_text(re.compile(r"sleepinguntil .*\d:\d\d"))
        await check_layout(page, "sleeping")
        await api.ok("POST", f"/batches/{batch['batch_id']}/cancel")
        await expect(page.locator(".batch a.badge")).to_have_text(["1 cancelled"])
        await page.locator("tbody a").click()
        await until(page, "sleeping")
        await expect(page.locator(".status time")).to_be_visible()
        await expect(page.locator("#sessions .badge")).to_have_text("sleeping")
        await visit(page, "/providers")
        await button(page, "Clear").click()
        await page.go_back()
        await expect(page.locator(".prose")).to_have_text("Awake.")


async def test_a_paused_batch_and_its_output_file(browser, chain, project):
    faults = {"one": Fail(400), "three": Fail.usage_limit()}
    chain(lambda seen: faults.pop(seen.prompt, None) or seen.prompt.upper())
    (project / "rows.txt").write_text("one\ntwo\nthree\nfour\n")
    flags = "--batch", "rows.txt", "--output", "out.jsonl", "--concurrency", 1
    await anyio.to_thread.run_sync(veil, "task", *flags)

    async def written(*outputs):
        def there():
            lines = (project / "out.jsonl").read_text().split("\n")[:-1]
            return [json.loads(line)["output"] for line in lines] == list(outputs)

        await anyio.to_thread.run_sync(wait_for, there)

    async with served(queue=True) as api, opened(browser, link_to(api)) as page:
        await visit(page, "/tasks")
        await expect(page.locator(".batch .paused")).to_be_visible()
        await expect(page.locator(".batch")).to_contain_text("usage limit")
        await check_layout(page, "paused")
        await button(page, "Resume").click()
        await expect(page.locator(".batch a.badge")).to_contain_text(["3 completed", "1 failed"])
        await written(None, "TWO", "THREE", "FOUR")

        await page.get_by_role("link", name="1 failed").click()
        await page.locator("tbody").get_by_role("button", name="Resume").click()
        await expect(page.locator(".batch a.badge")).to_have_text(["4 completed"])
        await written("ONE", "TWO", "THREE", "FOUR")
