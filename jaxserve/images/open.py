"""From whatever a caller passes as an image to upright RGB pixels."""

import base64
import contextlib
import io
import os
import reprlib
import urllib.parse
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from jaxserve.errors import InvalidArgumentError

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_PIXELS = 64_000_000
MAX_BYTES = 64 << 20
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "AVIF")
"""Pillow knows many more, some of which it hands to other programs."""

_LIMIT = f"the limit is 1 to {MAX_PIXELS:,} pixels. Resize it."
_SEND_IT = "Send the image itself, as bytes, base64 or a data URL."


class Found(NamedTuple):
    image: "Image"
    data: "bytes | Image"
    """The source in a form that names no file."""
    name: str


class _NotAnImageError(InvalidArgumentError):
    pass


def _refuse(name: str, value: object, expected: str) -> InvalidArgumentError:
    return InvalidArgumentError(f"{name} is {reprlib.repr(value)}, but must be {expected}.")


def open_image(source: object, *, local: bool = True) -> "Image":
    """A new RGB image. Only a `local` caller may name a file or a URL. Of an animation, this is the first frame."""
    from PIL import ImageOps

    found = find_image(source, local=local)
    with _naming(found.name):
        return _flattened(_eight_bits(ImageOps.exif_transpose(found.image), found.name))


def find_image(source: object, *, local: bool) -> Found:
    """Reads the image's file, but decodes only its header."""
    from PIL.Image import Image

    if isinstance(source, Image):
        return _header(source, "The image")
    if isinstance(source, bytes | bytearray | memoryview):
        return _header(bytes(source), "The image")
    if isinstance(source, os.PathLike):
        return _from_file(os.fsdecode(source), local)
    if not isinstance(source, str) or not source:
        raise _refuse("An image", source, "a path, a URL, a data URL, base64, bytes or a PIL image")
    if source[:5].lower() == "data:":
        return _header(_from_data_url(source), "The image in the data URL")
    if is_url(source):
        return _from_url(source, local)
    if (path := image_path(source, local)) is not None:
        return _from_file(path, local)
    return _from_text(source, local)


def is_url(source: object) -> bool:
    return isinstance(source, str) and source[:8].lower().startswith(("http://", "https://"))


def image_path(source: str, local: bool = True) -> str | None:
    """The file that a source names. The text alone cannot tell: a JPEG in base64 starts with `/9j/`."""
    if source[:7].lower() == "file://":
        return urllib.parse.unquote(source[len("file://") :].removeprefix("localhost"))
    return source if local and "\0" not in source and os.path.exists(os.path.expanduser(source)) else None


def _from_text(text: str, local: bool) -> Found:
    try:
        return _header(_from_base64(text) or b"", "The image")
    except _NotAnImageError:
        name, encoded = repr(text) if len(text) < 300 else reprlib.repr(text), f"base64 of {', '.join(FORMATS)}"
        if local:
            raise InvalidArgumentError(f"The image {name} is neither a file nor {encoded}. Check the path.") from None
        raise InvalidArgumentError(
            f"The image {name} is not {encoded}, and only a local caller may pass a path. {_SEND_IT}"
        ) from None


def _from_base64(text: str) -> bytes | None:
    text = "".join(text.split()).rstrip("=").replace("-", "+").replace("_", "/")
    try:
        return base64.b64decode(text + "=" * (-len(text) % 4), validate=True)
    except ValueError:
        return None


def _from_data_url(url: str) -> bytes:
    header, comma, payload = url.partition(",")
    if comma and not header.lower().endswith(";base64"):
        return urllib.parse.unquote_to_bytes(payload.encode(errors="replace"))
    if not (data := _from_base64(urllib.parse.unquote(payload))):
        raise _refuse("The image's data URL", url, "like data:image/png;base64, followed by valid base64")
    return data


def _from_url(url: str, local: bool) -> Found:
    from jaxserve.images.fetch import fetch

    name = f"The image {url[:200]!r}"
    if not local:
        raise InvalidArgumentError(f"{name} is a URL, which only a local caller may pass. {_SEND_IT}")
    return _header(fetch(url, MAX_BYTES), name)


def _from_file(path: str, local: bool) -> Found:
    name = f"The image {path[:300]!r}"
    if not local:
        raise InvalidArgumentError(f"{name} is a path, which only a local caller may pass. {_SEND_IT}")
    try:
        with open(os.path.expanduser(path), "rb") as file:
            data = file.read(MAX_BYTES + 1)
    except (OSError, ValueError) as error:
        raise InvalidArgumentError(f"{name} cannot be read: {error}. Check the path.") from None
    return _header(data, name)


def _header(source: "bytes | Image", name: str) -> Found:
    from PIL import Image

    if isinstance(source, bytes) and len(source) > MAX_BYTES:
        raise InvalidArgumentError(f"{name} is larger than the limit of {MAX_BYTES:,} bytes. Shrink or compress it.")
    with _naming(name):
        image = Image.open(io.BytesIO(source), formats=FORMATS) if isinstance(source, bytes) else source
    if not 0 < image.width * image.height <= MAX_PIXELS:
        raise InvalidArgumentError(f"{name} is {image.width} by {image.height}, but {_LIMIT}")
    return Found(image, source, name)


@contextlib.contextmanager
def _naming(name: str) -> Iterator[None]:
    from PIL import Image, UnidentifiedImageError

    try:
        yield
    except InvalidArgumentError:
        raise
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise InvalidArgumentError(f"{name} is too large: {_LIMIT}") from None
    except UnidentifiedImageError:
        raise _NotAnImageError(
            f"{name} is damaged or in an unknown format. Save it as one of {', '.join(FORMATS)}."
        ) from None
    except Exception as error:  # Each of Pillow's decoders fails in its own ways.
        raise InvalidArgumentError(f"{name} is damaged: {error}. Pass a whole copy of it.") from None


def _eight_bits(image: "Image", name: str) -> "Image":
    """Pillow's own conversion clips wide grey values at 255, which turns nearly all of them white."""
    from PIL import Image

    if image.mode != "F" and not image.mode.startswith("I"):
        return image
    values = np.asarray(image)
    # Mode I is how Pillow holds some 16-bit files, and also what `convert("I")` makes of 8-bit values.
    if image.mode == "F" or values.min() < 0 or values.max() > 0xFFFF or (image.mode == "I" and 0 < values.max() < 256):
        raise InvalidArgumentError(f"{name} has float or 32-bit values, whose range is unknown. Use 8 or 16 bits.")
    grey = ((values.astype(np.uint32) + 128) // 257).astype(np.uint8)
    if isinstance(transparent := image.info.get("transparency"), int):
        grey[values == transparent] = 255
    return Image.fromarray(grey)


def _flattened(image: "Image") -> "Image":
    """On white, since the colours under transparent pixels are arbitrary."""
    from PIL import Image

    flat = Image.new("RGB", image.size, "white")
    if image.has_transparency_data:
        image = (image.convert("LA") if image.mode == "La" else image).convert("RGBA")
        flat.paste(image, mask=image)
    else:
        flat.paste(image.convert("RGB"))
    return flat
