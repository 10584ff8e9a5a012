import pytest
import torch

import ssltk
from ssltk.views.sketch import Sketch


@pytest.mark.parametrize("channels", [1, 3, 5])
@pytest.mark.parametrize(("line", "paper"), [(0.0, 1.0), (0.3, 0.5)])
def test_a_dark_line_becomes_black_on_white_whatever_its_contrast(channels, line, paper):
    pixels, expected = torch.full((2, channels, 32, 32), paper), torch.ones(channels, 32, 32)
    pixels[..., 10], expected[..., 10] = line, 0
    redrawn = Sketch(ssltk.Context(size=32)).apply(pixels, {"applied": torch.tensor([1, 0])})
    torch.testing.assert_close(redrawn[0], expected)
    assert redrawn[1].equal(pixels[1])


def test_a_blank_image_becomes_blank_paper():
    redrawn = Sketch(ssltk.Context(size=8)).apply(torch.full((1, 3, 8, 8), 0.3), {"applied": torch.tensor([1])})
    assert redrawn.min() > 0.999
