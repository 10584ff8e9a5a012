"""Bring a recipe of an earlier format up to date, by spelling out as options what it meant then."""

import copy
from typing import Any

from ssltk.recipe.merge import DEFAULT_NAMES, Table, leaves, merge

FORMAT = 3

RETIRED: dict[str, tuple[bool, str]] = {
    "data.literal": (True, "its images are found as any others are now, and were not compared with those it began on"),
    "train.noisy_teachers": (True, "moving averages and frozen modules no longer have dropout"),
    "optimizer.use_no_weight_decay": (False, "what the model exempts from weight decay no longer decays"),
    "encoder.whole_patches": (False, ""),
}
"""Keys that format 2 had. Each has the value that format 1 meant, and what now differs for a run that had it."""

# Format 1 stored every option that it had, so these are options that came later, or whose defaults have changed.
_SETTINGS_OF_FORMAT_1: dict[str, Table] = {"data": {"literal": True, "range": "image"}}
_COMPONENTS_OF_FORMAT_1: dict[tuple[str, str], Table] = {
    ("encoder", "timm"): {"pretrained": False},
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
    if table.get("format") == 1:
        table = _from_format_1(merge({}, table))
    return _from_format_2(merge({}, table)) if table.get("format") == 2 else table


def retired_in(table: Table) -> dict[str, str]:
    """The keys of a table of an earlier format whose behaviour is gone, each with what happens instead."""
    values = dict(leaves(table))
    gone = {key: now for key, (old, now) in RETIRED.items() if table.get("format") == 1 or values.get(key) is old}
    return {key: now for key, now in gone.items() if now}


def _from_format_2(table: Table) -> Table:
    """Its classes stay as they were spelt, and long images lose their ends."""
    data = table.setdefault("data", {})
    _fill(data, {"spelling": "exact" if isinstance(data, dict) and data.get("literal") else "cells"})
    if isinstance(encoder := table.setdefault("encoder", {}), dict) and encoder.get("name", "timm") == "timm":
        _fill(encoder, {"framing": "centre"})
    for section, _, key in (key.partition(".") for key in RETIRED):
        if isinstance(table.get(section), dict):
            table[section].pop(key, None)
    return table | {"format": 3}


def _from_format_1(table: Table) -> Table:
    for section, options in _SETTINGS_OF_FORMAT_1.items():
        _fill(table.setdefault(section, {}), options)
    components = [(kind, DEFAULT_NAMES[kind], table.setdefault(kind, {})) for kind in ("encoder", "head")]
    if isinstance(table.get("constraints"), dict):
        components += [("constraint", label, options) for label, options in table["constraints"].items()]
    for kind, usual_name, options in components:
        if isinstance(options, dict):
            _fill(options, _COMPONENTS_OF_FORMAT_1.get((kind, str(options.get("name", usual_name))), {}))
    optimizer = table.get("optimizer")
    if isinstance(optimizer, dict) and optimizer.get("name") in _LAYERWISE:
        _fill(optimizer.setdefault("args", {}), {"always_adapt": False})
    return table | {"format": 2}


def _fill(table: Any, options: Table) -> None:
    if isinstance(table, dict):
        for key, value in options.items():
            table.setdefault(key, copy.deepcopy(value))
