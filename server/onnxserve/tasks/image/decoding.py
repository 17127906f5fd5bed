"""From a picture's file to its pixels, upright and at eight bits."""

import base64
import contextlib
import io
import math
import re
from collections.abc import Iterator

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from onnxserve.core.errors import InvalidInput, ServeError, TooLarge, quoted

# Pillow has dozens more, some of which start other programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF")
_SEND_ONE = "send JPEG, PNG, WebP, GIF, BMP or TIFF"
# No picture begins with this many letters.
_BASE64 = re.compile(rb"\s{0,9}(data:[^,]{0,100},)?(?=[A-Za-z0-9+/_-]{24})")
_URL = re.compile(rb"\s{0,9}[a-z][a-z0-9]{1,8}://", re.I)
_FILE_NAME = re.compile(rb"[^\0-\x1f]{1,1000}\.(jpe?g|png|webp|gif|bmp|tiff?)", re.I)
_OWN_STARTS = re.compile(rb"\xff\xd8|\x89PNG|GIF8|RIFF....WEBP|BM|II\*|MM\0\*", re.S)
_FOREIGN_STARTS = {
    "a PDF": rb"%PDF",
    "an AVIF picture": rb"....ftypavi",
    "a HEIC picture": rb"....ftyp(he|mif)",
    "a video": rb"....ftyp",
    "a ZIP archive": rb"PK\x03",
    "SVG, XML or HTML": rb"(\xef\xbb\xbf)?\s{0,9}<",
    "a pointer of Git LFS": rb"version https://git-lfs",
    "empty": rb"\Z",
}
_TIFF_BITS_PER_SAMPLE, _TIFF_PHOTOMETRIC, _TIFF_TILE_SIDES = 258, 262, (322, 323)
_TIFF_WHITE_IS_ZERO = 0
_PNG_START = b"\x89PNG\r\n\x1a\n"
_PNG_COMPRESSED_NOTES = (b"iCCP", b"zTXt", b"iTXt")
_PNG_ROTATION_KEYWORDS = (b"Raw profile type exif", b"XML:com.adobe.xmp")
# Pillow holds four bytes for each, and one copy to turn or convert them. libwebp has two more.
_BYTES_PER_PIXEL, _BYTES_PER_WEBP_PIXEL = 8, 16


class Picture:
    """Making it reads only the header. Both steps block."""

    def __init__(self, data: bytes, label: str, max_pixels: int) -> None:
        self.label = label
        if _URL.match(data):
            raise InvalidInput(f"{label} is a URL, and the server fetches none; send the picture")
        if _FILE_NAME.fullmatch(data):
            raise InvalidInput(f"{label} is a file's name; send the file's content")
        if start := _BASE64.match(data):
            with contextlib.suppress(ValueError):  # Then it is refused below.
                data = base64.b64decode(data[start.end() :] + b"==", b"-_")
        self._data = _without_notes(data) if data.startswith(_PNG_START) else data
        with self._refusing():
            image = self._opened()  # It is not kept, since its metadata may be larger than it.
            tags = getattr(image, "tag_v2", {})
            tile_pixels = math.prod(int(tags.get(side, 0)) for side in _TIFF_TILE_SIDES)
        self.size = width, height = image.size  # As it is stored, which may be on its side.
        if width * height > max_pixels:
            raise TooLarge(
                f"{label} has {width} by {height} pixels; the limit is {max_pixels} "
                "(image.max_pixels)"
            )
        pixel_bytes = _BYTES_PER_WEBP_PIXEL if image.format == "WEBP" else _BYTES_PER_PIXEL
        # A tile is decoded whole, however little of it the picture covers.
        self.peak_bytes = (width * height + max(tile_pixels, 0)) * pixel_bytes

    def decoded(self, mode: str) -> Image.Image:
        """It is the first frame, and as in transformers, alpha is dropped."""
        with self._refusing():
            image = self._opened()
            if image.mode in ("I", "F"):
                raise InvalidInput(
                    f"{self.label} holds floats, or signed or 32-bit integers, whose range nothing "
                    "states; send 8 or 16 bits for each channel"
                )
            image.load()
            _turn_upright(image)
            if image.mode.startswith("I;16"):
                image = _at_eight_bits(image)
            elif image.mode == "LAB":  # Pillow has no way from that to grey.
                image = image.convert("RGB")
            return image if image.mode == mode else image.convert(mode)

    def _opened(self) -> Image.Image:
        return Image.open(io.BytesIO(self._data), formats=_FORMATS)

    @contextlib.contextmanager
    def _refusing(self) -> Iterator[None]:
        try:
            yield
        except Image.DecompressionBombError:
            raise TooLarge(f"{self.label} has too many pixels (image.max_pixels)") from None
        except (ServeError, MemoryError):
            raise
        except Exception as error:  # Pillow's readers raise nearly anything.
            raise InvalidInput(f"{self.label} {self._problem(error)}") from None

    def _problem(self, error: Exception) -> str:
        data = self._data
        if _OWN_STARTS.match(data):
            detail = "" if isinstance(error, UnidentifiedImageError) else f": {quoted(str(error))}"
            was_stripped = b"\0" not in data or not (b"\n" in data or b"\r" in data)
            advice = "; curl needs --data-binary for a file, not -d" if was_stripped else ""
            return f"is a picture that is cut short or damaged{detail}{advice}"
        kinds = (kind for kind, start in _FOREIGN_STARTS.items() if re.match(start, data, re.S))
        unknown = f"not a picture: it begins with {quoted(data[:24].decode('latin-1'))}"
        return f"is {next(kinds, unknown)}; {_SEND_ONE}"


def _without_notes(png: bytes) -> bytes:
    """Pillow inflates each to a thousand times its size, and only the rotation is of use."""
    kept, wanted = io.BytesIO(), set(_PNG_ROTATION_KEYWORDS)
    copied, at = 0, len(_PNG_START)
    while at < len(png):
        end = at + 12 + int.from_bytes(png[at : at + 4])
        if png[at + 4 : at + 8] in _PNG_COMPRESSED_NOTES:
            if (keyword := png[at + 8 : at + 40].partition(b"\0")[0]) in wanted:
                wanted.remove(keyword)
            else:
                kept.write(memoryview(png)[copied:at])
                copied = end
        at = end
    if not copied:
        return png
    kept.write(memoryview(png)[copied:])
    return kept.getvalue()


def _turn_upright(image: Image.Image) -> None:
    """As in a viewer, faulty EXIF spoils no picture. Pillow turns it before it rewrites that."""
    try:
        ImageOps.exif_transpose(image, in_place=True)
    except MemoryError:
        raise
    except Exception:
        return


def _at_eight_bits(grey: Image.Image) -> Image.Image:
    """Converting would make all above 255 white, and Pillow inverts only shallower pictures."""
    tags = getattr(grey, "tag_v2", {})
    values = (np.asarray(grey) >> tags.get(_TIFF_BITS_PER_SAMPLE, (16,))[0] - 8).astype(np.uint8)
    is_inverted = tags.get(_TIFF_PHOTOMETRIC) == _TIFF_WHITE_IS_ZERO
    return Image.fromarray(~values if is_inverted else values)
