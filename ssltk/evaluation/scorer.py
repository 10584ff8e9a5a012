"""What a run, or `ssltk eval`, asks of evaluation."""

from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor

from ssltk import console, runs
from ssltk.contracts.context import Context
from ssltk.contracts.encoder import Encoder
from ssltk.data.skipping import Skipped
from ssltk.data.sources import Source
from ssltk.evaluation import verdict
from ssltk.evaluation.monitor import Monitor
from ssltk.evaluation.scoring import Evaluation, Panel, open_sets
from ssltk.recipe.resolved import Recipe
from ssltk.runs import RunFolder


class Scorer:
    """Built before any training, so that a wrong setting costs nothing."""

    def __init__(
        self,
        recipe: Recipe,
        context: Context,
        source: Source,
        skipped: Skipped,
        bands: Any = None,
        *,
        reads_labels: bool = False,
    ) -> None:
        self.recipe, self.context, self.skipped, self.training_source = recipe, context, skipped, source
        self.fitting, self.scored = open_sets(recipe, source)
        self.panel = Panel(recipe, context)
        self.withheld = 0

    def describe(self) -> None:
        for label, source in (("transfer", self.fitting), ("val", self.scored)):
            if source and source is not self.training_source:
                console.say(label, str(source))

    def monitor(self, encoder: Encoder) -> Callable[[], dict[str, float]]:
        return Monitor(encoder, self.context.size, self.fitting, self.scored, self.skipped)

    def score_run(
        self, encoder: Encoder, folder: RunFolder, views: Iterable[Tensor]
    ) -> tuple[dict[str, Any], Evaluation]:
        start = type(encoder).load(folder.start, self.context, self.recipe.encoder.options)
        start.to(next(encoder.parameters()).device)
        evaluation = self.panel.run([encoder.eval(), start.eval()], self.fitting, self.scored, self.skipped)
        return {"format": runs.FORMAT, **evaluation.results, "verdict": verdict.judge(evaluation)}, evaluation
