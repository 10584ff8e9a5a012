"""The settings of `ssltk pack`, which data/packer.py carries out."""

from collections.abc import Sequence

from ssltk.errors import OptionError, unknown
from ssltk.recipe.merge import leaves
from ssltk.recipe.options import validate
from ssltk.recipe.reader import MergedRecipe, parse_overrides
from ssltk.recipe.settings import Data

KEYS = ("data.layout", "data.columns", "data.root", "data.minus_one", "data.spelling", "data.max_skipped")


def read_data_settings(overrides: Sequence[str], layout: str, max_skipped: float) -> Data:
    changes = parse_overrides(overrides)
    for key, _ in leaves(changes):
        if ".".join(key.split(".")[:2]) not in KEYS:
            raise OptionError(key, f"to pack, this is an {unknown('key', key, KEYS)}")
    table = MergedRecipe({"data": {"layout": layout, "max_skipped": max_skipped}}).changed(changes, None).table
    return Data(**validate(table["data"], "data", Data)[0])
