"""Pictures of every kind, by every way in."""

import struct
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from huggingface_hub import InferenceClient
from PIL import Image

from support.clients import CLIENTS
from support.folders import QUICK_POLL, write
from support.pictures import COLOURS, b64, encoded, noise, plain, put_picture_model, send_tensor
from support.refusals import Refused
from support.server import wait_until

RED, BLUE = plain("red"), plain("blue")
WINNER = np.e / (np.e + 2)
PHOTO = noise(12, 7)


def post(server, model, content):
    return server.http.post(f"/models/{model}", content=content)


def best(answer):
    return answer[0]["label"]


@pytest.mark.parametrize("model", ["colours", "apart"])
def test_hugging_faces_client(tasks, model):
    client = InferenceClient(f"{tasks.url}/models/{model}", token="none")
    found = client.image_classification(BLUE)
    assert [each.label for each in found] == ["blue", "red", "green"]
    assert found[0].score == pytest.approx(WINNER)
    (only,) = client.image_classification(plain("lime"), top_k=1, function_to_apply="none")
    assert (only.label, only.score) == ("green", pytest.approx(1, abs=0.02))


def test_uploads_and_base64(tasks):
    path, files = "/models/colours", [("file", ("a.png", RED)), ("other", ("b.png", BLUE))]
    assert best(tasks.http.post(path, files=files[:1]).json()) == "red"
    both = tasks.http.post(path, files=files, data={"top_k": "1"}).json()
    assert both == [[{"label": name, "score": pytest.approx(WINNER)}] for name in ("red", "blue")]
    forms = [b64(BLUE), f"data:image/png;base64,{b64(RED)}", {"b64": b64(BLUE)}] * 7
    found = tasks.http.post(path, json={"inputs": forms}).json()
    assert list(map(best, found)) == ["blue", "red", "blue"] * 7


def test_callers_at_once_each_get_their_own(tasks):
    def call(level):
        reply = post(tasks, "vectors", plain((level, 0, 255 - level), (level + 1, 9)))
        return reply.json()

    with ThreadPoolExecutor(16) as threads:
        assert list(threads.map(call, range(64))) == [[it, 0, 255 - it] for it in range(64)]
    unit = tasks.http.post("/models/vectors?normalize=true", content=plain((3, 4, 0))).json()
    assert unit == pytest.approx([0.6, 0.8, 0])


@pytest.mark.parametrize("dialect", CLIENTS)
def test_the_tensor_routes_take_encoded_pictures(tasks, dialect):
    logits = send_tensor(tasks, dialect, "colours", [BLUE, RED])
    np.testing.assert_allclose(logits, [[0, 0, 1], [1, 0, 0]], atol=1e-6)
    for model, files, words in (
        ("colours", [RED, b"%PDF-1.7 \xff"], r"'pixels' at \[1\] is a PDF"),
        ("pixels", [RED, encoded(PHOTO)], "requests of their own"),
        ("bare", [RED], "nothing says its scale"),
    ):
        with pytest.raises(Refused, match=words):
            send_tensor(tasks, dialect, model, files)


def test_a_detectors_mask_is_made_for_its_picture(tasks):
    body = {"inputs": {"b64": b64(RED)}, "output_filter": ["logits"]}
    assert tasks.http.post("/v1/models/detr:predict", json=body).json()["outputs"][0][0] == [
        0,
        0,
        5,
    ]


def turned():
    exif = Image.Exif()
    exif[0x0112] = 6
    return encoded(PHOTO.rotate(90, expand=True), exif=exif)


def with_chunks(png, *chunks):
    written = (
        struct.pack(">I", len(each) - 4) + each + struct.pack(">I", zlib.crc32(each))
        for each in chunks
    )
    return png[:33] + b"".join(written) + png[33:]


SIDEWAYS = PHOTO.rotate(90, expand=True)
# A rotation, and a resolution that is a text.
ODD_EXIF = b"Exif\0\0II*\0" + struct.pack(
    "<IH HHI4s HHI4s I", *(8, 2), *(0x112, 3, 1, b"\6"), *(0x11A, 2, 4, b"abc"), 0
)
XMP = b"iTXtXML:com.adobe.xmp\0\1\0\0\0" + zlib.compress(b'<a tiff:Orientation="6"/>')
LONG_NOTE = b"note\0\0" + zlib.compress(bytes(2**21))


def tiled(side):
    """A TIFF of PHOTO in one tile of 16 by 16, whose header says that it has that side."""
    tile = zlib.compress(PHOTO.crop((0, 0, 16, 16)).tobytes())
    tags = {256: 12, 257: 7, 258: 8, 259: 8, 262: 2, 277: 3, 322: side, 323: side, 324: 134}
    entries = (struct.pack("<HHII", tag, 4, 1, it) for tag, it in (tags | {325: len(tile)}).items())
    return b"II*\0\x08\0\0\0\x0a\0" + b"".join(entries) + bytes(4) + tile


GREY = np.asarray(PHOTO.convert("L"))
DEEP = Image.fromarray(GREY.astype(np.uint16) * 257)
FLAT = Image.new("RGB", (16, 16), (200, 100, 50))


