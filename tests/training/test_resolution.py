import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ssltk import UserError, View
from ssltk.training.objective import Objective
from ssltk.training.resolution import reduced, share_at

VIT = ["encoder.model=test_vit", "encoder.args={patch_size = 4}"]


@given(stages=st.integers(1, 9), steps=st.integers(1, 200))
def test_stages_come_in_order_are_equally_long_and_end_in_the_last(stages, steps):
    seen = [share_at(range(stages), step, steps) for step in range(steps)]
    assert seen == sorted(seen) and seen[-1] == stages - 1
    assert all(abs(seen.count(stage) - steps / stages) < 1 for stage in range(stages))


@pytest.mark.parametrize("encoder", [[], VIT], ids=["resnet", "vit"])
def test_views_grow_and_the_export_has_the_full_size(train, monkeypatch, encoder):
    sides, forward = [], Objective.forward

    def watching(objective, views, *rest):
        sides.append([view.pixels.shape[-1] for view in views.values()])
        return forward(objective, views, *rest)

    monkeypatch.setattr(Objective, "forward", watching)
    results = train("schedule.resolution=[0.5, 0.5, 0.75, 1.0]", *encoder)
    assert sides == [[8, 8], [8, 8], [12, 12], [16, 16]]
    assert results["run"]["size"] == 16


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["schedule.resolution=[1.0, 0.5]"], "must end in 1.0"),
        (["schedule.resolution=[16, 32]"], "schedule.resolution"),
        (["schedule.resolution=[0.6, 1.0]", *VIT], "at 0.6 has 10 px"),
    ],
)
def test_a_resolution_that_cannot_work_is_refused_before_training(train, tmp_path, overrides, message):
    with pytest.raises(UserError, match=message):
        train(*overrides)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(("keep", "fewer"), [(None, None), (12, 3)])
def test_a_smaller_view_hides_the_same_places(keep, fewer):
    top_right = torch.tensor([[0, 0, 1, 1], [0, 0, 1, 1], [0, 0, 0, 0], [0, 0, 0, 0]]).bool().view(1, 16)
    view = reduced({"x1": View(torch.rand(1, 3, 16, 16), mask=top_right, keep=keep)}, 0.5)["x1"]
    assert (view.mask.tolist(), view.keep) == ([[False, True, False, False]], fewer)
