"""What `File` takes and refuses, and how an image is fitted to a model."""

import io
import os
import struct
import zlib

import pytest
from PIL import Image

from conjure import ConfigError, File
from conjure.interpreters.system import images
from tests.inputs.samples import document, noise, picture, report, saved


def claiming(width, height):
    """A small PNG whose header claims that size."""
    data = picture()
    header = b"IHDR" + struct.pack(">II", width, height) + data[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("a.png", b"", "is empty"),
        ("a.png", saved(noise(64, 64))[:5000], "damaged image"),
        ("a.jpg", saved(noise(640, 640), "jpeg")[:90_000], "damaged image"),
        ("a.png", b"<!DOCTYPE html><title>404</title>", "is not an image.*DOCTYPE"),
        ("a.png", claiming(12_000, 12_000), "million pixels"),
        ("a.png", claiming(90_000, 90_000), "million pixels"),
        ("a.heic", b"\0\0\0\x18ftypheic\0\0\0\0", "Export it as JPEG"),
        ("a.pdf", report(3)[:700], "cut short"),
        ("a.pdf", b"%PDF-1.7\nnothing\n%%EOF", "damaged PDF"),
        ("a.pdf", b"version https://git-lfs", "is not a PDF.*version https"),
        ("a.docx", b"PK\3\4\x14\0\6\0\x08\0\0\0", "not an image, a PDF or text"),
        ("a.txt", "café au lait".encode("cp1252"), "not UTF-8"),
        ("a.txt", b"a" * (9 << 20), "the most is 8"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_cannot_be_used_is_refused_by_name_and_cause(place, name, data, cause):
    (place / name).write_bytes(data)
    with pytest.raises(ConfigError, match=f"{name}.*{cause}"):
        File(name)


def test_what_is_not_a_small_ordinary_file_is_not_read(place):
    os.mkfifo("pipe")
    with open("huge.png", "wb") as file:
        file.truncate(1 << 34)
    for path, cause in (
        ("pipe", "not an ordinary"),
        (".", "Name each"),
        ("huge.png", "16,384.0 MiB"),
        ("x", "No such"),
    ):
        with pytest.raises(ConfigError, match=cause):
            File(path)
    with pytest.raises(ConfigError, match="data="):
        File(picture())


def test_the_bytes_say_what_a_file_is():
    assert File(data=picture(kind="jpeg"), media_type="image/png", name="a.png").media_type == "image/jpeg"
    assert File(data=document("One", "Two\nlines")).text == "One\fTwo\nlines"
    assert File(data="Zoë\r\n".encode("utf-16"), name="a.csv").text == "Zoë\n"


def test_a_file_cannot_pass_for_text_in_a_prompt():
    file = File(data=picture(), name="a.png")
    with pytest.raises(ConfigError, match="a.png cannot go in an f-string.*Pass a list"):
        format(file)
    assert f"{file!r}".startswith("File('a.png', image/png")


def fit(data, px=1000, size=1 << 20):
    media_type, fitted = images.fitted(data, px, size)
    image = Image.open(io.BytesIO(fitted))
    assert image.get_format_mimetype() == media_type and len(fitted) <= size
    return image


@pytest.mark.slow
def test_an_image_is_changed_only_if_it_must_be():
    data = picture()
    assert images.fitted(data, 64, len(data)) == ("image/png", data)
    assert fit(picture(size=(4000, 1000))).size == (1000, 250)
    assert fit(picture(size=(9000, 2))).size == (1000, 1)
    assert fit(saved(noise(900, 900)), size=60_000).format == "JPEG"
    for kind in ("gif", "bmp", "tiff", "avif"):
        red, green, _ = fit(picture(kind=kind)).convert("RGB").getpixel((5, 5))
        assert red > 240 and green < 15


def test_an_image_looks_as_it_does_in_a_viewer():
    (exif := Image.Exif())[0x0112] = 6
    assert fit(saved(Image.new("RGB", (40, 20)), "jpeg", exif=exif)).size == (20, 40)
    assert fit(saved(Image.new("CMYK", (8, 8), (0, 255, 255, 0)), "jpeg")).getpixel((4, 4))[0] > 240
    deep = Image.new("I;16", (2, 1), 40_000)
    deep.putpixel((0, 0), 10_000)
    assert fit(saved(deep, "tiff")).getpixel((0, 0)) == 63
    clear = noise(900, 900).convert("RGBA")
    clear.paste((0, 0, 0, 0), (0, 0, 450, 900))
    assert min(fit(saved(clear), size=200_000).getpixel((9, 9))) > 245