@pytest.mark.parametrize(
    ("content", "expected", "tolerance"),
    [
        *((encoded(PHOTO, kind), PHOTO, 0) for kind in ("PNG", "BMP", "TIFF")),
        (encoded(PHOTO, "WEBP", lossless=True), PHOTO, 0),
        (encoded(PHOTO.quantize(), "GIF"), PHOTO.quantize().convert("RGB"), 0),
        (
            encoded(PHOTO.quantize(), transparency=bytes(range(9))),
            PHOTO.quantize().convert("RGB"),
            0,
        ),
        (encoded(PHOTO.convert("RGBA")), PHOTO, 0),
        (turned(), PHOTO, 0),
        (tiled(16), PHOTO, 0),
        (encoded(SIDEWAYS, "TIFF", tiffinfo={0x112: 6}), PHOTO, 0),
        (encoded(SIDEWAYS, exif=ODD_EXIF), PHOTO, 0),
        (encoded(PHOTO, exif=b"Exif\0\0nonsense"), PHOTO, 0),
        (with_chunks(encoded(SIDEWAYS), b"iCCP" + LONG_NOTE, XMP, b"zTXt" + LONG_NOTE), PHOTO, 0),
        (encoded(FLAT, "MPO", save_all=True, append_images=[PHOTO]), FLAT, 2),
        (encoded(DEEP, "TIFF", tiffinfo={262: 0}), 255 - GREY[..., None].repeat(3, 2), 0),
        (encoded(FLAT, "JPEG", progressive=True), FLAT, 2),
        (encoded(FLAT.convert("CMYK"), "JPEG"), FLAT, 2),
        *((encoded(PHOTO.convert(mode)), GREY[..., None].repeat(3, 2), 0) for mode in ("L", "LA")),
        *((encoded(DEEP, kind), GREY[..., None].repeat(3, 2), 0) for kind in ("PNG", "TIFF")),
    ],
    ids=lambda each: len(each) if isinstance(each, bytes) else "",
)
def test_formats_and_modes(tasks, content, expected, tolerance):
    (found,) = send_tensor(tasks, "v2-grpc-raw", "pixels", [content])
    np.testing.assert_allclose(found.astype(int), np.asarray(expected), atol=tolerance)


def claiming(width, height):
    """A PNG whose header alone has that size."""
    header = b"IHDR" + struct.pack(">II", width, height) + RED[24:29]
    return RED[:12] + header + struct.pack(">I", zlib.crc32(header)) + RED[33:]


LARGE = noise(64, 64)


