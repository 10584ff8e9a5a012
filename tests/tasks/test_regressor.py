import numpy as np
import pytest
import torch

from ssltk.tasks.regressor import fit_regressor


@pytest.mark.parametrize("count", [8, 60])
def test_nine_intervals_in_ten_hold_the_value(count):
    shares = []
    for _ in range(25):
        features = torch.randn(count + 200, 4)
        values = features[:, 0] + torch.randn(count + 200)
        fitted = fit_regressor(features[:count], values[:count], torch.arange(count) % 5)
        low, high = fitted.regressor(features[count:])[1].T
        shares.append(((low <= values[count:]) & (values[count:] <= high)).float().mean())
    assert np.mean(shares) == pytest.approx(0.9, abs=0.05)
