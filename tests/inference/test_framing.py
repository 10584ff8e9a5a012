import numpy as np
import pytest
import torch
from collection import encoded, photo
from hypothesis import given
from hypothesis import strategies as st
from timm.data import create_transform

from ssltk.data.bands import RGB, Bands
from ssltk.data.records import Record
from ssltk.inference.framing import Framing, patch_boxes


def framed(content, bands, **settings):
    return Framing(24, 24, **settings).read(Record("a", content), bands).pixels


@pytest.mark.parametrize("crop_mode", ["center", "squash", "border"])
@pytest.mark.parametrize("crop_pct", [0.875, 1.0])
@pytest.mark.parametrize("shape", [(61, 40), (33, 90)])
def test_pictures_and_bands_are_framed_as_timm_frames_pictures(crop_mode, crop_pct, shape):
    settings = {"crop_mode": crop_mode, "crop_pct": crop_pct, "interpolation": "bicubic"}
    image = photo(*shape)
    expected = create_transform(24, normalize=False, **settings)(image)
    assert framed(encoded(image), RGB, **settings).equal(expected)
    deep = Bands(3, "uint16", ranges=((0, 65535),) * 3)
    pixels = framed(np.asarray(image) * np.uint16(257), deep, **settings)
    torch.testing.assert_close(pixels, expected / 255, atol=2 / 255, rtol=0)


def test_one_band_reaches_the_encoder_as_three_channels():
    grey = Bands(1, "int16", (0,), ((0, 400),))
    pixels = framed(np.full((30, 30), 100, np.int16), grey, crop_mode="center", crop_pct=1, interpolation="bicubic")
    torch.testing.assert_close(pixels, torch.full((3, 24, 24), 0.25))


@given(
    st.tuples(st.integers(20, 3000), st.integers(20, 90)),
    st.booleans(),
    st.sampled_from([(48, 48), (32, 64), (60, 36)]),
    st.sampled_from(["center", "squash", "border"]),
    st.sampled_from([0.875, 1.0]),
)
def test_a_patchs_box_is_where_its_pixels_came_from(shape, turned, frame, crop_mode, crop_pct):
    """The image's two bands hold each pixel's own place, as shares of the width and the height."""
    width, height = shape[::-1] if turned else shape
    xs, ys = np.meshgrid((np.arange(width) + 0.5) / width, (np.arange(height) + 0.5) / height)
    pixels, window = Framing(*frame, crop_pct, crop_mode, "bilinear")(np.dstack([xs, ys]).astype(np.float32))
    [boxes] = patch_boxes(torch.tensor([window]), frame[0] // 4, frame[1] // 4)
    inside = ((boxes > 0.05) & (boxes < 0.95)).all(-1)
    shown = torch.nn.functional.avg_pool2d(pixels, 4).permute(1, 2, 0)
    torch.testing.assert_close(shown[inside], ((boxes[..., :2] + boxes[..., 2:]) / 2)[inside], atol=0.005, rtol=0)
