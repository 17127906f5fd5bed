"""The console's forms for pictures, text and sequences, in Chromium."""

import base64
import io
import json

import numpy as np
import pytest
from PIL import Image, ImageOps
from playwright.sync_api import expect

from support import zoo
from support.console import KEY, bar_widths, press, region, run_copied, send
from support.folders import write
from support.sequences import put_total
from support.server import Server, wait_until
from support.text_models import BARE_EXPORT, SCORER, TABLE, ids_of, put_text_model, unit

pytestmark = pytest.mark.full

# Each channel's mean.
COLOURS = """g (float[n, 3, 8, 8] x) => (float[n, 3] y) {
    axes = Constant<value = int64[2] {2, 3}>()
    y = ReduceMean<keepdims = 0>(x, axes)
}"""
# Always a cat in the top left quarter, and less surely a dog in the right half.
FINDER = """g (float[1, 3, 8, 8] x) => (float[1, 2, 6] y) {
    y = Constant<value = float[1, 2, 6] {0, 0, 4, 4, 0.9, 0, 4, 0, 8, 8, 0.4, 1}>()
}"""
# The first word's id, against 5.5: "a" and "b" are low, and "c" and "d" high.
JUDGE = """(float[n, 2] logits) {{
    second = Constant<value = int64[1] {{1}}>()
    id = Gather<axis = 1>(input_ids, second)
    number = Cast<to = 1>(id)
    middle = Constant<value = float {{5.5}}>()
    high = Sub(number, middle)
    low = Neg(high)
    logits = Concat<axis = 1>(low, high)
}}"""
# "a" is a person, and "b" a place.
TAGGER = """(float[n, {0}, 3] logits) {{
    tags = Constant<value = float[9, 3] {{
        9, 0, 0, 9, 0, 0, 9, 0, 0, 9, 0, 0, 0, 9, 0, 0, 0, 9, 9, 0, 0, 9, 0, 0, 9, 0, 0
    }}>()
    logits = Gather(tags, input_ids)
}}"""
ODD_FILE = "it's a $cat; é.png"


@pytest.fixture(scope="module")
def guarded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    put_total(folder / "total")
    for name, graph, task, labels, more in (
        ("colours", COLOURS, "image-classification", "[red, green, blue]", ", activation: none"),
        ("vectors", COLOURS, "image-embeddings", "", ""),
        (
            *("finder", FINDER, "object-detection"),
            f"[cat, <b>dog, {', '.join(f'thing{at}' for at in range(998))}]",
            ", boxes: corners, fit: stretch",
        ),
    ):
        zoo.save(zoo.from_text(graph), folder / name / "1/model.onnx")
        config = f"task: {task}\nimage: {{scale: 1/255{more}}}\n"
        write(folder / name / "config.yaml", config + (labels and f"labels: {labels}"))
    zoo.save(zoo.from_text(COLOURS), folder / "bare.onnx")
    for name, body, kind, labels in (
        ("judge", JUDGE, "Sequence", ["low", "high"]),
        ("tagger", TAGGER, "Token", ["O", "B-PER", "B-LOC"]),
    ):
        config = {
            "architectures": [f"BertFor{kind}Classification"],
            "id2label": dict(enumerate(labels)),
        }
        put_text_model(folder / name, body, files=BARE_EXPORT | {"config.json": config})
    put_text_model(folder / "encoder")
    put_text_model(folder / "scorer", SCORER)
    with Server(folder, f"--api-key={KEY}") as running:
        yield running


def encoded(picture, kind="PNG", **options):
    picture.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def plain(colour, kind="PNG"):
    return encoded(Image.new("RGB", (60, 40), colour), kind)


def choose(page, content, name="picture", status=200):
    file = {"name": name, "mimeType": "application/octet-stream", "buffer": content}
    page.get_by_label("Picture file").set_input_files(file)
    expect(page.locator(".preview bdi")).to_have_text(name)
    expect(page.get_by_label("Outcome")).to_contain_text(f"HTTP {status}")


