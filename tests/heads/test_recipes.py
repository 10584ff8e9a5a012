"""The CIFAR-10 recipes have the settings of their sources: solo-learn's scripts and lightly's benchmark."""

import pytest

from ssltk.recipe.merge import leaves
from ssltk.recipe.reader import find_recipe, read_recipe
from ssltk.recipe.resolved import Recipe

SOURCES = {
    "byol": {"optimizer.decay_all": True, "head.momentum": 0.99, "head.final_momentum": 0.99},
    "simsiam": {"optimizer.decay_all": True},
    "nnclr": {"optimizer.decay_all": True, "head.temperature": 0.5, "head.queue": 4096},
    "dino": {
        "head.momentum": 0.9995,
        "head.batch_norm": False,
        "head.prototypes_start": 1 / 1000,
        "head.temperature_warmup": 0,
    },
    "simclr": {"views.augmentations.blur.p": 0.5, "optimizer.decay_all": False},
    "swav": {"optimizer.name": "larc", "optimizer.lr": 0.6, "head.queue": 3840, "head.queue_start": 50 / 1000},
    "vicreg": {"views.augmentations.crop.scale": [0.2, 1.0], "views.augmentations.solarize.p": 0.1},
    "moco": {"head.standardize": True, "head.weight": 2 * 0.2 * 2, "head.final_momentum": 1},
}


@pytest.mark.parametrize("name", SOURCES)
def test_a_recipe_has_its_sources_settings(name):
    resolved = dict(leaves(Recipe(read_recipe(find_recipe(f"cifar10/{name}"))).table()))
    assert {key: resolved[key] for key in SOURCES[name]} == SOURCES[name]
