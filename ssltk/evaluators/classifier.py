"""The classifier that users deploy."""

import torch
import torch.nn.functional as F

from ssltk.contracts.evaluator import Evaluator, Features, Scores
from ssltk.inference.domains import aligned
from ssltk.tasks.classifier import fit_classifier
from ssltk.tasks.linear import in_parts
from ssltk.tasks.offsets import offsets_that_help


class Classifier(Evaluator):
    """The classifier that `predict` ships. As there, it learns from all images, and aligns domains if that helps."""

    needs = "labels"
    wants_unlabelled = True

    def score(self, train: Features, val: Features) -> Scores:
        present, labels = train.labels.unique(return_inverse=True)
        sets = [train, val] if train.unlabelled is None else [train, val, train.unlabelled]
        vectors = torch.cat([images.vectors for images in sets]).nan_to_num(0, 0, 0)
        domains = [str(index) for images in sets for index in images.domains.tolist()]
        given = F.pad(labels, (0, len(vectors) - len(labels)), value=-1)
        if means := offsets_that_help(vectors, domains, given, len(present)):
            vectors = aligned(vectors, domains, means)
        labelled, others = vectors[: len(train)], vectors[len(train) :]
        classifier = fit_classifier(labelled, labels, len(present), others, train.groups)
        predictions = present[torch.cat([classifier(x).argmax(1) for x in in_parts(others[: len(val)], len(present))])]
        right = (predictions == val.labels).double()
        scores = val.overall_and_by_domain(lambda mask: {"top1": right[mask].mean().item()})
        return {**scores, "predictions": predictions.tolist()}
