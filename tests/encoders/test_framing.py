from types import SimpleNamespace

import numpy as np
import pytest
import torch
from collection import encoded, photo
from timm.data import create_transform

from ssltk.data.bands import RGB, Bands
from ssltk.data.records import Record
from ssltk.data.unreadable import Skipped
from ssltk.encoders.framing import frame


def framed(content, bands, **settings):
    [(_, pixels)] = frame([Record("a", content)], SimpleNamespace(**settings), 24, bands, Skipped())
    return pixels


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
