"""The console in Chromium, against real servers."""

import json
import os
import re
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from onnx import TensorProto, helper
from playwright.sync_api import Error, expect

from support import zoo
from support.certificates import write_certificates
from support.console import KEY, WITH_KEY, bar_widths, copied, press, region, run_copied, send
from support.folders import write
from support.programs import program, run
from support.server import Server, wait_until
from support.text_models import SCORER, put_text_model

pytestmark = pytest.mark.full

ODD_MODEL = "it's \"<b>$HOME` é #?%41"
ODD_INPUT = f"{zoo.ODD_NAME} it's $(x) \\"
MARKUP = '<img src=x onerror="document.title=1"><script>document.title=1</script>'
LARGE = 2**63 - 1


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    odd = zoo.echo(TensorProto.INT64, ["n"], ODD_INPUT)
    helper.set_model_props(odd, {MARKUP: MARKUP, "long": "x" * 5000})
    zoo.save(odd, folder / f"{ODD_MODEL}.onnx")
    zoo.save(zoo.echo(TensorProto.FLOAT, ["n", 3, 160, 160]), folder / "picture.onnx")
    for version in (1, 2):
        zoo.save(zoo.matmul(2, version), folder / f"pair/{version}/model.onnx")
    write(folder / "pair/config.yaml", "versions: all")
    write(folder / "broken.onnx", "not a model")
    for name in ("zipmap", "loop"):
        zoo.write(folder, name)
    put_text_model(folder / "encoder")
    put_text_model(folder / "scorer", SCORER)
    return folder


@pytest.fixture(scope="module")
def guarded(folder):
    with Server("--demo", folder, "--poll-interval=0.5", f"--api-key={KEY}") as running:
        yield running


def test_it_asks_for_the_key_and_forgets_it(page, guarded):
    page.goto(f"{guarded.url}/ui/")
    field = page.get_by_label("API key")
    for wrong, message in (("wrong", "refused that key"), ("鍵", "only ASCII")):
        field.fill(wrong)
        field.press("Enter")
        expect(page.get_by_role("alert")).to_contain_text(message)
    assert "iris" not in page.content()
    field.fill(KEY)
    field.press("Enter")
    expect(region(page, "Versions")).to_contain_text("iris")
    page.reload()
    expect(region(page, "Versions")).to_contain_text("iris")
    press(page, "Forget key")
    expect(field).to_be_focused()
    assert "iris" not in page.content()


def test_a_model_is_described_and_its_scores_are_bars(page, visit, guarded):
    visit("iris")
    metadata = guarded.http.get("/v1/models/iris/metadata", headers=WITH_KEY).json()
    expect(region(page, "Signature")).to_contain_text("float32[batch, 4]")
    expect(region(page, "Runtime")).to_contain_text("CPUExecutionProvider")
    expect(region(page, "Runtime")).to_contain_text(metadata["batching"]["reason"])
    send(page)
    expect(page.get_by_label("Outcome")).to_contain_text(re.compile(r"[\d.]+ m?s round trip"))
    expect(page.locator(".scores bdi")).to_have_text(["setosa", "versicolor", "virginica"])
    assert bar_widths(page) == pytest.approx([0.98, 0.02, 0], abs=0.01)
    send(page, {"inputs": [[6.7, 3.0, 5.2, 2.3]], "output_filter": ["probabilities"]})
    expect(page.locator(".scores bdi").first).to_have_text("virginica")
    send(page, {"instances": [[1]]}, status=400)
    expect(page.locator(".reply")).to_contain_text("expected [batch, 4]")

    visit("zipmap")
    send(page, {"instances": [[-2, 6, 2]]})
    expect(page.locator(".scores bdi")).to_have_text(["10", "20", "30"])
    assert bar_widths(page) == pytest.approx([1, 0.5, 0], abs=0.01)


def test_versions_show_their_state_as_it_changes(page, visit, folder):
    visit("broken")
    expect(page.locator("#heading .state")).to_have_text("failed")
    expect(page.locator("#heading .problem")).to_contain_text("ONNX")
    expect(region(page, "Try it")).to_have_count(0)
    zoo.save(zoo.matmul(2), folder / "broken.onnx")
    expect(page.locator("#heading .state")).to_have_text("ready")
    send(page)
    page.get_by_label("Filter models").fill("PAIR")
    expect(page.locator("nav").get_by_role("link")).to_have_text(
        ["All models", "pair v2 ready", "pair v1 ready"]
    )