@pytest.mark.parametrize(
    ("content", "status", "words"),
    [
        *(
            ((whole := encoded(LARGE, kind))[: len(whole) // 2], 400, "cut short or damaged")
            for kind in ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF")
        ),
        (encoded(LARGE, "JPEG").partition(b"\0")[0], 400, "--data-binary"),
        (b"", 400, "the body is empty"),
        (b"hello", 400, "begins with 'hello'"),
        (b"\0\0\0\x18ftypheic", 400, "HEIC"),
        (encoded(LARGE, "PPM"), 400, "not a picture"),
        (encoded(LARGE.convert("F"), "TIFF"), 400, "floats"),
        (b'{"inputs": "http://127.0.0.1:9/cat.jpg"}', 400, "fetches none"),
        (b'{"inputs": "/home/ada/pictures/holidays/cat.JPG"}', 400, "is a file's name"),
        (b"cat.png", 400, "is a file's name"),
        (b'{"inputs": [[1, 2]]}', 400, ":predict"),
        (claiming(10_000, 6001), 413, "10000 by 6001"),
        (claiming(2**31 - 1, 2**31 - 1), 413, "too many pixels"),
        (b'{"inputs": [%b"x"]}' % (b'"x",' * 256), 413, "257 pictures"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_refusals(tasks, content, status, words):
    reply = post(tasks, "colours", content)
    assert (reply.status_code, words in reply.json()["error"]) == (status, True), reply.text


def test_a_refusal_names_the_uploaded_file(tasks):
    files = [("file", ("good.png", RED)), ("file", ("<bad>\u00e9.png", RED[:50]))]
    assert (
        "'<bad>é.png' is a picture"
        in tasks.http.post("/models/colours", files=files).json()["error"]
    )
    headers = {"content-type": "multipart/form-data; boundary=x"}
    start = b'--x\r\nContent-Disposition: form-data; name="a"; filename="a"\r\n\r\n'
    for body, words in ((start + RED, "cut short"), (b"--x\r\n\0", "malformed")):
        assert words in tasks.http.post("/models/colours", content=body, headers=headers).text


@pytest.mark.parametrize(
    ("model", "files", "words"),
    [
        ("thin", [claiming(1, 20_000)], "so narrow"),
        ("pixels", [claiming(7000, 7000)] * 2, "as tensors"),
        ("colours", [claiming(7000, 7000)] * 5, "pixels in all"),
        ("pixels", [claiming(7000, 7000)], "--max-buffered-bytes"),
        ("colours", [tiled(20_000)], "--max-buffered-bytes"),
    ],
)
def test_what_decoding_would_take_is_judged_from_the_headers(tasks, model, files, words):
    with pytest.raises(Refused, match=words):
        send_tensor(tasks, "v2-rest-binary", model, files)


def test_a_file_that_is_uploaded_as_a_field(tasks):
    reply = tasks.http.post("/models/colours", files={"file": (None, RED)})
    assert "the field 'file' is not text; a file needs a file name" in reply.json()["error"]


def test_no_activation_is_applied_twice(tasks):
    for query in ("", "?function_to_apply=softmax", "?function_to_apply=none"):
        assert post(tasks, f"scores{query}", RED).json()[0]["score"] == pytest.approx(WINNER)
    assert "has applied a softmax" in post(tasks, "scores?function_to_apply=sigmoid", RED).text


def test_an_output_is_not_cut_to_its_first_row(tasks):
    assert "one row for each picture" in post(tasks, "patches", RED).json()["error"]


def test_a_task_adds_no_output_that_config_pbtxt_hides(tasks):
    outputs = tasks.http.get("/v2/models/listed").json()["outputs"]
    assert [each["name"] for each in outputs] == ["scores"]
    assert "does not list the output 'logits'" in post(tasks, "listed", RED).json()["error"]


def boxes(found):
    return [(it["label"], round(it["score"], 3), *dict(it["box"]).values()) for it in found]


@pytest.mark.parametrize("model", ["yolo", "yolov5"])
def test_yolo(tasks, model):
    """The picture is halved, and lies 16 pixels below the top of the input."""
    wide = plain("red", (128, 64))
    cat, dog = ("cat", 0.9, 44, 22, 84, 42), ("dog", 0.7, 46, 22, 86, 42)
    assert boxes(post(tasks, model, wide).json()) == [cat, dog, ("cat", 0.3, 100, 0, 128, 28)]
    found = post(tasks, f"{model}?threshold=0.5&iou=0.95", wide).json()
    assert boxes(found) == [cat, ("cat", 0.8, *dog[2:]), dog]


def test_boxes_are_in_the_upright_picture(tasks):
    exif = Image.Exif()
    exif[0x0112] = 6
    tall = encoded(Image.new("RGB", (128, 64)), "JPEG", exif=exif)
    assert boxes(post(tasks, "final", tall).json()) == [("dog", 0.9, 12, 54, 52, 74)]


def test_detr(tasks):
    client, picture = (
        InferenceClient(f"{tasks.url}/models/detr", token="none"),
        plain("red", (200, 100)),
    )
    (found,) = client.object_detection(picture)
    assert (found.label, found.score) == ("dog", pytest.approx(np.exp(4) / (np.exp(4) + 2)))
    assert (found.box.xmin, found.box.ymin, found.box.xmax, found.box.ymax) == (-25, 25, 125, 75)
    assert [each.label for each in client.object_detection(picture, threshold=0.4)] == [
        "dog",
        "cat",
    ]
    assert boxes(post(tasks, "rt-detr?threshold=0.9", picture).json()) == [
        *(("c", 0.993, 50, 25, 150, 75), ("b", 0.982, -25, 25, 125, 75))
    ]


def test_the_banner_and_the_metadata_say_where_settings_came_from(tasks):
    assert "scale 1/255 (config)" in tasks.output()
    assert "pictures off: it has no preprocessor_config.json beside it" in tasks.output()
    metadata = tasks.http.get("/v1/models/yolo/metadata").json()
    image = metadata["image"]
    assert (metadata["task"], metadata["text"]["task"]) == ("object-detection", None)
    for name, takes in {"yolo": "image", "bare": "image", "sentiment": "text"}.items():
        assert tasks.http.get(f"/v1/models/{name}/metadata").json()["takes"] == takes
    assert (image["fit"], image["origins"]["fit"]) == ("letterbox", "its metadata")
    assert "`image: {scale: 1/255, mean:" in post(tasks, "bare", RED).json()["error"]


def test_an_export_is_followed_as_its_files_change(start_server, tmp_path):
    def put(labels):
        timm = {"input_size": [3, 8, 8], "mean": [0], "std": [1]}
        config = {"num_classes": 3, "label_names": labels, "pretrained_cfg": timm}
        put_picture_model(tmp_path / "timm", COLOURS, files={"config.json": config})

    put(["r", "g", "b"])
    write(put_picture_model(tmp_path / "other") / "config.json", '{"of": "another program"}')
    server = start_server(tmp_path, QUICK_POLL)
    assert "curl --data-binary @picture.jpg http" in server.output()
    assert best(post(server, "timm", RED).json()) == "r"
    put(["rot", "grün", "blau"])
    wait_until(lambda: best(post(server, "timm", RED).json()) == "rot")
    put_picture_model(tmp_path / "other", COLOURS.replace("logits", "renamed"))
    wait_until(lambda: "renamed" in server.http.get("/v2/models/other").text)