def labels(page):
    return page.locator(".scores bdi")


def test_a_chosen_picture_gets_its_labels_and_the_copied_code_sends_the_file(page, visit, tmp_path):
    (tmp_path / ODD_FILE).write_bytes(content := plain((51, 255, 102)))
    visit("colours")
    with page.expect_file_chooser() as chooser:
        press(page, "Send")
    chooser.value.set_files(tmp_path / ODD_FILE)
    expect(labels(page)).to_have_text(["green", "blue", "red"])
    assert bar_widths(page) == pytest.approx([1, 0.4, 0.2], abs=0.01)
    page.get_by_label("Labels").fill("2")
    choose(page, content, ODD_FILE)
    expect(labels(page)).to_have_text(["green", "blue"])
    for language in ("curl", "Python"):
        assert run_copied(page, language, tmp_path) == json.loads(
            region(page, "Reply").inner_text()
        )

    visit("vectors")  # The picture comes along.
    send(page)
    expect(page.locator(".reply")).to_contain_text("A vector of 3 numbers")
    press(page, "Tensors")
    send(page)
    assert json.loads(region(page, "Reply").inner_text()) == {"outputs": [[1, 1, 1]]}


def test_a_picture_is_dropped_or_pasted(page, visit):
    visit("colours")
    transfer = page.evaluate_handle(
        """(bytes) => {
            const transfer = new DataTransfer();
            transfer.items.add(new File([new Uint8Array(bytes)], "dropped.png"));
            return transfer;
        }""",
        list(plain("blue")),
    )
    page.locator(".drop").dispatch_event("drop", {"dataTransfer": transfer})
    expect(labels(page).first).to_have_text("blue")
    page.evaluate(
        """(bytes) => {
            const blob = new Blob([new Uint8Array(bytes)], { type: "image/png" });
            return navigator.clipboard.write([new ClipboardItem({ [blob.type]: blob })]);
        }""",
        list(plain("lime")),
    )
    page.keyboard.press("ControlOrMeta+V")
    expect(labels(page).first).to_have_text("green")


def test_boxes_lie_on_the_picture(page, visit):
    visit("finder")
    choose(page, plain("white"))
    expect(page.locator(".box")).to_have_text(["<b>dog 0.40", "cat 0.90"])
    frame = page.locator(".boxed canvas").bounding_box()
    origin, size = [frame["x"], frame["y"], 0, 0], [frame["width"], frame["height"]] * 2
    boxes = [box.bounding_box() for box in page.locator(".box").all()]
    found = np.array([[box[key] for key in ("x", "y", "width", "height")] for box in boxes])
    expected = [[0.5, 0, 0.5, 1], [0, 0, 0.5, 0.5]]
    np.testing.assert_allclose((found - origin) / size, expected, atol=0.01)
    page.get_by_label("Threshold").fill("0.5")
    press(page, "Send")
    expect(page.locator(".box")).to_have_text(["cat 0.90"])


@pytest.mark.parametrize(
    ("kind", "orientations"), [("JPEG", [6]), ("PNG", [6]), ("WEBP", range(1, 9))]
)
def test_a_picture_is_shown_upright(page, visit, kind, orientations):
    greys = np.array([[0, 80], [160, 240]], np.uint8)
    picture = Image.fromarray(greys).resize((64, 32), Image.Resampling.NEAREST).convert("RGB")
    visit("finder")
    for orientation in orientations:
        (exif := Image.Exif())[0x112] = orientation
        choose(page, content := encoded(picture, kind, exif=exif), f"turned {orientation}")
        upright = ImageOps.exif_transpose(Image.open(io.BytesIO(content)))
        width, height = upright.size
        expect(page.locator(".preview")).to_contain_text(f"{width} × {height}")
        url = page.locator(".boxed canvas").evaluate("canvas => canvas.toDataURL()")
        shown = Image.open(io.BytesIO(base64.b64decode(url.split(",")[1]))).convert("RGB")
        assert np.abs(np.asarray(shown, int) - np.asarray(upright)).mean() < 2


