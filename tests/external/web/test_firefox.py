"""The main flows in Firefox, which Playwright cannot drive."""

import os
import sys
import threading
from pathlib import Path

import anyio
import pytest
from selenium import webdriver
from selenium.common.exceptions import NoSuchElementException, StaleElementReferenceException
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.support.ui import Select, WebDriverWait

from tests.cli.samples import PNG
from tests.external.web.pages import link_to
from tests.external.web.test_finding import long_history
from tests.server.running import served
from veil.core.sessions import SessionInfo
from veil.testing import Call, Pause


@pytest.fixture
def firefox(home):
    options = webdriver.FirefoxOptions()
    options.binary_location = "/usr/bin/firefox-esr"
    options.add_argument("--headless")
    # Whatever is not for loopback goes to a proxy that is not there.
    proxy = {"type": 1, "http": "127.0.0.1", "http_port": 1, "ssl": "127.0.0.1", "ssl_port": 1}
    for name, value in (proxy | {"failover_direct": False, "allow_bypass": False}).items():
        options.set_preference(f"network.proxy.{name}", value)
    options.set_preference("network.dns.disabled", True)
    driver = Path(sys.prefix, "geckodriver/bin/geckodriver")
    with webdriver.Firefox(options, webdriver.FirefoxService(str(driver), env=dict(os.environ))) as browser:
        browser.set_window_size(1200, 900)
        yield browser


def use(firefox, link, project, steered):
    gone = NoSuchElementException, StaleElementReferenceException
    wait = WebDriverWait(firefox, 60, 0.1, gone).until

    def find(selector, text=""):
        def fits(element):
            return (
                element.is_displayed() and text in element.text and not element.get_attribute("aria-disabled")
            )

        def found(_):
            return next(filter(fits, firefox.find_elements("css selector", selector)), None)

        return wait(found, f"No {selector} with {text!r}")

    firefox.get(link)
    find("textarea").send_keys("Write", Keys.SHIFT, Keys.ENTER)
    find("textarea").send_keys("two files")
    firefox.find_element("css selector", "[type=file]").send_keys(str(project / "shot.png"))
    find(".attachments", "shot.png")
    firefox.refresh()
    find(".attachments", "shot.png")
    assert find("textarea").size["height"] > 45
    find("textarea").send_keys(Keys.ENTER)
    find(".prompt img")
    assert find(".prompt .text").text == "Write\ntwo files"

    ActionChains(firefox).double_click(find("button", "Allow once")).perform()
    find(".request", "b.txt")
    assert firefox.title.startswith("(1) Waiting")
    find("button", "Deny").click()
    find(".outcome", "denied")
    find(".draft", "Working")
    find("textarea").send_keys("Faster", Keys.ENTER)
    wait(lambda _: firefox.execute_script("return Object.keys(localStorage).join()") == "theme")
    steered.set()
    find(".draft", "Hurrying")
    find("textarea").send_keys(Keys.ESCAPE)
    find(".status", "interrupted")
    Select(find("[aria-label='Permission mode']")).select_by_value("plan")
    find("button", "Resume").click()
    find(".prose strong", "Resumed")
    firefox.refresh()
    assert find("[aria-label='Permission mode']").get_property("value") == "plan"
    assert [path.name for path in project.glob("*.txt")] == ["a.txt"]

    find("#search").send_keys("数据", Keys.ENTER)
    top = firefox.execute_script("return arguments[0].getBoundingClientRect().top", find(".found", "数据库"))
    assert -400 < top < 700
    if folder := os.environ.get("PYTEST_SCREENSHOTS"):
        firefox.save_screenshot(f"{folder}/firefox.png")

    find("#views a", "Tasks").click()
    find(".report textarea").send_keys("A job", Keys.ENTER)
    find("tbody tr", "completed")
    for view, selector in (("Providers", "tbody .badge"), ("Usage", ".bar[role]")):
        find("#views a", view).click()
        find(selector)
    assert find("body").find_element("id", "toast").text == ""


async def test_the_main_flows(firefox, chain, project):
    (project / "shot.png").write_bytes(PNG)
    steered = threading.Event()
    writes = [Call("write_file", path=f"{name}.txt", content=name) for name in "ab"]
    replies = [["Working", Pause(steered)], ["Hurrying", Pause(threading.Event())], "**Resumed**", "Done."]
    chain([*writes, *replies], mode="default")
    async with served(queue=True) as api:
        await api.runtime.sessions.add(SessionInfo(session_id="", cwd=str(project)), list(long_history()))
        await anyio.to_thread.run_sync(use, firefox, link_to(api), project, steered)