def test_odd_names_stay_text_and_copied_calls_keep_every_digit(page, visit):
    visit(ODD_MODEL)
    expect(region(page, "Properties").get_by_text(MARKUP, exact=True)).to_have_count(2)
    assert page.locator("main img, main script, h1 b").count() == 0
    send(page, {"inputs": {ODD_INPUT: [LARGE, -LARGE]}})
    assert json.loads(region(page, "Reply").inner_text()) == {"outputs": [LARGE, -LARGE]}
    for language in ("curl", "Python"):
        assert run_copied(page, language) == {"outputs": [LARGE, -LARGE]}
    digits = run_copied(page, "grpcurl")["outputs"][ODD_INPUT]["int64Data"]
    assert digits == [str(LARGE), str(-LARGE)]


def test_the_browser_itself_refuses_markup(browser, guarded):
    with browser.new_page() as page:
        page.goto(f"{guarded.url}/ui")
        with pytest.raises(Error, match="TrustedHTML"):
            page.evaluate("document.body.innerHTML = 'x'")


def test_calls_work_with_tls_and_client_certificates(page, visit, start_server, tmp_path):
    write_certificates(tmp_path)
    flags = ("--tls-cert=server.pem", "--tls-key=server.key", "--tls-client-ca=ca.pem")
    url = f"https://{start_server('--demo', *flags, cwd=tmp_path).http_address}"
    trust = dict.fromkeys(("SSL_CERT_FILE", "CURL_CA_BUNDLE"), str(tmp_path / "ca.pem"))
    options = {"cwd": tmp_path, "env": os.environ | trust | {"no_proxy": "*"}}
    curl = (program("curl"), "--cert", "client.pem", "--key", "client.key")
    facts = json.loads(run(*curl, f"{url}/ui/api/server", **options))

    visit("iris")  # The browser has no certificate, so another server lends it the module.
    row = [5.1, 3.5, 1.4, 0.2]
    rest = (f"{url}/v1/models/iris:predict", {"instances": [row]})
    grpc = ("127.0.0.1", {"inputs": {"measurements": {"floatData": row}}})
    program("grpcurl")
    for writer, runner, (address, body) in (
        ("curl", "sh", rest),
        ("python", sys.executable, rest),
        ("grpcurl", "sh", grpc),
    ):
        code = page.evaluate(
            "async ([writer, ...rest]) => (await import('./ui/snippets.js'))[writer](...rest)",
            [writer, facts, address, json.dumps(body)],
        )
        assert "probabilities" in run(runner, input=code, **options)


def test_an_older_version_is_named_in_its_calls(page, visit):
    visit("pair", 1)
    send(page, {"instances": [[1, 2]]})
    assert json.loads(region(page, "Reply").inner_text()) == {"predictions": [[3, 3]]}
    assert run_copied(page, "Python") == {"predictions": [[3, 3]]}
    assert run_copied(page, "grpcurl")["outputs"]["y"]["floatData"] == [3, 3]


def test_an_open_page_follows_an_update_and_keeps_what_is_typed(page, visit, folder, guarded):
    zoo.save(zoo.matmul(2, 1), folder / "moving/1/model.onnx")
    visit("moving")
    expect(page.locator("[data-series=requests]")).to_have_text("0")
    send(page, {"instances": [[1, 2]]})
    page.get_by_label("Request body").focus()
    (folder / "moving/1").rename(folder / "moving/2")
    expect(page.locator("#heading")).to_contain_text("Version 1 is not there")
    expect(page.locator("#heading .title")).to_contain_text("version 2ready")
    expect(page.get_by_label("Request body")).to_have_value('{"instances": [[1, 2]]}')
    expect(page.locator("g.requests").locator("xpath=../..")).to_contain_text("peak")
    page.goto(f"{guarded.url}/ui#/nothing")
    expect(page.locator("#heading")).to_contain_text("no such model")


def test_leaving_a_model_ends_its_request(page, visit, guarded):
    visit("loop")
    page.get_by_label("Request body").fill(json.dumps({"inputs": {"steps": [2**62]}}))
    press(page, "Send")
    guarded.wait_until_busy()
    page.get_by_role("link", name="All models").click()
    wait_until(lambda: "cancelled" in guarded.http.get("/metrics", headers=WITH_KEY).text)


def test_a_large_input_is_made_up_and_still_fits_a_command(page, visit):
    visit("picture")
    expect(region(page, "Try it")).to_contain_text("made up from the signature")
    assert run_copied(page, "curl") == {"outputs": [[[[1] * 160] * 160] * 3]}
    assert run_copied(page, "grpcurl")["outputs"]["x"]["dims"] == ["1", "3", "160", "160"]


def test_text_models_also_take_json_and_tensors(page, visit):
    visit("encoder")
    press(page, "JSON")
    send(page)
    (shown,) = json.loads(region(page, "Reply").inner_text())["data"]
    assert run_copied(page, "curl")["data"] == [shown]
    press(page, "grpcurl")
    expect(region(page, "Try it")).to_contain_text("gRPC has no such route")
    press(page, "Tensors")
    assert "last_hidden_state" in run_copied(page, "grpcurl")["outputs"]

    visit("scorer")
    press(page, "JSON")
    send(page, {"model": "scorer", "query": "a", "documents": ["a", "d d"]})
    expect(page.locator(".scores bdi")).to_have_text(["d d", "a"])


