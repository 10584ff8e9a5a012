import copy

import numpy as np
import pytest
import torch

from ssltk import Context
from ssltk.data.records import Record
from ssltk.data.unreadable import Skipped
from ssltk.encoders.adapter import TimmEncoder
from ssltk.inference.features import extract, features_of
from ssltk.inference.forward import Tap
from ssltk.inference.model import Model

RECORDS = [Record(str(row), x) for row, x in enumerate(np.random.default_rng(0).integers(0, 255, (5, 32, 32, 3), "u1"))]


@pytest.mark.parametrize(
    ("name", "changed", "shared"),
    [
        ("test_vit", "blocks.4.mlp.fc1.weight", "blocks.3"),
        ("test_vit", "norm.bias", "blocks.5"),
        ("test_vit", "pos_embed", None),
        ("test_resnet", "layer3.0.conv1.weight", "layer2"),
        ("test_resnet", "layer2.0.bn1.running_mean", "layer1"),
    ],
)
def test_stages_that_two_models_have_in_common_run_once_and_change_no_feature(name, changed, shared):
    one = TimmEncoder(Context(size=32), model=name).eval()
    other = copy.deepcopy(one)
    tensor = other.model.state_dict()[changed]
    tensor += torch.rand_like(tensor)
    first, second, rows = Model(one), Model(other), []
    assert second.shared_stage(first) == shared
    other.model.get_submodule(other.reader.stages[0]).register_forward_hook(lambda _, x, y: rows.append(len(y)))
    second = Model(other)
    found = extract([(first, Tap()), (second, Tap())], RECORDS, Skipped())
    assert (len(RECORDS) in rows) == (shared is None)
    torch.testing.assert_close(found[second, Tap()].vectors, features_of(second, RECORDS).vectors)
    torch.testing.assert_close(found[first, Tap()].vectors, features_of(first, RECORDS).vectors)


def test_models_that_normalise_otherwise_share_nothing():
    one = TimmEncoder(Context(size=32), model="test_vit").eval()
    other = copy.deepcopy(one)
    other.mean += 0.1
    assert Model(other).shared_stage(Model(one)) is None
