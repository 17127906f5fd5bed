from urllib.parse import quote

import pytest
from playwright.sync_api import expect, sync_playwright

from support.console import KEY
from support.programs import program

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-gpu"]
NAMES_ON_LOOPBACK = ["--host-resolver-rules=MAP *.test 127.0.0.1", "--no-proxy-server"]


@pytest.fixture(scope="module")
def browser():
    # After a slow poll the page pauses for up to 10 s, and a change may take several polls to show.
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=program("chromium"), args=QUIET + NAMES_ON_LOOPBACK
        )


@pytest.fixture(scope="module")
def tab(browser):
    """Shared, because opening a window takes longer than most tests."""
    return browser.new_page(permissions=["clipboard-read", "clipboard-write"])


@pytest.fixture
def page(tab):
    """Fails its test on a script's error, a breach of the policy, or a request to elsewhere."""
    faults, hosts = [], set()
    listeners = {
        "pageerror": lambda error: faults.append(error),
        "console": lambda said: "Failed to load" in said.text or faults.append(said.text),
        "request": lambda request: hosts.add(request.url.split("/")[2]),
    }
    for event, listener in listeners.items():
        tab.on(event, listener)
    tab.set_viewport_size({"width": 1280, "height": 720})
    yield tab
    for event, listener in listeners.items():
        tab.remove_listener(event, listener)
    tab.evaluate("sessionStorage.clear()")
    tab.goto("about:blank")
    assert faults == []
    assert len(hosts) == 1


@pytest.fixture
def visit(page, guarded):
    """Each module has its own `guarded`: a server that wants the key."""
    page.goto(f"{guarded.url}/v2/health/live")  # Storage belongs to an origin.
    page.evaluate("key => sessionStorage.setItem('onnxserve-key', key)", KEY)

    def visit(name, version=1):
        page.goto(f"{guarded.url}/ui#/{quote(name, safe=chr(39))}/{version}")
        expect(page.locator("#heading .title")).to_contain_text(f"{name}version {version}")

    return visit
