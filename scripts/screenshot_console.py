"""Retakes docs/console.png: the demo under some traffic. Needs playwright, and chromium on PATH."""

import math
import random
import shutil
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from playwright.sync_api import sync_playwright

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))
from support.server import ROOT, Server

CALLERS = 4
TRAFFIC_MS = 22_000
ROW = [6.0, 2.9, 4.9, 1.6]


def call(server, done):
    """In waves, with a few bad requests, so that the charts have something to show."""
    while not done.wait(0.03 + 0.015 * math.sin(time.monotonic() / 2)):
        rows = [ROW if random.random() > 0.01 else ROW[:3]] * random.randint(1, 8)
        server.http.post("/v1/models/iris:predict", json={"instances": rows})


def photograph(url):
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1280, "height": 1035})
        page.goto(f"{url}/ui")
        page.get_by_label("Request body").fill(f'{{\n  "instances": [{ROW}]\n}}')
        page.wait_for_timeout(TRAFFIC_MS)
        page.get_by_role("button", name="Send").click()
        page.locator(".scores").wait_for()
        page.screenshot(path=ROOT / "docs/console.png")


def main():
    done = threading.Event()
    with Server("--demo") as server, ThreadPoolExecutor(CALLERS) as callers:
        try:
            for _ in range(CALLERS):
                callers.submit(call, server, done)
            photograph(server.url)
        finally:
            done.set()


if __name__ == "__main__":
    main()
