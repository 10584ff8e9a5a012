import torch
import torch.nn.functional as F
import torchvision.transforms.v2.functional as TF

from ssltk import Context
from ssltk.recipe.reader import MergedRecipe, parse_overrides
from ssltk.recipe.resolved import Recipe
from ssltk.training.rehearsal import synthetic_batch
from ssltk.views.projective import CORNERS


def make(*overrides):
    recipe = Recipe(MergedRecipe().changed(parse_overrides(["views.size=32", *overrides]), None))
    generator = recipe.views.build(Context(build_augmentation=recipe.build_augmentation))
    return generator, generator(synthetic_batch(64, 40, 0), torch.Generator().manual_seed(0))


def test_x3_is_x1_turned_and_x2_is_independent():
    _, views = make("views.rotated=true")
    for x1, x3, turns in zip(
        views["x1"].pixels, views["x3"].pixels, views["x3"].parameters["quarter_turn.turns"], strict=True
    ):
        assert x3.equal(x1.rot90(int(turns), (1, 2)))
    assert not views["x1"].parameters["crop.box"].equal(views["x2"].parameters["crop.box"])


def test_each_view_may_add_change_and_remove_augmentations():
    own = "views.each.x2.augmentations={solarize = {p = 1.0}, flip = {p = 1.0}, grayscale = false}"
    generator, views = make(own, "views.each.local={size = 16, count = 3}")
    assert generator.sizes == {"x1": 32, "x2": 32, "local1": 16, "local2": 16, "local3": 16}
    assert ["local1", "local2", "local3"] in generator.groups
    assert views["x2"].parameters.keys() ^ views["x1"].parameters.keys() == {"solarize.applied", "grayscale.applied"}
    assert views["x2"].parameters["flip.applied"].all()


def test_augmentations_apply_in_the_order_written():
    _, grey_last = make("views.augmentations={solarize = {p = 1.0}, grayscale = {p = 1.0}}")
    _, grey_first = make("views.augmentations={grayscale = {p = 1.0}, solarize = {p = 1.0}}")
    _, plain = make("views.augmentations={}")
    torch.testing.assert_close(grey_last["x1"].pixels, TF.rgb_to_grayscale(TF.solarize(plain["x1"].pixels, 0.5), 3))
    torch.testing.assert_close(grey_first["x1"].pixels, TF.solarize(TF.rgb_to_grayscale(plain["x1"].pixels, 3), 0.5))


def test_rotnets_four_turns_share_one_pass():
    generator, views = make("views.name=rotations")
    assert generator.groups == [list(views)]
    for turns, view in enumerate(views.values()):
        assert view.pixels.equal(TF.rotate(views["x1"].pixels, 90 * turns))
        assert (view.parameters["quarter_turn.turns"] == turns).all()


def test_aets_regression_target_reproduces_its_warp():
    generator, views = make("views.name=projective")
    targets = views["warped"].parameters["warp.homography"]
    assert targets.mean(0).abs().max() < 0.4 and (targets.std(0) - 1).abs().max() < 0.3
    matrices = F.pad(targets * generator.warp.deviation + generator.warp.mean, (0, 1), value=1.0).view(-1, 3, 3)
    to_pixels = torch.tensor([[16.0, 0, 16], [0, 16, 16], [0, 0, 1]])
    for image, warped, matrix in zip(views["x1"].pixels, views["warped"].pixels, matrices, strict=True):
        in_pixels = to_pixels @ matrix @ to_pixels.inverse()
        expected = TF.perspective(image, None, None, coefficients=(in_pixels / in_pixels[2, 2]).flatten()[:8].tolist())
        torch.testing.assert_close(warped, expected, atol=1e-3, rtol=0)
    moved = F.pad(torch.tensor(CORNERS), (0, 1), value=1.0) @ matrices.inverse().mT
    reach = (moved[..., :2] / moved[..., 2:]).abs()
    assert 0.8 - 0.25 <= reach.min() < 0.65 and 1.35 < reach.max() <= 1.2 + 0.25
