"""A run that has passed every check and is ready to train."""

from dataclasses import dataclass

from accelerate import Accelerator

from ssltk import files
from ssltk.data.skipping import Skipped
from ssltk.data.sources import Source
from ssltk.evaluation.scoring import Panel
from ssltk.recipe.resolved import Recipe
from ssltk.runs import RunFolder
from ssltk.training.assembly import Method


@dataclass
class Plan:
    recipe: Recipe
    folder: RunFolder
    accelerator: Accelerator
    precision: str
    method: Method
    panel: Panel
    source: Source
    fitting_set: Source
    scored_set: Source | None
    canvas: int
    skipped: Skipped
    started: float

    def record_skipped(self) -> None:
        if self.skipped.reasons and self.accelerator.is_main_process:
            files.write_text(self.folder.skipped, self.skipped.as_lines())
