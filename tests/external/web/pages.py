"""Opening the page, and doing in it what a user does."""

import os
import re
from base64 import b64encode
from contextlib import asynccontextmanager
from pathlib import Path

from playwright.async_api import expect

from tests.cli.samples import PNG
from tests.server.running import TOKEN

WIDE, PHONE = {"width": 1200, "height": 860}, {"width": 380, "height": 760}


@asynccontextmanager
async def opened(browser, link):
    """A page that must raise no error, break no rule of its CSP and ask no other server for anything."""
    faults, origin = [], re.match(r"http://[^/]+", link)[0]
    async with await browser.new_context(viewport=WIDE, reduced_motion="reduce") as context:
        page = await context.new_page()
        page.set_default_timeout(60_000)
        page.on("pageerror", lambda error: faults.append(error.stack))
        page.on("console", lambda said: "Failed to load" in said.text or faults.append(said.text))
        page.on("request", lambda r: re.fullmatch(f"{origin}/(?!.*token).*", r.url) or faults.append(r.url))
        await page.goto(link)
        try:
            yield page
        finally:
            assert not faults, faults


def link_to(api):
    return f"http://127.0.0.1:{api.base_url.port}/#token={TOKEN}"


async def visit(page, path):
    """Go to a view, and wait until it has replaced the one before."""
    before = await page.wait_for_selector("main > *")
    await page.evaluate("path => location.hash = path", path)
    await before.wait_for_element_state("hidden")


async def check_layout(page, name):
    """At phone width, nothing in the view makes it scroll sideways, and no button is off the screen."""
    await page.set_viewport_size(PHONE)
    wider = "boxes => boxes.filter(box => box.scrollWidth > box.clientWidth).map(box => box.className)"
    too_wide = await page.locator("html, main, .scroller, .scroll").evaluate_all(wider)
    if folder := os.environ.get("PYTEST_SCREENSHOTS"):
        for width, size in (("phone", PHONE), ("wide", WIDE)):
            await page.set_viewport_size(size)
            for scheme in ("dark", "light"):
                await page.emulate_media(color_scheme=scheme)
                await expect(page.locator("[aria-disabled]")).to_have_count(0)
                await page.screenshot(path=Path(folder) / f"{name}-{width}-{scheme}.png")
    assert not too_wide, too_wide
    await page.set_viewport_size(WIDE)


def box(page):
    return page.locator(".composer textarea")


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


async def send(page, text):
    await box(page).fill(text)
    await page.keyboard.press("Enter")


async def until(page, status):
    await expect(page.locator(".status .badge")).to_have_text(status)


async def paste_image(page):
    await box(page).evaluate(
        """(box, data) => {
            const clipboardData = new DataTransfer();
            const bytes = Uint8Array.from(atob(data), (character) => character.charCodeAt(0));
            clipboardData.items.add(new File([bytes], "shot.png", { type: "image/png" }));
            box.dispatchEvent(new ClipboardEvent("paste", { clipboardData, cancelable: true }));
        }""",
        b64encode(PNG).decode(),
    )
    await expect(page.locator(".attachments")).to_contain_text("shot.png")
