"""Export an encoder, and prove that the export gives the same features."""

import copy
from pathlib import Path
from typing import Any

import torch

from ssltk import files
from ssltk.contracts.context import Context
from ssltk.contracts.encoder import Encoder
from ssltk.errors import OptionError
from ssltk.made_up import made_up_batch


@torch.no_grad()
def export(encoder: Encoder, folder: Path, context: Context, options: dict[str, Any]) -> None:
    """A model that was patched after it was built loads cleanly and gives other features, so the export is reloaded."""
    original = copy.deepcopy(encoder).cpu().eval()
    pixels = made_up_batch(2, context.size, 0).pixels / 255
    with files.replacing(folder) as draft:
        draft.mkdir()
        original.export(draft)
        expected = original(pixels)["features"]
        found = type(encoder).load(draft, context, options).eval()(pixels)["features"]
        if found.shape != expected.shape or (found - expected).norm() > 1e-3 * expected.norm():
            raise OptionError(
                "encoder", "its export loads, but gives other features. Its options must rebuild it whole."
            )
