"""Views say where they lie, and `patch_consistency` compares what lies in one place."""

import ast
import inspect
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

import ssltk
from ssltk.constraints import patch_consistency
from ssltk.recipe.reader import MergedRecipe, parse_overrides
from ssltk.recipe.resolved import Recipe

MOVES = "{crop = {scale = [0.5, 1.0]}, flip = {}, quarter_turn = {}, color_jitter = false, grayscale = false}"


def views_of_a_ramp(*overrides):
    """Each pixel's red and green are its x and y in the image."""
    recipe = Recipe(MergedRecipe().changed(parse_overrides(["views.size=24", *overrides]), None))
    ramp = (torch.arange(48) + 0.5) / 48
    pixels = torch.stack([*torch.meshgrid(ramp, ramp, indexing="xy"), torch.zeros(48, 48)]).expand(16, -1, -1, -1)
    generator = recipe.views.build(ssltk.Context(build_augmentation=recipe.build_augmentation))
    return generator(ssltk.Batch.of(pixels), torch.Generator().manual_seed(0))


@pytest.mark.parametrize("kind", ["views.rotated=true", "views.name=rotations", "views.name=projective"])
def test_a_place_in_one_view_has_the_same_pixels_in_another(kind):
    first, *others = views_of_a_ramp(kind, f"views.augmentations={MOVES}").values()
    for other in others:
        grid = other.grid_in(first, 24, 24)
        inside = (grid.abs().amax(-1) < 0.9)[:, None].expand(-1, 3, -1, -1)
        found = F.grid_sample(first.pixels, grid, align_corners=False)
        assert inside.float().mean() > 0.3 and (found - other.pixels)[inside].abs().max() < 0.015


def test_a_view_with_no_known_place_is_refused():
    view = ssltk.View(torch.zeros(1, 3, 4, 4))
    with pytest.raises(ssltk.UserError, match="where each view lies"):
        view.grid_in(view, 2, 2)


def test_the_loss_is_lower_for_patches_in_their_places_than_for_misplaced_ones():
    views = views_of_a_ramp(f"views.augmentations={MOVES}")
    term = patch_consistency.PatchConsistency(ssltk.Context(views={"x1": 24, "x2": 24}, layers={"patches": (3, 6, 6)}))

    def loss(views):
        def features(view, layer):
            return F.avg_pool2d(views[view].pixels - 0.5, 4)

        step = SimpleNamespace(views=views, features=features, gather=lambda x: x, random=lambda n: torch.rand(16, n))
        return term(step).loss

    assert loss(views) + 1 < loss(views | {"x2": replace(views["x2"], pixels=views["x2"].pixels.flip(-1))})


def test_the_constraint_imports_only_public_names():
    imports = [x for x in ast.parse(inspect.getsource(patch_consistency)).body if isinstance(x, ast.ImportFrom)]
    assert {x.module for x in imports if x.module.startswith("ssltk")} == {"ssltk"}
