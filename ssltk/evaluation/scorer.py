"""What a run, or `ssltk eval`, asks of evaluation: from encoders and sets to results with a verdict."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ssltk import console, runs
from ssltk.contracts.context import Context
from ssltk.contracts.encoder import Encoder
from ssltk.data.bands import RGB, Bands
from ssltk.data.records import as_digests
from ssltk.data.sources import Source
from ssltk.data.unreadable import Skipped
from ssltk.encoders.export import export, load_export, write_extras
from ssltk.errors import OptionError, UserError, under
from ssltk.evaluation import notes, verdict
from ssltk.evaluation.dense import has_classes, has_masks, with_tiles
from ssltk.evaluation.findings import Evaluators, Findings
from ssltk.evaluation.monitor import Monitor
from ssltk.evaluation.pictures import Pictures
from ssltk.evaluation.results import START, TRAINED
from ssltk.evaluation.sets import check_alignable, open_sets
from ssltk.evaluation.splits import Splits
from ssltk.evaluation.start import fit_norms, mixed_batches, needs_fitting
from ssltk.evaluation.tables import Tables, aligned, read_set
from ssltk.evaluation.withheld import Withheld
from ssltk.hardware.precision import DTYPES, choose_precision
from ssltk.inference.cache import Cache
from ssltk.inference.card import Card, trained_labels_of
from ssltk.inference.domains import NO_DOMAIN, domain_means
from ssltk.inference.forward import Tap
from ssltk.inference.model import Model
from ssltk.inference.neighbours import among
from ssltk.recipe.resolved import Recipe, ScoringRecipe
from ssltk.runs import RunFolder

NORM_IMAGES = 1024
OWN = TRAINED, Tap()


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
        return Monitor(lambda: self._ready(encoder), self.sets, self.skipped, lambda: self._unscorable)

    def score_run(
        self, recipe: Recipe, folder: RunFolder, pretrained: bool, views: Iterable[Tensor]
    ) -> tuple[dict[str, Any], Pictures]:
        """Score the export, as users will load it. `views` are training's batches, for an untrained start's norms."""
        cls, options = recipe.encoder.cls, recipe.encoder.options
        encoder = load_export(cls, folder.encoder, self.context, options)
        start = load_export(cls, folder.start, self.context, options, None if pretrained else encoder.size)
        if not pretrained and fit_norms(start.to(self.context.device), encoder, views):
            export(start, folder.start, self.context, options)
        results, splits, raw, findings = self._score(encoder, start, pretrained)
        fitting, shown = raw[OWN][0], self._aligned({OWN: raw[OWN]})[OWN][-1]
        if recipe.data.align_domains:
            means = domain_means(fitting.vectors, fitting.domains)
            write_extras(folder.encoder, domain_means={name: x for name, x in means.items() if name != NO_DOMAIN})
        known = np.concatenate([self._own_labels, trained_labels_of(recipe.sources_of_weights())])
        if len(known):
            # By the digests of their pixels, a copy that was saved again without loss is known too.
            folder.remember_labelled(np.concatenate([known, fitting.pixel_digests[among(known, fitting)]]))
        kept, limit = splits.kept[-len(shown) :], recipe.evaluation.max_images
        return results, Pictures.of(shown, kept, self.sets[-1], limit, findings, self.bands)

    def score_model(self, encoder: Encoder, card: Card, layers: Sequence[str] = ()) -> dict[str, Any]:
        """An encoder that exists already, beside its start if the card names a run."""
        self.models.append(card.name)
        if self.recipe.data.align_domains and not card.domain_means:
            check_alignable(self.fitting)
        start, pretrained = None, False
        if run := card.named_run:
            recorded = run.read_results()["verdict"].get("start") or run.stored().table["encoder"]
            pretrained = bool(recorded.get("pretrained"))
            size = None if pretrained else encoder.size  # A pretrained start was exported at its best size.
            options: dict[str, Any] = {"layers": layers, "any_size": bool(self.dense), "registry": self.recipe.registry}
            start = Card(run.start).build(size, self.bands.count, **options)
            if not pretrained and needs_fitting(start, encoder):  # Format 1 stored it as it was initialised.
                framed = self._ready(start).frame(self.fitting.sample(NORM_IMAGES), self.skipped)
                fit_norms(start, encoder, mixed_batches(framed))
        results, splits, _, _ = self._score(encoder, start, pretrained)
        if results["verdict"]["outcome"] == "unscored" and splits.all_trained:
            raise UserError(
                f"the labels of all {int(splits.labelled.sum()):,} images were trained on, so every score would "
                "be inflated. Name other images to score, as data.val=DIR."
            )
        return results

    @cached_property
    def _own_labels(self) -> np.ndarray:
        return self.training_source.labelled_digests() if self.reads_labels else as_digests([])

    @cached_property
    def _unscorable(self) -> np.ndarray:
        return np.concatenate([self._own_labels, trained_labels_of(self.models)])

    @cached_property
    def _precision(self) -> str:
        return choose_precision(self.recipe.train.precision, self.context.device.type)

    def _ready(self, encoder: Encoder, bands: Bands | None = None) -> Model:
        return Model(encoder.eval(), bands or self.bands, self.context.device, self._precision)

    def _baseline(self, name: str) -> tuple[Encoder, Bands]:
        if name in (TRAINED, START):
            raise OptionError("evaluation.baselines", f"the results already use '{name}'. Write './{name}'.")
        with under("evaluation.baselines"):
            card = Card(name)
            encoder = card.build(channels=self.bands.count, any_size=bool(self.dense), registry=self.recipe.registry)
        own = card.bands
        return encoder, own if own and own.ranges and own.count == self.bands.count else self.bands

    def _score(
        self, encoder: Encoder, start: Encoder | None, pretrained: bool
    ) -> tuple[dict[str, Any], Splits, Tables, Findings]:
        models = {TRAINED: self._ready(encoder)} | ({START: self._ready(start)} if start else {})
        models |= {name: self._ready(*baseline) for name, baseline in self.baselines.items()}
        raw = self._read(models)
        if self.dense:
            raw = with_tiles(raw, models, self.sets, self.recipe.evaluation.max_images, self._dense_notes)
        others = [raw[name, Tap()] for name in models if name != TRAINED]
        splits = Splits.of(raw[OWN], self._unscorable, others, self.context.device)
        findings = self.evaluators.run(splits, raw, self._aligned(raw))

        vectors, precision = {name: raw[name, Tap()][0].vectors for name in models}, models[TRAINED].precision
        rounding = 0 if precision == "fp32" else torch.finfo(DTYPES[precision]).eps / 2
        judged = verdict.judge(findings.by_class, vectors[TRAINED], vectors.get(START), _why_unscored(splits), rounding)
        judged["notes"] = list(dict.fromkeys([*judged["notes"], *self._notes(splits, raw, findings)]))
        judged["precision"] = {name: model.precision for name, model in models.items()}
        if start:
            judged["start"] = {"pretrained": pretrained, "size": start.size}
        tests = judged.pop("baselines", {})
        results = {"format": runs.FORMAT, **findings.results}
        if self.baselines:
            judged["baselines"] = {x: {"size": models[x].encoder.size, **tests.get(x, {})} for x in self.baselines}
            results["baselines"] = findings.baselines
        return results | {"verdict": judged}, splits, raw, findings

    def _aligned(self, raw: Tables) -> Tables:
        return {key: aligned(sets) for key, sets in raw.items()} if self.recipe.data.align_domains else raw

    def _read(self, models: dict[str, Model]) -> Tables:
        """A set that may have to be divided serves on both sides, and gets the copies that either side wants."""
        outputs = {
            (name, tap): (model, tap)
            for name, model in models.items()
            for tap in ([Tap()] if name in self.baselines else self.evaluators.taps)
        }
        both = max(self.evaluators.train_copies, self.evaluators.val_copies)
        serves_once = self.val and any(record.classes for record in self.val.first) and not len(self._unscorable)
        copies = [self.evaluators.train_copies if serves_once else both, both]
        with closing(Cache()) as cache:
            sets = [
                read_set(outputs, source, self.recipe.evaluation.max_images, self.skipped, cache, count)
                for source, count in zip(self.sets, copies, strict=False)
            ]
        return {key: [tables[key] for tables in sets] for key in outputs}

    def _notes(self, splits: Splits, raw: Tables, findings: Findings) -> Iterator[str]:
        folds = next((measured[TRAINED].folds for measured in findings.by_class.values()), [])
        trained_on_it = self.recipe.evaluation.train is None and self.source is not None
        yield from splits.notes
        yield from self._dense_notes
        yield from notes.on_sampling(self.sets, self.recipe.evaluation.max_images)
        yield from notes.on_labels(splits, folds, trained_on_it)
        yield from notes.on_domains(splits)
        if self.recipe.data.align_domains:
            yield from notes.on_means(raw[OWN])
        yield from findings.notes


def _why_unscored(splits: Splits) -> str:
    if not splits.labelled.any():
        return "With no labels to score by"
    if splits.all_trained:
        return "With no image to score whose label was not trained on"
    return "With no score by class"
