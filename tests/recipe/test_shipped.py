import tomllib

import pytest
import tomli_w
import torch

from ssltk.contracts.context import Names
from ssltk.recipe.reading import SHIPPED, Draft, find_recipe, read_recipe
from ssltk.recipe.resolved import Recipe
from ssltk.testing.trial import CPU
from ssltk.training.assembly import assemble
from ssltk.training.optimizer import build_optimizer
from ssltk.training.placement import place
from ssltk.training.rehearsal import rehearse

NAMES = sorted(file.relative_to(SHIPPED).with_suffix("").as_posix() for file in SHIPPED.rglob("*.toml"))
# Full-size encoders would take minutes, and pretrained weights a network.
SHRUNK = {
    "ssltk_alexnet": {"args": {"width": 0.0625, "fc6": 16, "fc7": 16}},
    "ssltk_resnet18_small": {"args": {"channels": [4, 4, 4, 4]}},
    "resnet18": {"model": "resnet10t", "args": {"channels": [4, 4, 4, 4], "stem_width": 4}},
    "resnet18.a1_in1k": {"pretrained": False},
}


@pytest.mark.parametrize("name", NAMES)
def test_a_shipped_recipe_passes_the_rehearsal_and_its_resolved_form_repeats_it(name):
    draft = read_recipe(find_recipe(name))
    table = Recipe(draft).table()
    assert Recipe(Draft(tomllib.loads(tomli_w.dumps(table)))).table() == table
    smaller = {"encoder": SHRUNK.get(table["encoder"]["model"], {}), "views": {"size": min(table["views"]["size"], 67)}}
    recipe = Recipe(draft.changed(smaller, None))
    method = assemble(recipe, Names(("a", "b"), ("one", "other")))
    place(method, CPU, torch.float32)
    rehearse(method, 32, CPU)
    build_optimizer(method.objective, recipe.optimizer_name, recipe.optimizer)
    assert {layer for choice in recipe.evaluators.values() for layer in choice.common.layer_names} <= {
        *method.context.layers
    }


def test_the_main_recipe_has_all_four_prelax_constraints_on_a_stock_architecture():
    recipe = Recipe(read_recipe(find_recipe("byol_prelax")))
    assert [name for name, x in recipe.constraints.items() if x.common.weight and x.options.get("alpha", 1)] == [
        "r2s",
        "r3s",
        "augmentation_pl",
        "rotation_pl",
    ]
    assert not recipe.encoder.options["model"].startswith("ssltk_")