def test_the_charts_follow_one_models_traffic(page, visit, guarded):
    def value(series):
        return page.locator(f"[data-series={series}]")

    def call(body):
        while not done.wait(0.01):
            guarded.http.post("/v1/models/loop:predict", json=body, headers=WITH_KEY)

    visit("loop")
    expect(value("requests")).to_have_text("0")
    expect(value("p50")).to_have_text("–")
    done = threading.Event()
    with ThreadPoolExecutor(9) as callers:
        try:
            for body in [{"inputs": {"steps": [20_000]}}] * 8 + [{"inputs": "wrong"}]:
                callers.submit(call, body)
            for series in ("requests", "errors", "queued", "p50", "p99", "rows"):
                expect(value(series)).to_have_text(re.compile("[1-9]"))
            # Found and measured in one step, since each poll replaces it.
            line = "document.querySelector('g.requests .line')"
            assert page.evaluate(f"{line}.getBoundingClientRect().height") > 20
            visit("picture")
            expect(value("errors")).to_have_text("0")
            page.get_by_role("link", name="All models").click()
            expect(value("errors")).to_have_text(re.compile("[1-9]"))
        finally:
            done.set()


def test_rates_and_percentiles_come_from_the_difference_of_two_readings(page, visit):
    def reading(good, bad, buckets):
        own = 'model="a\\"b",version="1"'
        lines = [
            f'requests_total{{{own},outcome="success"}} {good}',
            f'requests_total{{{own},outcome="invalid"}} {bad}',
            f"batch_rows_sum{{{own}}} {good}",
            f"batch_rows_count{{{own}}} {good / 4}",
            *(
                f'request_duration_seconds_bucket{{{own},le="{bound}"}} {count}'
                for bound, count in zip(("0.01", "0.02", "+Inf"), buckets, strict=True)
            ),
        ]
        return "".join(f"onnxserve_{line}\n" for line in lines)

    visit("iris")
    point, after_outage = page.evaluate(
        """async (readings) => {
            const history = new (await import("./ui/metrics.js")).History();
            readings.forEach((text, at) => history.add(text, 2000 * at));
            history.noteOutage();
            history.add(readings[1], 9000);
            return history.points({ name: 'a"b', version: "1" });
        }""",
        [reading(900, 1, (900, 900, 900)), reading(1000, 7, (925, 975, 1000))],
    )
    rates = {"time": 2000, "requests": 53, "errors": 3, "queued": 0, "rows": 4}
    assert point == rates | {"p50": 15, "p95": 20, "p99": 20}
    assert after_outage == {"time": 9000}


def test_the_keyboard_is_enough(page, visit):
    def tab_to(target):
        for _ in range(30):
            if target.evaluate("node => node === document.activeElement"):
                return
            page.keyboard.press("Tab")
        pytest.fail(f"Tab does not reach {target}")

    visit("zipmap")
    link = page.locator("nav").get_by_role("link", name="iris")
    tab_to(link)
    assert link.evaluate("node => getComputedStyle(node).outlineStyle") == "solid"
    page.keyboard.press("Enter")
    expect(link).to_have_attribute("aria-current", "page")
    editor = page.get_by_label("Request body")
    tab_to(editor)
    page.keyboard.press("ControlOrMeta+A")
    page.keyboard.insert_text('{"instances": [[6.7, 3.0, 5.2, 2.3]]}')
    drawn = page.locator("g.queued .line").first
    expect(drawn).not_to_have_attribute("d", drawn.get_attribute("d"))  # A poll has come.
    expect(editor).to_be_focused()
    page.keyboard.press("Control+Enter")
    expect(page.locator(".scores bdi").first).to_have_text("virginica")


def test_dark_and_narrow(page, visit):
    visit(ODD_MODEL)
    send(page)
    for scheme, is_light in (("light", True), ("dark", False)):
        page.emulate_media(color_scheme=scheme)
        style = "getComputedStyle(document.body)"
        colours = page.evaluate(f"[{style}.backgroundColor, {style}.color]")
        behind, text = (sum(map(int, re.findall(r"\d+", each))) / 3 for each in colours)
        assert (behind > 200, text < 60, abs(behind - text) > 180) == (is_light, is_light, True)
    for width in (320, 800, 1160):
        page.set_viewport_size({"width": width, "height": 700})
        assert page.evaluate("document.documentElement.scrollWidth") <= width


