"""Reviewing work: a turn's diff with undo, a race with pick, and a worktree."""

from pathlib import Path

from playwright.async_api import expect

from tests.external.web.pages import box, button, check_layout, link_to, opened, send, until, visit
from tests.server.running import served
from tests.workspace.support import sh
from veil.testing import Call


def writes(**files):
    return [Call("bash", command=f"echo '{text}' > {name}.py") for name, text in files.items()]


async def test_turns_are_shown_as_diffs_and_taken_back(browser, chain, project):
    retry, notes = project / "retry.py", project / "notes.py"
    retry.write_text("DELAY = 1\n")
    chain([writes(retry="DELAY = 60"), "Capped.", writes(notes="# <b>Capped</b>"), "Noted."])
    async with served() as api, opened(browser, link_to(api)) as page:
        for prompt, summary in (("Cap it", "1 file changed +1 -1"), ("Note it", "1 file changed +1 -0")):
            await send(page, prompt)
            await expect(page.locator(".changed")).to_contain_text(summary)
        await page.get_by_role("link", name="Diff").first.click()
        await expect(page.locator(".file .deleted")).to_have_text("-DELAY = 1")
        await page.go_back()

        await page.get_by_role("link", name="Review").click()
        await expect(page.locator(".file .inserted")).to_have_text("+# <b>Capped</b>")
        await page.get_by_label("Which changes").select_option("The whole session")
        await expect(page.locator(".file summary code")).to_have_text(["notes.py", "retry.py"])
        await check_layout(page, "changes")
        await button(page, "Undo the last turn").dblclick()
        await expect(page.locator(".file summary code")).to_have_text(["retry.py"])
        assert not notes.exists() and retry.read_text() == "DELAY = 60\n"
        await button(page, "Redo").click()
        await expect(page.locator(".file")).to_have_count(2)

        retry.write_text("DELAY = 90\n")
        await page.go_back()
        await button(page, "Take back").first.click()
        await page.get_by_label("Also undo").check()
        await page.get_by_role("dialog").get_by_role("button", name="Take back").click()
        await expect(page.get_by_role("dialog", name="Overwrite")).to_contain_text("retry.py")
        await check_layout(page, "conflict")
        assert notes.exists() and retry.read_text() == "DELAY = 90\n"
        await button(page, "Overwrite").click()
        await expect(box(page)).to_have_value("Cap it")
        await expect(page.locator(".prompt")).to_have_count(0)
        assert not notes.exists() and retry.read_text() == "DELAY = 1\n"


async def test_a_race_is_compared_and_a_worktree_is_applied(browser, chain, project):
    (project / "retry.py").write_text("DELAY = 1\n")
    sh("git init; git add .; git commit -m Start")
    chain(
        [
            writes(retry="DELAY = 60"),
            "A minute.",
            writes(notes="# Later"),
            "Noted.",
            writes(idea="# No"),
            "Tried.",
        ],
        [writes(retry="DELAY = 30", test_retry="pass"), "Half a minute, with a test."],
    )
    async with served(queue=True) as api, opened(browser, link_to(api)) as page:
        await visit(page, "/tasks")
        racers = [page.get_by_role("checkbox", name=name, exact=True) for name in "ab"]
        await racers[0].check()
        await send(page, "Cap it")
        await expect(page.locator("#toast")).to_contain_text("at least two")
        await racers[1].check()
        await box(page).press("Enter")
        await expect(page.locator("tbody .standing")).to_have_text(["awaits a pick"])
        await expect(page.locator("#sessions .title")).to_have_text(["Cap it"])

        await page.locator("tbody a").click()
        a, b = (page.get_by_role("region", name=name, exact=True) for name in "ab")
        await expect(a.locator(".inserted")).to_have_text(["+DELAY = 60"])
        await expect(b).to_contain_text("Half a minute")
        await expect(b).to_contain_text("It changed tests: test_retry.py")
        assert (await a.bounding_box())["y"] == (await b.bounding_box())["y"]
        await check_layout(page, "race")
        for racer, text in ((b, "DELAY = 30\n"), (a, "DELAY = 60\n")):
            await racer.get_by_role("button", name="Pick").click()
            await expect(racer).to_contain_text("taken")
            assert (project / "retry.py").read_text() == text
        assert not (project / "test_retry.py").exists()

        await visit(page, "/tasks")
        await page.get_by_label("In a worktree").check()
        await page.get_by_label("Check").fill("test -f notes.py")
        await send(page, "Note it")
        await expect(page.locator("tbody .standing").first).to_contain_text("check passed")
        await page.locator("tbody a").first.click()
        await expect(page.locator(".inserted")).to_have_text(["+# Later"])
        await check_layout(page, "worktree")
        assert not (project / "notes.py").exists()
        await button(page, "Apply").click()
        await expect(button(page, "Apply")).to_be_hidden()
        assert (project / "notes.py").exists()
        await page.get_by_role("link", name="Transcript").click()
        await until(page, "completed")

        task = await api.ok("POST", "/tasks", {"prompt": "Try it", "worktree": True})
        path = f"/tasks/{task['task_id']}"
        await api.until(path, lambda now: now["status"] == "completed")
        idea = Path((await api.ok("GET", path))["worktree"], "idea.py")
        await visit(page, path)
        await button(page, "Discard").click()
        assert idea.exists()
        await page.get_by_role("dialog").get_by_role("button", name="Discard").click()
        await expect(button(page, "Apply")).to_be_hidden()
        await api.until(path, lambda now: now["worktree"] is None)
        assert not idea.parent.exists() and not (project / "idea.py").exists()
