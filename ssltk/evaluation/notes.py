"""What a reader of the scores should know about the images behind them."""

from collections.abc import Iterator, Sequence

import torch

from ssltk.data.sources import Source
from ssltk.evaluation.splits import Fold, Splits
from ssltk.inference.domains import NO_DOMAIN, notes_on_means
from ssltk.inference.features import FeatureTable

MOST_NAMED = 5


def on_sampling(sets: Sequence[Source], limit: int) -> Iterator[str]:
    for source in sets:
        if (count := source.count_images()) > limit:
            yield f"evaluation uses {limit:,} of the {count:,} images in {source.name} (evaluation.max_images)"


def on_labels(splits: Splits, folds: Sequence[Fold], trained_on_fitting_set: bool) -> Iterator[str]:
    """`folds` are those of the evaluators that score by class."""
    unlabelled = int((~splits.labelled).sum())
    if unlabelled and splits.labelled.any():
        yield f"{unlabelled:,} images have no label, and are left out of the scores that need one"
    if not folds:
        return
    if not splits.is_across(folds[0]):
        yield from _on_holding_out(splits, folds, trained_on_fitting_set)
    labels, lacking = splits.images.labels, set()
    for fold in folds:
        lacking |= set(labels[fold.val].tolist()) - set(labels[fold.train].tolist()) - {-1}
    if lacking:
        names = _listed([splits.images.class_names[index] for index in sorted(lacking)])
        yield f"no image to fit on has the class {names}, so its scored images count as wrong"


def on_means(sets: Sequence[FeatureTable]) -> Iterator[str]:
    fitting, val = sets[0].domains, sets[-1].domains
    yield from notes_on_means(fitting)
    yield from notes_on_means(val, {name or NO_DOMAIN for name in fitting})


def on_domains(splits: Splits) -> Iterator[str]:
    images = splits.images
    known = splits.kept & (images.labels >= 0) & (images.domains >= 0)
    classes, domains = torch.stack([images.labels[known], images.domains[known]]).unique(dim=1)
    if len(domains.unique()) < 2:
        return
    alone = classes.bincount()[classes] == 1
    for domain in domains[alone].unique().tolist()[:MOST_NAMED]:
        names = _listed([images.class_names[index] for index in classes[alone & (domains == domain)].tolist()])
        yield (
            f"the domain '{images.domain_names[domain]}' has classes that the others lack ({names}): "
            "those cannot be told across domains, and they shift its mean"
        )


def _on_holding_out(splits: Splits, folds: Sequence[Fold], trained_on_fitting_set: bool) -> Iterator[str]:
    count, in_val = sum(len(fold.val) for fold in folds), bool(splits.in_val[folds[0].val[0]])
    if in_val:
        images = f"{count:,} labelled images of val"
    else:
        images = f"{count:,} labelled images of the training set"
        if known := int((splits.kept & ~splits.in_val & splits.labelled & splits.trained).sum()):
            yield f"{known:,} images are not scored: an encoder here trained on their labels"
    note = f"{images} are scored in {len(folds)} folds" if len(folds) > 1 else f"{images} are held out to be scored"
    if trained_on_fitting_set and not in_val:
        note += ". The encoder trained on them, without their labels"
    yield note


def _listed(names: Sequence[str]) -> str:
    return ", ".join([*names[:MOST_NAMED], "..."] if len(names) > MOST_NAMED else names)
