"""A release, its shadow and its problems, in Chromium."""

import pytest
from playwright.sync_api import expect

from support import zoo
from support.console import region
from support.folders import ADMIN, NO_POLL, WITH_ADMIN, write
from support.releases import add_model, answering, compared, load

pytestmark = pytest.mark.full

RELEASE = "version_labels: {stable: 1, canary: 2}\ntraffic: {1: 90, 2: 10}\nshadow: 3\n"


def test_it_shows_the_split_the_shadow_and_what_is_wrong(page, start_server, tmp_path):
    server = start_server("--demo", f"--model-repository={tmp_path}", WITH_ADMIN, NO_POLL)
    add_model(server, tmp_path / "spam", (1, 2, 3), RELEASE)
    page.goto(f"{server.url}/ui#/spam")
    expect(page.locator("#heading .title")).to_contain_text("spamversion 1")
    rows = region(page, "Release").locator("tbody tr")
    expect(rows).to_have_text(["3readyshadow", "2ready10%canary", "1ready90%stable"])
    expect(region(page, "Try it")).to_contain_text("/v1/models/spam/versions/1:predict")
    expect(region(page, "Shadow")).to_contain_text("No request has reached the shadow yet.")
    compared(server, "spam", lambda: [answering(server, "spam") for _ in range(20)])
    row = region(page, "Shadow").locator("tr", has_text="3 against 1")
    expect(row).to_contain_text("100%y2 on average2 at mostnone")

    odd = zoo.echo(1, ["n"], "<b>z</b>").SerializeToString()
    server.http.put("/v1/models/spam/versions/4", content=odd, headers=ADMIN)
    write(tmp_path / "spam/release.yaml", "traffic: {2: 10}")
    load(server, "spam")
    expect(region(page, "Release")).to_contain_text("input '<b>z</b>' is new, and required")
    expect(page.locator("#heading")).to_contain_text("expected 100; the last good release stays")
    page.set_viewport_size({"width": 375, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") <= 375
    page.goto(f"{server.url}/ui#/iris")
    expect(region(page, "Release")).to_have_count(0)
