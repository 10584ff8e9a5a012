"""The heads that hide patches, on a real vision transformer, against lightly's parts."""

import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from collection import ROOT, given_step, metrics_of
from comparing import assert_same
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.flop_counter import FlopCounterMode

import ssltk
from ssltk.heads.patch_masks import block_mask
from ssltk.registry import Registry
from ssltk.testing.trial import Trial

losses = pytest.importorskip("lightly.loss")
utils = pytest.importorskip("lightly.models.utils")
VIT = {"name": "timm", "model": "test_vit", "args": {"patch_size": 4, "depth": 2}}
MAE = {"name": "mae", "decoder_dim": 16, "decoder_depth": 2, "decoder_heads": 2}
DINOV2 = {"name": "dinov2", "hidden_dim": 16, "projection_dim": 8, "prototypes": 10}


def first_step(head, registry=None, images=6, **changes):
    """The head, and a step of random images at which nothing has been computed."""
    method = Trial(registry or Registry(), {"encoder": VIT, "head": head, **changes}).rehearsed()
    views = {name: ssltk.View(torch.rand(images, 3, side, side)) for name, side in method.context.views.items()}
    nothing = torch.full((images,), -1)
    return method.objective.head, ssltk.Step(method.objective, views, nothing, nothing, torch.tensor(0.5))


def test_mae_is_the_squared_error_at_the_hidden_patches_with_lightlys_positions_and_targets():
    head, step = first_step(MAE)
    ours, mask = head(step), step.views["masked"].mask
    assert mask.sum(1).tolist() == [48] * 6

    positions = torch.from_numpy(utils.get_2d_sine_cosine_positional_embedding(16, 8, cls_token=True)).float()
    tokens = head.mask_token.repeat(6, 64, 1)
    tokens[~mask] = head.embed_patches(step.features("masked", "patches")).flatten(0, 1)
    tokens = torch.cat([head.embed_features(step.features("masked"))[:, None], tokens], dim=1)
    guess = head.draw(head.blocks(tokens + positions.roll(8, dims=1)))[:, 1:]  # lightly has the columns' half first.
    target = utils.normalize_mean_var(utils.patchify(step.views["x1"].pixels, 4))
    assert_same(ours, F.mse_loss(guess[mask], target[mask]), [*step.encoder.parameters(), *head.parameters()])


def test_dinov2_is_lightlys_three_losses_before_and_after_its_centres_move():
    views = {"size": 32, "each": {"local": {"size": 16, "count": 1}}}
    head, first = first_step(DINOV2, views=views)
    dino, ibot, koleo = losses.DINOLoss(10), losses.IBOTPatchLoss(10), losses.KoLeoLoss()
    second = ssltk.Step(first._model, dict(first.views), first.labels, first.labels, first.progress)
    for step in (first, second):
        ours = head(step)
        pixels = torch.cat([step.views[view].pixels for view in ("x1", "x2")])
        mask = step.views["masked"].mask
        hidden = mask.sum(1)[mask.any(1)]
        assert len(hidden) == 6
        assert hidden.min() >= 6 and hidden.max() <= 32

        student, teacher = step.encoder.forward_masked(pixels, mask, None), head.target_encoder(pixels)
        local = step.encoder(step.views["local1"].pixels)["features"]
        guess = lambda tokens: head.prototypes(head.projector(tokens))  # noqa: E731
        choose = lambda tokens: head.target_prototypes(head.target_projector(tokens))  # noqa: E731
        theirs = (
            dino(choose(teacher["features"]).chunk(2), guess(torch.cat([student["features"], local])).chunk(3), 0.07)
            + ibot(choose(teacher["patches"][mask]), guess(student["patches"][mask]), mask.view(12, 8, 8), 0.07)
            + 0.1 * sum(koleo(features) for features in student["features"].chunk(2))
        )
        assert_same(ours, theirs, [*head.projector.parameters(), head.prototypes.weight])
        gradients = [torch.autograd.grad(loss, [*step.encoder.parameters()]) for loss in (ours.loss, theirs)]
        torch.testing.assert_close(*gradients, atol=1e-5, rtol=1e-3)
        with torch.no_grad():
            head.after_step(step)


@given(grid=st.integers(2, 16), share=st.floats(0, 1))
def test_blocks_hide_exactly_as_many_patches_as_asked(grid, share):
    counts = torch.tensor([0, round(share * grid**2), grid**2])
    assert block_mask(given_step(features={"x1": counts}), grid, counts).sum(1).equal(counts)


def test_hidden_patches_lie_together():
    counts = torch.full((50,), 64)
    mask = block_mask(given_step(features={"x1": counts}), 16, counts).view(50, 16, 16)
    beside_another = (mask[:, :, 1:] & mask[:, :, :-1]).sum() / mask[:, :, 1:].sum()
    assert beside_another > 0.7  # Scattered at random, it would be a quarter.


@pytest.mark.parametrize("head", [MAE, DINOV2], ids=["mae", "dinov2"])
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"encoder": {"name": "timm", "model": "test_resnet"}}, "hides patches.*Choose a vision transformer"),
        ({"views": {"size": 30}}, "30 px.*28 or 32"),
        ({"views": {"size": 4}}, "at least 8, and it is 4"),
    ],
)
def test_what_cannot_be_masked_gets_the_cause_and_the_fix(head, changes, message):
    with pytest.raises(ssltk.UserError, match=message):
        first_step(head, **changes)


def test_the_docs_mae_is_short_and_its_encoder_does_at_most_two_fifths_of_a_full_pass():
    page = (ROOT / "docs" / "hooks.md").read_text(encoding="utf-8")
    [code] = [code for code in re.findall(r"```python\n(.*?)```", page, flags=re.DOTALL) if "SmallMae" in code]
    assert len(code.splitlines()) <= 40
    Path("idea.py").write_text(code)
    head, step = first_step({"name": "small_mae", "width": 16}, Registry(["idea.py"]))
    head(step)
    view, work = step.views["masked"], []
    for encode in (step.encoder, lambda pixels: step.encoder.forward_masked(pixels, view.mask, view.keep)):
        with FlopCounterMode(display=False) as counter:
            encode(view.pixels)
        work.append(counter.get_total_flops())
    assert work[1] <= 0.4 * work[0]


def test_a_head_that_masks_the_pixels_itself_trains(train):
    plugin = Path(__file__).with_name("pixel_masking.py")
    train(f"plugins={plugin}", "head.name=masked", "views.count=1", "views.size=32", "encoder.model=test_vit")
    metrics = metrics_of("run")
    assert metrics[-1]["masked"] < metrics[0]["masked"]
