"""The linear probe."""

from pydantic import NonNegativeInt, PositiveInt

from ssltk.contracts.context import Context
from ssltk.contracts.evaluator import Evaluator, Features, Scores
from ssltk.evaluators.probes import Probe, accuracy


class Linear(Evaluator):
    """Logistic regression on frozen features. Its L2 penalty is chosen on a tenth of the training images.

    With `augment`, it fits on that many randomly cropped and flipped copies of each image, in place of the image.
    """

    needs = "labels"

    def __init__(self, context: Context, *, epochs: PositiveInt = 10, augment: NonNegativeInt = 0) -> None:
        self.epochs, self.train_copies = epochs, augment

    def score(self, train: Features, val: Features) -> Scores:
        probe = Probe(train, lambda x: x.labels, len(train.class_names), self.epochs, accuracy)
        logits = probe.logits(val.vectors)
        scores = val.overall_and_by_domain(
            lambda mask: {f"top{top}": accuracy(logits[mask], val.labels[mask], top) for top in (1, 5)}
        )
        return {**scores, "predictions": logits.argmax(1).tolist(), "settings": {"penalty": probe.penalty}}
