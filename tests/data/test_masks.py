import io

import numpy as np
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from ssltk import UserError
from ssltk.data.masks import Legend, check_size, read_mask
from ssltk.data.records import Record

CLASSES = np.kron(np.array([[0, 1], [2, 0]]), np.ones((6, 5))).astype(np.uint8)
COLOURS = np.array([[0, 0, 0], [0, 128, 0], [128, 0, 0]], np.uint8)


def encoded(pixels, kind="PNG", palette=None, **options):
    image, file = Image.fromarray(pixels), io.BytesIO()
    if palette is not None:
        image.putpalette(palette.flatten().tolist())
    image.save(file, kind, **options)
    return file.getvalue()


def tiff(values):
    tifffile.imwrite(file := io.BytesIO(), values)
    return file.getvalue()


def read(*contents):
    masks = [read_mask(Record("a.png", b"", mask=content)) for content in contents]
    legend = Legend.of([mask.contents for mask in masks])
    return legend, [legend.classes(mask) for mask in masks]


FORMS = {
    "indexed": (encoded(CLASSES), ("0", "1", "2")),
    "palette": (encoded(CLASSES, palette=COLOURS), ("0", "1", "2")),
    "colours": (encoded(COLOURS[CLASSES]), ("#000000", "#008000", "#800000")),
    "grey in RGB": (encoded(np.dstack([40 * CLASSES] * 3)), ("0", "40", "80")),
    "16 bits": (encoded(CLASSES * np.uint16(300)), ("0", "300", "600")),
    "floats": (tiff(CLASSES.astype(np.float32)), ("0", "1", "2")),
    "an array": (CLASSES.astype(np.int64), ("0", "1", "2")),
}


@pytest.mark.parametrize(("content", "names"), FORMS.values(), ids=FORMS)
def test_every_form_gives_the_same_classes_and_is_written_as_it_came(content, names):
    legend, [classes] = read(content)
    assert legend.names == names
    np.testing.assert_array_equal(classes, CLASSES)
    legend.picture(classes).save(file := io.BytesIO(), "PNG")
    assert read(file.getvalue())[0] == legend


def test_255_is_a_class_beside_one_other_and_is_ignored_among_several():
    assert read(encoded(255 * (CLASSES > 0).astype(np.uint8)), encoded(CLASSES > 1))[0].names == ("0", "255")
    legend, [_, classes] = read(encoded(CLASSES), encoded(255 * (CLASSES > 0).astype(np.uint8)))
    assert legend.names == ("0", "1", "2") and set(classes.flat) == {0, 255}


def test_negative_values_are_ignored():
    legend, [classes] = read(CLASSES.astype(np.int16) - 1)
    assert legend.names == ("0", "1") and ((classes == 255) == (CLASSES == 0)).all()


def test_palettes_in_different_orders_are_read_by_colour():
    _, [one, other] = read(encoded(CLASSES, palette=COLOURS), encoded(2 - CLASSES, palette=COLOURS[::-1]))
    np.testing.assert_array_equal(one, other)


def test_black_paint_on_a_transparent_layer_is_a_class():
    layer = np.dstack([0 * CLASSES] * 3 + [255 * (CLASSES > 0).astype(np.uint8)])
    np.testing.assert_array_equal(read(encoded(layer))[1][0], CLASSES > 0)


@pytest.mark.parametrize("saved_again", [False, True])
def test_a_jpegs_blur_is_refused_by_name(saved_again):
    content = encoded(255 * (CLASSES > 0).astype(np.uint8), "JPEG", quality=90)
    with pytest.raises(UserError, match=r"the mask of a\.png has \d+ values, blurred"):
        read(encoded(np.asarray(Image.open(io.BytesIO(content)))) if saved_again else content)


def test_another_size_and_a_damaged_file_are_refused_by_name():
    record = Record("a.png", b"", mask=encoded(CLASSES))
    with pytest.raises(UserError, match=r"10 x 12 px, and its image a\.png is 12 x 10"):
        check_size(record, read_mask(record), (12, 10))
    with pytest.raises(UserError, match=r"cannot read the mask of a\.png"):
        read(encoded(CLASSES)[:50])


@given(st.lists(st.integers(0, 254), min_size=3, max_size=3, unique=True))
def test_any_three_values_come_back(values):
    stored = np.array(values, np.uint8)[CLASSES]
    legend, [classes] = read(encoded(stored))
    np.testing.assert_array_equal(legend.picture(classes), stored)
