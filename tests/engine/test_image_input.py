"""Opening images from every kind of source, and preparing them as transformers does."""

import asyncio
import base64
import contextlib
import http.server
import io
import struct
import threading
import time
import urllib.parse
import zlib

import numpy as np
import pytest
from PIL import Image
from transformers.models.gemma3.image_processing_pil_gemma3 import Gemma3ImageProcessorPil

from jaxserve.errors import CheckpointError, InvalidArgumentError
from jaxserve.images import fetch as image_fetch
from jaxserve.images import open as image_files
from jaxserve.images.open import open_image
from jaxserve.models.config import PixelSettings
from jaxserve.models.vision.gemma3_pixels import Gemma3Pixels


def pixels_for(config, size):
    return Gemma3Pixels.from_config(PixelSettings(config), size)


def noise(*shape, dtype=np.uint8):
    return np.random.default_rng(shape).integers(0, np.iinfo(dtype).max + 1, shape, dtype)


def encoded(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


RGB = noise(12, 20, 3)
PNG = encoded(Image.fromarray(RGB))


def rotated():
    exif = Image.Exif()
    exif[0x0112] = 6  # The viewer turns it clockwise.
    return encoded(Image.fromarray(np.rot90(RGB)), exif=exif), RGB


def with_alpha(channels):
    pixels = noise(12, 20, channels + 1)
    pixels[0, :, -1] = 0
    alpha = pixels[..., -1:] / 255
    return encoded(Image.fromarray(pixels)), np.rint(pixels[..., :-1] * alpha + 255 * (1 - alpha))


def palette():
    colours, indices = noise(8, 3), noise(12, 20) % 8
    image = Image.fromarray(indices)
    image.putpalette(colours.tobytes())
    return encoded(image, transparency=3), np.where(indices[..., None] == 3, 255, colours[indices])


def cmyk():
    inks = np.dstack([255 - RGB, np.zeros((12, 20), np.uint8)])
    return encoded(Image.frombytes("CMYK", (20, 12), inks.tobytes()), "TIFF"), RGB


def sixteen_bits(kind, transparent=False):
    values = noise(12, 20, dtype=np.uint16)
    options = {"transparency": int(values[0, 0])} if transparent else {}
    want = np.where(transparent & (values == values[0, 0]), 255, np.rint(values / 65535 * 255))
    return encoded(Image.fromarray(values), kind, **options), want[..., None]


FILES = {
    "orientation 6": rotated,
    "RGBA": lambda: with_alpha(3),
    "grey with alpha": lambda: with_alpha(1),
    "palette": palette,
    "grey": lambda: (encoded(Image.fromarray(RGB[..., 0])), RGB[..., :1]),
    "CMYK": cmyk,
    "16-bit PNG": lambda: sixteen_bits("PNG", transparent=True),
    "16-bit TIFF": lambda: sixteen_bits("TIFF"),
    "16-bit PGM": lambda: sixteen_bits("PPM"),
    "WebP": lambda: (encoded(Image.fromarray(RGB), "WEBP", lossless=True), RGB),
}


@pytest.mark.parametrize("kind", FILES)
def test_orientations_and_modes_from_a_path_bytes_and_pil(kind, tmp_path):
    data, want = FILES[kind]()
    (tmp_path / "image").write_bytes(data)
    given = Image.open(io.BytesIO(data))
    before = given.mode, given.size, given.tobytes(), dict(given.getexif())
    for source in (tmp_path / "image", data, given):
        image = open_image(source)
        assert image.mode == "RGB" and image is not given
        np.testing.assert_array_equal(image, np.broadcast_to(want, (12, 20, 3)))
        np.testing.assert_array_equal(open_image(image), image)
    assert (given.mode, given.size, given.tobytes(), dict(given.getexif())) == before


def test_every_spelling_of_a_source_and_which_are_only_for_local_callers(tmp_path, server):
    jpeg = encoded(Image.fromarray(RGB), "JPEG")  # Its base64 looks like an absolute path.
    want, text = np.asarray(Image.open(io.BytesIO(jpeg))), base64.b64encode(jpeg).decode()
    (path := tmp_path / "a b.jpg").write_bytes(jpeg)
    inline = [bytearray(jpeg), text, base64.encodebytes(jpeg).decode(), base64.urlsafe_b64encode(jpeg).decode()]
    for source in (*inline, f"data:image/jpeg;base64,{text}", f"data:image/jpeg,{urllib.parse.quote(jpeg)}"):
        for local in (True, False):
            np.testing.assert_array_equal(open_image(source, local=local), want)
    for source in (path, str(path), path.as_uri()):
        np.testing.assert_array_equal(open_image(source), want)
        with pytest.raises(InvalidArgumentError, match=r"a b\.jpg.*only a local caller"):
            open_image(source, local=False)
    with pytest.raises(InvalidArgumentError, match="is a URL, which only a local caller"):
        open_image(f"{server}/hops/0", local=False)


def claiming(width, height):
    """A PNG whose header alone is that large."""
    header = b"IHDR" + struct.pack(">II", width, height) + PNG[24:29]
    return PNG[:12] + header + struct.pack(">I", zlib.crc32(header)) + PNG[33:]


BAD = {
    "truncated PNG": (PNG[:400], "damaged.*truncated"),
    "truncated JPEG": (encoded(Image.fromarray(noise(64, 64, 3)), "JPEG")[:-500], "damaged.*truncated"),
    "text": (b"hello", "unknown format"),
    "EPS": (encoded(Image.fromarray(RGB), "EPS"), "unknown format"),
    "past our limit": (claiming(9000, 8000), "9000 by 8000.*64,000,000"),
    "past Pillow's limit": (claiming(90_000, 80_000), "64,000,000"),
    "empty": (Image.new("RGB", (0, 4)), "0 by 4"),
    "float": (Image.new("F", (4, 4)), "range is unknown"),
    "no file": ("missing/cat.png", "missing/cat.png.*neither a file"),
    "a folder": (".", "cannot be read"),
    "bad base64": ("data:image/png;base64,@@", "data URL"),
    "a number": (7, "An image is 7"),
}


@pytest.mark.parametrize("kind", BAD)
def test_a_bad_image_is_refused_with_its_cause(kind):
    with pytest.raises(InvalidArgumentError, match=BAD[kind][1]):
        open_image(BAD[kind][0])


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        ok = b"HTTP/1.0 200 OK\r\n"
        with contextlib.suppress(OSError):
            match self.path.split("/")[1:]:
                case ["hops", "0"]:
                    self.wfile.write(ok + b"\r\n" + PNG)
                case ["hops", left]:
                    self.wfile.write(b"HTTP/1.0 302 Found\r\nLocation: /hops/%d\r\n\r\n" % (int(left) - 1))
                case ["to-file"]:
                    self.wfile.write(b"HTTP/1.0 302 Found\r\nLocation: file:///missing/cat.png\r\n\r\n")
                case ["length", length]:
                    self.wfile.write(ok + b"Content-Length: %d\r\n\r\n" % int(length) + PNG)
                case ["large"]:
                    self.wfile.write(ok + b"\r\n" + bytes(20_000))
                case ["drip", part]:
                    self.wfile.write(ok + (b"\r\n" if part == "body" else b"Slow: "))
                    for _ in range(600):
                        self.wfile.write(b"a")
                        time.sleep(0.05)
                case _:
                    self.wfile.write(b"HTTP/1.0 404 Not Found\r\n\r\n")


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_a_url_is_fetched_within_limits(server, monkeypatch):
    monkeypatch.setattr(image_files, "MAX_BYTES", 10_000)
    for path in ("hops/5", f"length/{len(PNG)}"):
        np.testing.assert_array_equal(open_image(f"{server}/{path}"), RGB)
    for path, cause in {
        "hops/6": "limit of 5 times",
        "to-file": "not http or https",
        "large": "limit of 10,000 bytes",
        "length/10001": "limit of 10,000 bytes",
        "length/9000": "bytes early",
        "a cät": "404",
    }.items():
        with pytest.raises(InvalidArgumentError, match=f"{path}.*{cause}"):
            open_image(f"{server}/{path}")


def test_a_url_is_fetched_from_within_an_event_loop(server):
    async def caller():
        return open_image(f"{server}/hops/1")

    np.testing.assert_array_equal(asyncio.run(caller()), RGB)


@pytest.mark.parametrize("part", ["headers", "body"])
def test_a_slow_drip_ends_at_the_deadline(part, server, monkeypatch):
    monkeypatch.setattr(image_fetch, "MAX_SECONDS", 0.5)
    start = time.monotonic()
    with pytest.raises(InvalidArgumentError, match=r"limit of 0\.5 s"):
        open_image(f"{server}/drip/{part}")
    for thread in threading.enumerate():
        if thread.name == "jaxserve-fetch":
            thread.join()
    assert time.monotonic() - start < 10


SIZE = {"size": {"height": 28, "width": 28}}
CROPS = {"pan_and_scan_min_crop_size": 256, "pan_and_scan_max_num_crops": 4, "pan_and_scan_min_ratio_to_activate": 1.2}
CONFIGS = [
    {},
    SIZE | {"resample": 3, "rescale_factor": 0.003, "image_mean": [0.4, 0.1, 0.7], "image_std": [0.2, 0.9, 0.6]},
    {"do_rescale": False, "resample": 0, "image_mean": 100.0, "image_std": 60.0, "pan_and_scan_max_num_crops": 1},
    {"do_normalize": False, "pan_and_scan_min_crop_size": 30, "pan_and_scan_min_ratio_to_activate": 2.0},
]


@pytest.mark.parametrize("config", CONFIGS)
def test_pixels_and_crops_are_those_of_transformers(config):
    ours, oracle = pixels_for(config, 28), Gemma3ImageProcessorPil(**SIZE | CROPS | config)
    counts = set()
    for shape in [(300, 300), (500, 599), (500, 600), (751, 300), (260, 1501), (255, 900), (300, 510), (40, 100)]:
        image = Image.fromarray(noise(*shape, 3))
        pixels = np.stack([ours.resize(each) for each in (image, *ours.crops(image))])
        want = np.stack(oracle(image, do_pan_and_scan=True)["pixel_values"]).transpose(0, 2, 3, 1)
        assert pixels.dtype == np.uint8
        np.testing.assert_allclose(pixels * np.array(ours.scale) + ours.offset, want, atol=1e-5, rtol=0)
        counts.add(len(pixels))
    assert 1 in counts and len(counts) > 1


def test_a_saved_config_is_read():
    saved = Gemma3ImageProcessorPil(**SIZE, do_pan_and_scan=True).to_dict()
    assert pixels_for(saved, 28).pan_and_scan
    assert pixels_for(saved | {"do_pan_and_scan": None}, 28) == pixels_for({}, 28)
    assert not pixels_for({}, 28).pan_and_scan


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("size", {"height": 28, "width": 56}),
        ("size", {"shortest_edge": 28}),
        ("resample", 9),
        ("do_resize", False),
        ("do_center_crop", True),
        ("do_convert_rgb", False),
        ("do_normalize", "yes"),
        ("rescale_factor", -1),
        ("image_mean", [0.5, 0.5]),
        ("image_std", [1, 0, 1]),
        ("pan_and_scan_max_num_crops", 0),
    ],
)
def test_an_unsupported_setting_is_refused_by_name(key, value):
    with pytest.raises(CheckpointError, match=rf"preprocessor_config\.json: {key} is"):
        pixels_for({key: value}, 28)


def test_eight_bit_values_in_a_32_bit_image_are_not_taken_for_black():
    with pytest.raises(InvalidArgumentError, match="whose range is unknown"):
        open_image(Image.new("L", (4, 4), 128).convert("I"))
