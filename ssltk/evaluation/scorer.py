"""What a run, or `ssltk eval`, asks of evaluation: from encoders and sets to results with a verdict."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch

from ssltk import console, runs
from ssltk.contracts.context import Context
from ssltk.contracts.encoder import Encoder
from ssltk.data.bands import RGB, Bands
from ssltk.data.records import as_digests
from ssltk.data.sources import Source
from ssltk.data.units import check_units
from ssltk.data.unreadable import Skipped
from ssltk.errors import OptionError, UserError, under
from ssltk.evaluation import notes, verdict
from ssltk.evaluation.candidates import Candidate
from ssltk.evaluation.dense import has_classes, has_masks, with_tiles
from ssltk.evaluation.findings import Evaluators, Findings
from ssltk.evaluation.monitor import Monitor
from ssltk.evaluation.results import CONTROL, START, TRAINED
from ssltk.evaluation.sets import check_alignable, open_sets
from ssltk.evaluation.splits import Splits
from ssltk.evaluation.start import fit_norms, mixed_batches, needs_fitting
from ssltk.evaluation.tables import Tables, aligned, read_set
from ssltk.evaluation.withheld import Withheld
from ssltk.hardware.precision import DTYPES, choose_precision
from ssltk.inference.cache import Cache
from ssltk.inference.card import Card, trained_labels_of
from ssltk.inference.features import FeatureTable, remember
from ssltk.inference.forward import Tap
from ssltk.inference.model import Model
from ssltk.recipe.resolved import ScoringRecipe

NORM_IMAGES, FEWEST_TO_WHITEN = 1024, 1024
OWN = Tap()


class Scorer:
    """Built before any training, so that a wrong setting costs nothing.

    `source` is what the run trains on, or None when nothing is trained. `sets` are those of `open_sets`, if open.
    """

    def __init__(
        self,
        recipe: ScoringRecipe,
        context: Context,
        source: Source | None,
        skipped: Skipped,
        bands: Bands = RGB,
        *,
        reads_labels: bool = False,
        sets: tuple[Source, Source | None] | None = None,
    ) -> None:
        self.recipe, self.context, self.skipped, self.bands = recipe, context, skipped, bands
        self.source, self.reads_labels = source, reads_labels
        self.fitting, self.val = sets or open_sets(recipe, source)
        self.sets = [self.fitting, self.val] if self.val else [self.fitting]
        for images in self.sets:
            if images is not source:
                check_units(bands, images)
        self.evaluators = Evaluators(recipe, context, has_masks(self.sets) and not has_classes(self.sets))
        self.dense = [name for name, evaluator in self.evaluators.built.items() if evaluator.needs == "masks"]
        self._dense_notes: list[str] = []
        if self.dense:
            self.context = replace(context, any_size=True)
        self.baselines = {name: self._baseline(name) for name in recipe.evaluation.baselines}
        self.models = recipe.models()
        if source and recipe.data.align_domains:
            check_alignable(self.fitting)
        self.training_source, self.withheld = source or self.fitting, 0
        if source and reads_labels and recipe.evaluators:
            hide = Withheld.choose(source, self.val)
            if hide.digests:
                self.training_source, self.withheld = source.without_labels(hide), len(hide.digests)

    def describe(self) -> None:
        if self.fitting is not self.source:
            console.say("transfer" if self.source else "train", str(self.fitting))
        if self.val:
            console.say("val", str(self.val))
        elif self.recipe.data.val is not None:
            console.say("note", "data.val does not suit evaluation.train, which is divided instead. Set evaluation.val")
        if self.withheld:
            console.say("withheld", f"the labels of {self.withheld:,} images are hidden from training, to be scored")

    def monitor(self, encoder: Encoder) -> Callable[[], dict[str, float]]:
        """The caller restores the encoder's modes."""
        return Monitor(lambda: self._ready(encoder), self.sets, self.skipped, lambda: self.unscorable)

    def score_model(self, encoder: Encoder, card: Card, layers: Sequence[str] = ()) -> dict[str, Any]:
        """An encoder that exists already, beside its start if the card names a run."""
        self.models.append(card.name)
        if self.recipe.data.align_domains and not card.domain_means:
            check_alignable(self.fitting)
        encoders, pretrained, was_whitened = {TRAINED: encoder}, False, False
        if run := card.named_run:
            options, recorded = run.stored().table["encoder"], run.read_results()["verdict"]
            alike: dict[str, Any] = {"layers": layers, "any_size": bool(self.dense), "registry": self.recipe.registry}
            pretrained = bool((recorded.get("start") or options).get("pretrained"))
            size = None if pretrained else encoder.size  # A pretrained start was exported at its best size.
            encoders[START] = start = Card(run.start).build(size, self.bands.count, **alike)
            if not pretrained and needs_fitting(start, encoder):  # Format 1 stored it as it was initialised.
                framed = self._ready(start).frame(self.fitting.sample(NORM_IMAGES), self.skipped)
                fit_norms(start, encoder, mixed_batches(framed))
            if "control" in recorded:
                encoders[CONTROL] = Card(run.control).build(None, self.bands.count, **alike)
            was_whitened = bool(options.get("whiten"))
        found = self.read(encoders)
        if was_whitened and CONTROL not in found and (control := self.whitened(found[START])):  # Format 2 kept none.
            found[CONTROL] = control
        results, splits, _ = self.score(found, pretrained)
        if results["verdict"]["outcome"] == "unscored" and splits.all_trained:
            raise UserError(
                f"the labels of all {int(splits.labelled.sum()):,} images were trained on, so every score would "
                "be inflated. Name other images to score, as data.val=DIR."
            )
        return results

    def read(self, encoders: Mapping[str, Encoder]) -> dict[str, Candidate]:
        """With the baselines. A set that may have to be divided gets the copies that either side wants."""
        models = {name: self._ready(encoder) for name, encoder in encoders.items()}
        models |= {name: self._ready(*baseline) for name, baseline in self.baselines.items()}
        taps = {name: [OWN] if name in self.baselines else self.evaluators.taps for name in models}
        outputs = {(name, tap): (model, tap) for name, model in models.items() for tap in taps[name]}
        both = max(self.evaluators.train_copies, self.evaluators.val_copies)
        serves_once = self.val and any(record.classes for record in self.val.first) and not len(self.unscorable)
        copies = [self.evaluators.train_copies if serves_once else both, both]
        with closing(Cache()) as cache:
            sets = [
                read_set(outputs, source, self.recipe.evaluation.max_images, self.skipped, cache, count)
                for source, count in zip(self.sets, copies, strict=False)
            ]
        return {
            name: Candidate(name, x.encoder, x.precision, {tap: [y[name, tap] for y in sets] for tap in taps[name]})
            for name, x in models.items()
        }

    def whitened(self, candidate: Candidate) -> Candidate | None:
        """By the training images. The features that it has serve, unless they are of another set or of too few."""
        sample, source = candidate.fitting, self.source
        is_training_set = self.recipe.evaluation.train is None
        if source and not (is_training_set and len(sample) >= min(FEWEST_TO_WHITEN, source.count_images() // 2)):
            with closing(Cache()) as cache:
                wanted = {(candidate.kind, OWN): (self._ready(candidate.encoder), OWN)}
                [sample] = read_set(wanted, source, FEWEST_TO_WHITEN, self.skipped, cache).values()
        return candidate.with_whitening(sample)

    def remember(self, candidate: Candidate) -> None:
        """A whitened encoder has not run, so the cache gets its features here, for the commands that follow."""
        if candidate.whitened and (model := self._ready(candidate.encoder)).precision == candidate.precision:
            with closing(Cache()) as cache:
                for tap, sets in candidate.tables.items():
                    remember((model, tap), sets, cache)

    def score(self, found: Mapping[str, Candidate], pretrained: bool) -> tuple[dict[str, Any], Splits, Findings]:
        raw: Tables = {(name, tap): sets for name, x in found.items() for tap, sets in x.tables.items()}
        if self.dense:
            models = {name: self._ready(*self.baselines.get(name, (x.encoder, None))) for name, x in found.items()}
            raw = with_tiles(raw, models, self.sets, self.recipe.evaluation.max_images, self._dense_notes)
        trained, start = found[TRAINED], found.get(START)
        others = [x.tables[OWN] for name, x in found.items() if name not in (TRAINED, CONTROL)]
        splits = Splits.of(raw[TRAINED, OWN], self.unscorable, others, self.context.device)
        findings = self.evaluators.run(splits, raw, {key: self.aligned(sets) for key, sets in raw.items()})

        rounding = 0 if trained.precision == "fp32" else torch.finfo(DTYPES[trained.precision]).eps / 2
        vectors = trained.fitting.vectors, start.fitting.vectors if start else None
        judged = verdict.judge(findings.by_class, *vectors, _why_unscored(splits), rounding)
        judged["notes"] = list(dict.fromkeys([*judged["notes"], *self._notes(splits, trained.tables[OWN], findings)]))
        judged["precision"] = {name: candidate.precision for name, candidate in found.items()}
        if start:
            judged["start"] = {"pretrained": pretrained, "size": start.encoder.size}
        if control := found.get(CONTROL):
            judged["control"] = {"size": control.encoder.size, "whitened": control.is_whitened}
        tests = judged.pop("baselines", {})
        results = {"format": runs.FORMAT, **findings.results}
        if self.baselines:
            judged["baselines"] = {x: {"size": found[x].encoder.size, **tests.get(x, {})} for x in self.baselines}
            results["baselines"] = findings.baselines
        return results | {"verdict": judged}, splits, findings

    def aligned(self, sets: Sequence[FeatureTable]) -> Sequence[FeatureTable]:
        return aligned(sets) if self.recipe.data.align_domains else sets

    @cached_property
    def own_labels(self) -> np.ndarray:
        return self.training_source.labelled_digests() if self.reads_labels else as_digests([])

    @cached_property
    def unscorable(self) -> np.ndarray:
        return np.concatenate([self.own_labels, trained_labels_of(self.models)])

    @cached_property
    def _precision(self) -> str:
        return choose_precision(self.recipe.train.precision, self.context.device.type)

    def _ready(self, encoder: Encoder, bands: Bands | None = None) -> Model:
        return Model(encoder.eval(), bands or self.bands, self.context.device, self._precision)

    def _baseline(self, name: str) -> tuple[Encoder, Bands]:
        if name in (TRAINED, START, CONTROL):
            raise OptionError("evaluation.baselines", f"the results already use '{name}'. Write './{name}'.")
        with under("evaluation.baselines"):
            card = Card(name)
            encoder = card.build(channels=self.bands.count, any_size=bool(self.dense), registry=self.recipe.registry)
        own = card.bands
        return encoder, own if own and own.ranges and own.count == self.bands.count else self.bands

    def _notes(self, splits: Splits, sets: Sequence[FeatureTable], findings: Findings) -> Iterator[str]:
        folds = next((measured[TRAINED].folds for measured in findings.by_class.values()), [])
        trained_on_it = self.recipe.evaluation.train is None and self.source is not None
        yield from splits.notes
        yield from self._dense_notes
        yield from notes.on_sampling(self.sets, self.recipe.evaluation.max_images)
        yield from notes.on_labels(splits, folds, trained_on_it)
        yield from notes.on_domains(splits)
        if self.recipe.data.align_domains:
            yield from notes.on_means(sets)
        yield from findings.notes


def _why_unscored(splits: Splits) -> str:
    if not splits.labelled.any():
        return "With no labels to score by"
    if splits.all_trained:
        return "With no image to score whose label was not trained on"
    return "With no score by class"
