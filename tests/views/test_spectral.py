import pytest
import torch

from ssltk import Batch, Context
from ssltk.views.spectral import DropBands, Gain, Noise


def changed(kind, pixels, **options):
    return kind(Context(), **options)(pixels, Batch.of(pixels), torch.Generator().manual_seed(0))[0]


@pytest.mark.parametrize("kind", [Gain, Noise, DropBands])
def test_an_image_that_is_not_chosen_stays_as_it_is(kind):
    pixels = torch.rand(8, 5, 4, 4)
    assert changed(kind, pixels, p=0).equal(pixels)


def test_an_overall_gain_keeps_the_ratios_between_bands_and_a_gain_for_each_does_not():
    pixels = 0.1 + torch.rand(500, 5, 2, 2) / 2
    overall = changed(Gain, pixels, p=1, overall=0.3, per_band=0) / pixels
    assert overall.std((1, 2, 3)).max() < 1e-6
    assert (overall.min(), overall.max()) == pytest.approx((0.7, 1.3), abs=0.01)
    each = changed(Gain, pixels, p=1, overall=0, per_band=0.3) / pixels
    assert each.std((2, 3)).max() < 1e-6
    assert each[:, :, 0, 0].var(1).mean() == pytest.approx(0.6**2 / 12, rel=0.1)


def test_noise_is_gaussian_and_independent_between_values_and_images():
    noise = (changed(Noise, torch.full((40, 4, 50, 50), 0.5), p=1, sigma=0.05) - 0.5).flatten(1)
    assert 0.045 < noise.std(1).max() < 0.052
    standard = noise / noise.std(1, keepdim=True)
    assert (standard**4).mean() == pytest.approx(3, abs=0.05)
    assert (standard[:, 1:] * standard[:, :-1]).mean(1).abs().max() < 0.05
    assert (standard.corrcoef() - torch.eye(40)).abs().max() < 0.05


@pytest.mark.parametrize(("share", "mean"), [(0, 1), (0.5, 10), (0.999, 19)])
def test_whole_bands_are_dropped_but_never_none_or_all(share, mean):
    result = changed(DropBands, torch.ones(400, 20, 2, 2), p=1, share=share)
    assert result.amin((2, 3)).equal(result.amax((2, 3)))
    dropped = 20 - result[:, :, 0, 0].sum(1)
    assert dropped.min() >= 1 and dropped.max() <= 19
    assert dropped.mean() == pytest.approx(mean, abs=0.3)
