"""From a picture's file to its pixels, upright and at eight bits."""

import base64
import contextlib
import io
import re
import warnings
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
_TIFF_BITS_PER_SAMPLE = 258
# Pillow holds four bytes for each, and one copy to turn or convert them. libwebp has two more.
_BYTES_PER_PIXEL, _BYTES_PER_WEBP_PIXEL = 8, 16

warnings.filterwarnings("ignore", module="PIL")  # They are about callers' files.


class Picture:
    """Making it reads only the header. Both steps block."""

    def __init__(self, data: bytes, label: str, max_pixels: int) -> None:
        self.label = label
        if _URL.match(data):
            raise InvalidInput(f"{label} is a URL, and the server fetches none; send the picture")
        if start := _BASE64.match(data):
            with contextlib.suppress(ValueError):  # Then it is refused below.
                data = base64.b64decode(data[start.end() :] + b"==", b"-_")
        self._data = data
        with self._refusing():
            self._image = Image.open(io.BytesIO(data), formats=_FORMATS)
        self.size = width, height = self._image.size  # As it is stored, which may be on its side.
        if width * height > max_pixels:
            raise TooLarge(
                f"{label} has {width} by {height} pixels; the limit is {max_pixels} "
                "(image.max_pixels)"
            )
        is_webp = self._image.format == "WEBP"
        self.peak_bytes = width * height * (_BYTES_PER_WEBP_PIXEL if is_webp else _BYTES_PER_PIXEL)

    def decoded(self, mode: str) -> Image.Image:
        """Once only. It is the first frame, and as in transformers, alpha is dropped."""
        image: Image.Image = self._image
        del self._image
        with self._refusing():
            if image.mode in ("I", "F"):
                raise InvalidInput(
                    f"{self.label} holds floats, or signed or 32-bit integers, whose range nothing "
                    "states; send 8 or 16 bits for each channel"
                )
            bits = getattr(image, "tag_v2", {}).get(_TIFF_BITS_PER_SAMPLE, (16,))[0]
            ImageOps.exif_transpose(image, in_place=True)
            if image.mode.startswith("I;16"):  # Converting would make all above 255 white.
                image = Image.fromarray((np.asarray(image) >> bits - 8).astype(np.uint8))
            return image if image.mode == mode else image.convert(mode)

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