def test_files_that_the_browser_cannot_show(page, visit):
    visit("finder")
    choose(page, plain("red", "TIFF"), "scan.tiff")
    expect(page.locator(".reply")).to_contain_text("cannot show the picture")
    expect(labels(page)).to_have_text(["cat", "<b>dog"])
    choose(page, b"%PDF-1.7 and so on", "paper.pdf", status=400)
    expect(page.locator(".reply .problem")).to_contain_text("the body")
    press(page, "Reset")
    expect(page.locator(".preview")).to_contain_text("paste a picture")


def test_settings_show_their_origins_or_what_is_missing(page, visit):
    visit("finder")
    settings = region(page, "Task: object-detection")
    for row in ("scale 1/255 config", "size [8, 8] the graph", "threshold 0.25 default"):
        expect(settings.get_by_role("row", name=row)).to_be_visible()
    expect(settings.get_by_text("thing997")).to_be_hidden()
    settings.get_by_text("1,000 labels").click()
    expect(settings.get_by_text("999 thing997")).to_be_visible()
    visit("bare")
    expect(region(page, "Runtime")).to_contain_text("Put these lines in its config")
    send(page)


def test_a_text_gets_bars(page, visit):
    visit("judge")
    page.get_by_label("Text to classify").fill('d "it\'s"\n\\')
    page.keyboard.press("Control+Enter")
    expect(labels(page)).to_have_text(["high", "low"])
    shown = json.loads(region(page, "Reply").inner_text())
    assert run_copied(page, "curl") == run_copied(page, "Python") == shown
    press(page, "JSON")
    send(page)


def test_entities_are_marked_by_code_points(page, visit):
    visit("tagger")
    page.get_by_label("Text to search").fill("😀😀 a <i> 𝒳 b c")
    send(page)
    expect(page.locator("mark")).to_have_text(["aPER", "bLOC"])
    expect(page.locator(".marked")).to_have_text("😀😀 aPER <i> 𝒳 bLOC c")


def test_sentences_are_compared_and_passages_ranked(page, visit):
    def vector(text):
        return unit(TABLE[ids_of(text)].mean(axis=0))

    visit("encoder")
    page.get_by_label("Sentence").fill("a b")
    page.get_by_label("Others").fill("c d\n\nb a\n")
    send(page)
    expect(labels(page)).to_have_text(["b a", "c d"])
    cosine = vector("a b") @ vector("c d")
    expect(page.locator(".scores b")).to_have_text(["1.0000", f"{cosine:.4f}"])

    visit("scorer")
    page.get_by_label("Query").fill("a")
    page.get_by_label("Passages").fill("b\nd d\na")
    send(page)
    expect(labels(page)).to_have_text(["d d", "b", "a"])


def test_requests_to_a_model_with_state_are_the_steps_of_a_sequence(page, visit):
    def add(value, next_step):
        send(page, {"instances": [[value]]})
        expect(page.get_by_text(f"is step {next_step} of")).to_be_visible()
        return json.loads(region(page, "Reply").inner_text())["predictions"]

    visit("total")
    assert [add(5, 2), add(6, 3)] == [[[5]], [[11]]]
    for language in ("Python", "curl"):
        assert run_copied(page, language) == {"predictions": [[6]]}
    held = []
    page.route("**/*:predict", lambda route: held.append(route), times=1)
    press(page, "Send")
    expect(page.get_by_label("Outcome")).to_contain_text("Waiting")
    wait_until(lambda: page.wait_for_timeout(10) or held)  # Handlers run only during its calls.
    press(page, "New sequence")
    held[0].continue_()
    expect(page.get_by_label("Outcome")).to_contain_text("HTTP 200")
    assert add(1, 2) == [[1]]
