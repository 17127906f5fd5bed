"""What a user does on the console's page."""

import ast
import json
import os
import sys

from playwright.sync_api import expect

from support.programs import program, run

KEY = "console-secret"
WITH_KEY = {"authorization": f"Bearer {KEY}"}


def region(page, name):
    return page.get_by_role("region", name=name, exact=True)


def press(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def send(page, body=None, status=200):
    if body is not None:
        page.get_by_label("Request body").fill(json.dumps(body))
    press(page, "Send")
    expect(page.get_by_label("Outcome")).to_contain_text(f"HTTP {status}")


def copied(page, language):
    press(page, language)
    press(page, "Copy")
    expect(page.get_by_text("Copied")).to_be_visible()
    return page.evaluate("navigator.clipboard.readText()")


def run_copied(page, language, cwd=None):
    """The reply that the copied code prints."""
    code = copied(page, language)
    assert KEY not in code
    env = os.environ | {"ONNXSERVE_API_KEY": KEY, "no_proxy": "*"}
    if language == "Python":
        return ast.literal_eval(run(sys.executable, "-I", "-S", "-", input=code, env=env, cwd=cwd))
    program(language)
    return json.loads(run("sh", input=code, env=env, cwd=cwd))


def bar_widths(page):
    bars = page.locator(".track i").all()
    return [bar.bounding_box()["width"] / bar.locator("..").bounding_box()["width"] for bar in bars]
