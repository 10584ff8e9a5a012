import tomllib

import pytest
import tomli_w
import torch

from ssltk.contracts.context import Context, Names
from ssltk.recipe.reader import SHIPPED, MergedRecipe, find_recipe, read_recipe
from ssltk.recipe.resolved import Recipe
from ssltk.registry import Registry
from ssltk.testing.trial import CPU, narrow_head, tiny_teacher
from ssltk.training.assembly import assemble
from ssltk.training.optimizers import build_optimizer
from ssltk.training.rehearsal import rehearse

NAMES = sorted(file.relative_to(SHIPPED).with_suffix("").as_posix() for file in SHIPPED.rglob("*.toml"))
# Full-size encoders would take minutes, and pretrained weights a network.
SHRUNK = {
    "ssltk_alexnet": {"args": {"width": 0.0625, "fc6": 16, "fc7": 16}},
    "ssltk_resnet18_small": {"args": {"channels": [4, 4, 4, 4]}},
    "resnet": {"model": "resnet10t", "pretrained": False, "args": {"channels": [4, 4, 4, 4], "stem_width": 4}},
}
REGISTRY = Registry()


def shrunk(table):
    model, views, head = table["encoder"]["model"], table["views"], table["head"]["name"]
    encoder = next((changes for name, changes in SHRUNK.items() if model.startswith(name)), {})
    if model.startswith("vit"):
        encoder = {"pretrained": False, "args": {"embed_dim": 24, "num_heads": 2}}
    elif views["size"] != "auto":
        views = {"size": min(views["size"], 67)}
    return {"encoder": encoder, "views": {"size": views["size"]}, "head": narrow_head(REGISTRY, head)}


@pytest.mark.parametrize("name", NAMES)
def test_a_shipped_recipe_passes_the_rehearsal_and_its_resolved_form_repeats_it(name):
    merged = read_recipe(find_recipe(name))
    table = Recipe(merged, REGISTRY).table()
    assert Recipe(MergedRecipe(tomllib.loads(tomli_w.dumps(table))), REGISTRY).table() == table
    recipe = Recipe(merged.changed(shrunk(table), None), REGISTRY)
    method = assemble(recipe, Context(Names(("a", "b"), ("one", "other")), size=56, load_encoder=tiny_teacher))
    method.place(CPU, torch.float32)
    rehearse(method, 32, CPU)
    build_optimizer(method.objective, recipe.optimizer_name, recipe.optimizer)
    assert method.not_replayable() == (["encoder"] if table["encoder"].get("checkpointing") else [])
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
