import os

import pytest
from playwright.async_api import async_playwright, expect

expect.set_options(timeout=60_000)


@pytest.fixture(scope="package")
async def browser(tmp_path_factory):
    folder = str(tmp_path_factory.mktemp("chromium"))
    async with async_playwright() as playwright:
        yield await playwright.chromium.launch(
            executable_path="/usr/bin/chromium",
            env={"HOME": folder, "PATH": os.defpath},
            args=["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"],
        )