def test_an_open_server_needs_no_key_and_is_missed_when_it_stops(page, start_server):
    server = start_server("--demo")
    page.goto(f"{server.url}/ui")
    expect(page.get_by_role("heading", level=1)).to_have_text("iris")
    assert "Authorization" not in copied(page, "curl")
    server.close()
    expect(page.locator("#connection")).to_contain_text("No answer")
    expect(page.locator("#console .state")).to_have_text(["unknown"] * 3)
    press(page, "Send")
    expect(page.get_by_label("Outcome")).to_have_text("No reply")


def test_a_lone_model_stays_open_when_others_arrive(page, start_server, tmp_path):
    zoo.save(zoo.matmul(2), tmp_path / "first/2/model.onnx")
    page.goto(f"{start_server(tmp_path, '--poll-interval=0.5').url}/ui")
    editor = page.get_by_label("Request body")
    editor.fill("half a thou")
    zoo.save(zoo.matmul(2), tmp_path / "another.onnx")
    zoo.save(zoo.matmul(2), tmp_path / "first/1/model.onnx")
    expect(page.locator("nav")).to_contain_text("another v1 ready")
    expect(editor).to_be_focused()
    expect(editor).to_have_value("half a thou")
    page.get_by_role("link", name="first v1 unloaded").click()
    expect(page.locator("#heading")).to_contain_text("Version 2 is served instead")
    expect(region(page, "Versions")).to_contain_text("versions: all")


def test_each_version_has_its_own_draft(page, visit):
    editor = page.get_by_label("Request body")
    visit("pair", 1)
    editor.fill("for the first")
    visit("pair", 2)
    expect(editor).to_have_value(re.compile("instances"))
    visit("pair", 1)
    expect(editor).to_have_value("for the first")


@pytest.mark.parametrize(
    ("body", "line", "selected"),
    [
        ('{"instances": [' + "\n" * 90 + '["😀😀", ?]]}', 91, "?"),
        ('{"instances": [[1, 2],\n[3, "x"]]}', 2, '"x"'),
        ('{"instances": [{"x": [1, 2]},\n\n{"x": [true, 4]}]}', 3, "true"),
        ('{"inputs": {"x": [[1, 2],\n[3]]}}', 2, "["),
        ('{"inputs": {\n"z": 7}}', 2, "7"),
    ],
    ids=["malformed", "rows", "named rows", "ragged", "unknown"],
)
def test_an_error_counts_and_leads_to_its_line_until_reset(
    page, visit, guarded, body, line, selected
):
    def errors():
        counted = r'requests_total{.*model="pair",outcome="invalid",version="2"} (\d+)'
        text = guarded.http.get("/metrics", headers=WITH_KEY).text
        return sum(map(int, re.findall(counted, text)))

    visit("pair", 2)
    before, editor = errors(), page.get_by_label("Request body")
    editor.fill(body)
    editor.evaluate("node => node.scrollTo(0, 0)")
    send(page, status=400)
    wait_until(lambda: errors() == before + 1)
    press(page, f"Go to line {line}")
    expect(editor).to_be_focused()
    assert editor.evaluate("it => it.value.slice(it.selectionStart, it.selectionEnd)") == selected
    assert editor.evaluate("node => node.scrollTop > 0") == (line > 50)
    press(page, "Reset")
    expect(page.locator(".answer")).to_have_text("Send the request to see its reply.")
    expect(editor).to_have_value(re.compile(r"\[1\.0, 1\.0\]"))


def test_a_long_reply_is_copied_and_downloaded_whole(page, visit):
    visit("picture")
    send(page)
    expect(region(page, "Reply")).to_contain_text("more characters")
    whole = {"outputs": [[[[1] * 160] * 160] * 3]}
    press(page, "Copy reply")
    expect(page.get_by_text("Copied")).to_be_visible()
    assert json.loads(page.evaluate("navigator.clipboard.readText()")) == whole
    with page.expect_download() as download:
        press(page, "Download")
    assert download.value.suggested_filename == "picture-reply.json"
    assert json.loads(download.value.path().read_text()) == whole


def test_a_phone_shows_the_editor_first_and_then_the_reply(page, visit):
    page.set_viewport_size({"width": 375, "height": 667})
    visit("iris")
    expect(page.get_by_label("Request body")).to_be_in_viewport(ratio=0.9)
    send(page)
    expect(page.locator(".scores")).to_be_in_viewport(ratio=1)


def test_the_latency_figures_keep_apart(page, visit):
    visit("iris")
    for width in (320, 1151, 1180):
        page.set_viewport_size({"width": width, "height": 700})
        assert page.evaluate(
            """async () => {
                const parent = document.getElementById("charts");
                parent.replaceChildren();
                const draw = (await import("./ui/charts.js")).charts(parent);
                draw([{ time: 0, p50: 0.0888, p95: 0.0888, p99: 0.0888 }]);
                const figures = [...parent.querySelectorAll("[data-series^=p]")];
                return figures.every((each) => each.scrollWidth <= each.clientWidth);
            }"""
        )
