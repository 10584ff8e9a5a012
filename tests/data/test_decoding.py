import io
import struct
import zlib

import numpy as np
import pytest
from collection import encoded, photo
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps

from ssltk.data import decoder, pictures
from ssltk.data.decoder import Unreadable, decode

PHOTO = photo()
GREY = np.asarray(PHOTO.convert("L").point(lambda value: min(2 * value, 255))).astype(np.int64)


def gap(content, expected):
    return np.abs(np.asarray(decode(content)).astype(int) - np.asarray(expected)).mean()


def png(width, height, depth, colour_type, rows):
    def chunk(kind, body):
        return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, depth, colour_type, 0, 0, 0))
    return b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")


@pytest.mark.parametrize(
    ("mode", "format", "loss"),
    [
        *(("RGB", format, 0) for format in ("PNG", "TIFF", "BMP", "PPM")),
        *(("RGB", format, 5) for format in ("JPEG", "WEBP", "GIF", "AVIF")),
        ("RGBA", "PNG", 0),
        ("CMYK", "TIFF", 0),
        ("CMYK", "JPEG", 5),
    ],
)
def test_one_picture_gives_the_same_pixels_in_every_format(mode, format, loss):
    assert gap(encoded(PHOTO.convert(mode), format), PHOTO) <= loss


@pytest.mark.parametrize(
    ("values", "format"),
    [
        (GREY.astype(np.uint8), "PNG"),
        ((GREY * 257).astype(np.uint16), "PNG"),
        ((GREY * 4095 // 255).astype(np.uint16), "PNG"),
        ((GREY * 4095 // 255).astype(">u2"), "TIFF"),
        ((GREY * 257).astype(np.int32), "TIFF"),
        ((GREY / 255).astype(np.float32), "TIFF"),
        (GREY.astype(np.float32), "TIFF"),
    ],
)
def test_deep_grey_is_neither_white_nor_black(values, format):
    assert gap(encoded(Image.fromarray(values), format), GREY[..., None]) < 0.6


@pytest.mark.parametrize("largest", [4095, 65535])
def test_deep_colour_is_neither_white_nor_black(largest):
    values = (np.asarray(PHOTO).astype(np.int64) * largest // 255).astype(">u2")
    assert gap(png(64, 48, 16, 2, b"".join(b"\0" + row.tobytes() for row in values)), PHOTO) < 0.6


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize(
    ("orientation", "stored"), [(2, "FLIP_LEFT_RIGHT"), (3, "ROTATE_180"), (6, "ROTATE_90"), (8, "ROTATE_270")]
)
def test_exif_orientation_is_applied(format, orientation, stored):
    exif = Image.Exif()
    exif[0x0112] = orientation
    assert gap(encoded(PHOTO.transpose(Image.Transpose[stored]), format, exif=exif), PHOTO) < 5


def test_what_is_transparent_is_white_whatever_colour_it_hides():
    image = Image.new("RGBA", (2, 1), (255, 0, 0, 0))
    image.putpixel((1, 0), (0, 0, 255, 255))
    assert np.asarray(decode(encoded(image))).tolist() == [[[255, 255, 255], [0, 0, 255]]]


def test_a_large_jpeg_is_reduced_while_it_is_decoded():
    assert decode(encoded(photo(800, 600), "JPEG"), side=100).size == (200, 150)


@pytest.mark.parametrize("side", [25_000, 100_000])
@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_too_many_pixels_are_refused_from_the_header(side):
    with pytest.raises(Unreadable, match="over the limit of 600,000,000 pixels"):
        decode(png(side, side, 8, 0, b""))


def test_postscript_is_never_handed_to_an_interpreter():
    with pytest.raises(Unreadable, match="not an image"):
        decode(encoded(PHOTO, "EPS"))


@given(
    st.sampled_from(["JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF"]),
    st.integers(0, 400),
    st.binary(max_size=3),
    st.booleans(),
)
def test_a_damaged_file_decodes_or_is_unreadable(format, at, junk, cut):
    content = encoded(photo(12, 9), format)
    try:
        mode = decode(content[:at] + junk + (b"" if cut else content[at + len(junk) :])).mode
    except Unreadable:
        return
    assert mode == "RGB"


def test_an_image_that_would_take_too_much_memory_is_refused_from_the_header():
    with pytest.raises(Unreadable, match=r"24000 x 24000 takes 3\.5 GB to decode, which is over the limit of 2\.4 GB"):
        decode(png(24_000, 24_000, 16, 2, b""))


def test_running_out_of_memory_skips_one_image(monkeypatch):
    def fail(image):
        raise MemoryError

    monkeypatch.setattr(pictures, "over_white", fail)
    with pytest.raises(Unreadable, match="not enough memory"):
        decode(encoded(PHOTO, "BMP"))


@pytest.mark.parametrize(("mode", "format"), [("RGBA", "PNG"), ("P", "GIF"), ("RGB", "TIFF")])
def test_a_huge_image_is_shrunk_as_it_is_read(mode, format, monkeypatch):
    for module in (decoder, pictures):
        monkeypatch.setattr(module, "HUGE", 100_000)
    large = photo(640, 480)
    small = decode(encoded(large.convert(mode), format), side=8)
    assert small.width <= 160
    assert np.abs(np.asarray(small).astype(int) - np.asarray(large.resize(small.size))).mean() < 6


def test_a_jpeg_has_pillows_pixels_and_is_unreadable_when_cut_short():
    content = encoded(photo(160, 120), "JPEG")
    assert gap(content, Image.open(io.BytesIO(content))) == 0
    with pytest.raises(Unreadable, match="truncated"):
        decode(content[:-300])


def test_a_whole_jpeg_needs_no_end_mark_before_a_phones_trailer():
    content, trailer = encoded(photo(160, 120), "JPEG"), b"\xff\xda\0\x03" + bytes(range(256))
    for end in (b"", b"\xff\xd9"):
        assert gap(content[:-2] + trailer + end, Image.open(io.BytesIO(content))) == 0
    with pytest.raises(Unreadable):
        decode(content[:-300] + trailer)


def test_a_large_colour_profile_is_passed_over():
    assert gap(encoded(PHOTO, icc_profile=bytes(2 << 20)), PHOTO) == 0


def test_a_mistyped_exif_tag_spoils_neither_the_pixels_nor_their_orientation():
    orientation, software_as_fraction = struct.pack("<HHII", 0x0112, 3, 1, 6), struct.pack("<HHII", 0x0131, 5, 1, 38)
    exif = (
        b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + orientation + software_as_fraction + struct.pack("<3I", 0, 1, 1)
    )
    assert gap(encoded(PHOTO.transpose(Image.Transpose.ROTATE_90), "JPEG", exif=exif), PHOTO) < 5


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_tiff_is_turned_as_pillow_turns_a_png(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    expected = ImageOps.exif_transpose(Image.open(io.BytesIO(encoded(PHOTO, exif=exif))))
    assert gap(encoded(PHOTO, "TIFF", exif=exif), expected) == gap(encoded(PHOTO, exif=exif), expected) == 0
