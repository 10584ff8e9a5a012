"""Bring a recipe of an earlier format up to date, by spelling out as options what it meant then."""

import copy
from typing import Any

from ssltk.recipe.merge import DEFAULT_NAMES, Table, merge

FORMAT = 2

# Format 1 stored every option that it had, so these are options that came later, or whose defaults have changed.
_SETTINGS_OF_FORMAT_1: dict[str, Table] = {
    "data": {"literal": True, "range": "image"},
    "optimizer": {"use_no_weight_decay": False},
    "train": {"noisy_teachers": True},
}
_COMPONENTS_OF_FORMAT_1: dict[tuple[str, str], Table] = {
    ("encoder", "timm"): {"pretrained": False, "whole_patches": False},
    ("head", "simsiam"): {"pairs": [["x1", "x2"], ["x2", "x1"]]},
    ("head", "simclr"): {"views": ["x1", "x2"]},
    ("constraint", "r2s"): {"literal": True, "alpha": 1.0, "weight": 1.0},
    ("constraint", "r3s"): {"weight": 1.0},
    ("constraint", "augmentation_pl"): {"space": "projection", "difference": False, "weight": 0.1},
    ("constraint", "rotation_pl"): {"space": "projection", "weight": 0.1},
    ("constraint", "mutual_information"): {"estimator": "jsd", "critic": "mlp", "other_view": False, "weight": 0.01},
}
_LAYERWISE = (
    "lars",
    "larc",
    "nlars",
    "nlarc",
    "lamb",
    "lambc",
    "lambw",
    "lambcw",
    "clamb",
    "clambc",
    "clambw",
    "clambcw",
)


def migrated(table: Table) -> Table:
    """Any other format than an earlier one is left for the validation to judge."""
    if table.get("format") != 1:
        return table
    table = merge({}, table) | {"format": FORMAT}
    for section, options in _SETTINGS_OF_FORMAT_1.items():
        _fill(table.setdefault(section, {}), options)
    components = [(kind, DEFAULT_NAMES[kind], table.setdefault(kind, {})) for kind in ("encoder", "head")]
    if isinstance(table.get("constraints"), dict):
        components += [("constraint", label, options) for label, options in table["constraints"].items()]
    for kind, usual_name, options in components:
        if isinstance(options, dict):
            _fill(options, _COMPONENTS_OF_FORMAT_1.get((kind, str(options.get("name", usual_name))), {}))
    optimizer = table["optimizer"]
    if isinstance(optimizer, dict) and optimizer.get("name") in _LAYERWISE:
        _fill(optimizer.setdefault("args", {}), {"always_adapt": False})
    return table


def _fill(table: Any, options: Table) -> None:
    if isinstance(table, dict):
        for key, value in options.items():
            table.setdefault(key, copy.deepcopy(value))
