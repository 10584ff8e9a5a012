"""Each augmentation against torchvision: its result for the same parameters, and the distribution of its draws."""

from dataclasses import replace

import pytest
import torch
import torchvision.transforms.v2 as transforms
import torchvision.transforms.v2.functional as TF
from scipy.stats import ks_2samp

from ssltk import Batch, Context
from ssltk.views import geometric, photometric, subsets

CONTEXT = Context(size=24)


@pytest.fixture(params=["picking rows", "as on a GPU"], autouse=True)
def _either_way(request, monkeypatch):
    monkeypatch.setattr(subsets, "can_pick_rows", lambda pixels: request.param == "picking rows")


def run(augmentation, side=24, count=48):
    pixels = torch.rand(count, 3, side, side)
    pixels[0], pixels[1, 1:] = 0.5, pixels[1, :1]  # Grey pixels have no hue.
    changed, drawn = augmentation(pixels, Batch.of(pixels), torch.Generator().manual_seed(0))
    return [(pixels[row], changed[row], {name: value[row] for name, value in drawn.items()}) for row in range(count)]


def draws(augmentation, aspect=1.0, count=3000):
    batch = replace(Batch.of(torch.zeros(()).expand(count, 3, 600, 600)), aspect=torch.full((count,), aspect))
    return augmentation.draw(batch, torch.Generator().manual_seed(0))


def alike(ours, theirs):
    return ks_2samp(ours.numpy().round(2), torch.as_tensor(theirs, dtype=torch.float32).numpy().round(2)).pvalue > 1e-3


@pytest.mark.parametrize("side", [16, 24, 100])
def test_crop_equals_an_antialiased_resized_crop(side):
    for image, changed, drawn in run(geometric.Crop(CONTEXT, scale=(0.08, 1.0)), side):
        x, y, width, height = (side * drawn["box"]).tolist()
        box = [round(value) for value in (y - height / 2, x - width / 2, height, width)]
        torch.testing.assert_close(changed, TF.resized_crop(image, *box, [24, 24], antialias=True), atol=2e-5, rtol=0)


@pytest.mark.parametrize(
    ("width", "scale"), [(600, (0.08, 1.0)), (900, (0.2, 1.0)), (300, (0.5, 1.0)), (2400, (0.9, 1.0))]
)
def test_crops_are_drawn_as_torchvision_draws_them_whatever_the_true_aspect(width, scale):
    image = torch.zeros(()).expand(3, 600, width)
    theirs = torch.tensor([transforms.RandomResizedCrop.get_params(image, scale, (3 / 4, 4 / 3)) for _ in range(1500)])
    top, left, tall, wide = theirs.T
    expected = (left + wide / 2) / width, (top + tall / 2) / 600, wide / width, tall / 600
    ours = draws(geometric.Crop(CONTEXT, scale=scale), width / 600)["box"].T
    assert [alike(*pair) for pair in zip(ours, expected, strict=True)] == [True] * 4


@pytest.mark.parametrize("hue", [0.0, 0.1, 0.5])
def test_colour_jitter_equals_torchvisions_four_changes_in_the_drawn_order(hue):
    changes = TF.adjust_brightness, TF.adjust_contrast, TF.adjust_saturation, TF.adjust_hue
    for image, changed, drawn in run(photometric.ColorJitter(CONTEXT, brightness=0.8, saturation=0.2, hue=hue)):
        factors = drawn["offsets"] * torch.tensor([0.8, 0.4, 0.2, hue]) + torch.tensor([1, 1, 1, 0])
        for index in drawn["order"] if drawn["applied"] else ():
            image = changes[index](image, factors[index].item())
        torch.testing.assert_close(changed, image, atol=2e-5, rtol=0)


def test_colour_jitter_is_drawn_as_torchvision_draws_it():
    theirs = [transforms.ColorJitter.get_params((0.6, 1.4), (0.6, 1.4), (0.6, 1.4), (-0.1, 0.1)) for _ in range(1500)]
    ours = draws(photometric.ColorJitter(CONTEXT, p=1.0))
    for index, centre in enumerate((1, 1, 1, 0)):
        assert alike(ours["amounts"][:, index] + centre, [row[1 + index] for row in theirs])
        assert alike(ours["order"][:, index].float(), [row[0][index] for row in theirs])


@pytest.mark.parametrize(
    ("cls", "reference", "p"),
    [
        (geometric.Flip, TF.horizontal_flip, 0.5),
        (photometric.Grayscale, lambda image: TF.rgb_to_grayscale(image, 3), 0.2),
        (photometric.Solarize, lambda image: TF.solarize(image, 0.5), 0.2),
    ],
)
def test_a_change_on_a_coins_toss_equals_torchvisions(cls, reference, p):
    for image, changed, drawn in run(cls(CONTEXT)):
        torch.testing.assert_close(changed, reference(image) if drawn["applied"] else image)
    assert draws(cls(CONTEXT))["applied"].float().mean() == pytest.approx(p, abs=0.03)


@pytest.mark.parametrize("kernel_size", [3, 9, 23])
def test_blur_equals_gaussian_blur(kernel_size):
    for image, changed, drawn in run(photometric.Blur(CONTEXT, kernel_size=kernel_size)):
        expected = (
            TF.gaussian_blur(image, [kernel_size] * 2, [drawn["sigma"].item()] * 2) if drawn["applied"] else image
        )
        torch.testing.assert_close(changed, expected)


def test_blur_is_drawn_as_torchvision_draws_it():
    assert alike(
        draws(photometric.Blur(CONTEXT))["sigma"], [transforms.GaussianBlur.get_params(0.1, 2.0) for _ in range(1500)]
    )


def test_quarter_turns_equal_rotations_and_are_equally_likely():
    for image, changed, drawn in run(geometric.QuarterTurn()):
        torch.testing.assert_close(changed, TF.rotate(image, 90 * drawn["turns"].item()))
    assert (draws(geometric.QuarterTurn())["turns"].bincount() / 3000).tolist() == pytest.approx([0.25] * 4, abs=0.03)


def test_a_centre_crop_is_square_in_the_original_image():
    assert draws(geometric.CenterCrop(CONTEXT), aspect=2.0, count=1)["box"].tolist() == [[0.5, 0.5, 0.5, 1.0]]
