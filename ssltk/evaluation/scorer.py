"""What a run, or `ssltk eval`, asks of evaluation: from encoders and sets to results with a verdict."""

from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from typing import Any

import numpy as np
from torch import Tensor

from ssltk import console, runs
from ssltk.contracts.context import Context
from ssltk.contracts.encoder import Encoder
from ssltk.data.bands import RGB, Bands
from ssltk.data.sources import Source
from ssltk.data.unreadable import Skipped
from ssltk.encoders.export import export, load_export, write_extras
from ssltk.encoders.loading import load_encoder
from ssltk.errors import OptionError, UserError, under
from ssltk.evaluation import alignment, notes, trained_labels, verdict
from ssltk.evaluation.extraction import Tap
from ssltk.evaluation.features import Candidate, Images, SetFeatures, read_set
from ssltk.evaluation.findings import Evaluators, Findings
from ssltk.evaluation.monitor import Monitor
from ssltk.evaluation.pictures import Pictures
from ssltk.evaluation.results import START, TRAINED
from ssltk.evaluation.sets import check_alignable, open_sets
from ssltk.evaluation.splits import Splits
from ssltk.evaluation.start import fit_norms, mixed_batches, needs_fitting
from ssltk.hardware.devices import to_channels_last
from ssltk.recipe.resolved import Recipe
from ssltk.runs import RunFolder

THUMBNAILS, NORM_IMAGES = 1000, 1024


class Scorer:
    """Built before any training, so that a wrong setting costs nothing.

    `source` is what the run trains on, or None when nothing is trained. `sets` are those of `open_sets`, if open.
    """

    def __init__(
        self,
        recipe: Recipe,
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
        self.evaluators = Evaluators(recipe, context)
        self.baselines = {name: self._baseline(name) for name in recipe.evaluation.baselines}
        self.models: list[object] = [*self.baselines, *trained_labels.models_in(recipe)]
        if source and recipe.data.align_domains:
            check_alignable(self.fitting)
        self.training_source, self.withheld = source or self.fitting, 0
        if source and reads_labels and recipe.evaluators:
            hide = trained_labels.Withheld.choose(source, self.val)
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
        candidate = Candidate(encoder, encoder.size or self.context.size, self.bands)
        return Monitor(candidate, self.sets, self.skipped, lambda: self._unscorable)

    def score_run(
        self, encoder: Encoder, folder: RunFolder, views: Iterable[Tensor]
    ) -> tuple[dict[str, Any], Pictures]:
        """After the export. `views` are batches as training saw them, for an untrained start's BatchNorm."""
        size = self._start_size(encoder, encoder.pretrained)
        start = load_export(type(encoder), folder.start, self.context, self.recipe.encoder.options, size)
        _beside(start, encoder)
        if not encoder.pretrained and fit_norms(start, encoder, views):
            export(start, folder.start, self.context, self.recipe.encoder.options)
        results, images, findings = self._score(encoder.eval(), start, encoder.pretrained)
        if images.align:
            means = images.domain_means(TRAINED, Tap())
            means.pop(alignment.NO_DOMAIN, None)
            write_extras(folder.encoder, domain_means=means)
        known = np.concatenate([self._own_labels, trained_labels.of_models(trained_labels.models_in(self.recipe))])
        if len(known):
            # By the digests of their pixels, a copy that was saved again without loss is known too.
            fitting = images.sets[0]
            trained_labels.remember(folder, np.concatenate([known, fitting.digests[fitting.among(known)]]))
        return results, Pictures.of(images, findings, self.bands)

    def score_model(self, encoder: Encoder, name: object, run: RunFolder | None) -> dict[str, Any]:
        """An encoder that exists already, beside its start if it is a `run`'s."""
        self.models.append(name)
        if self.recipe.data.align_domains and "domain_means" not in encoder.extras:
            check_alignable(self.fitting)
        start, pretrained = None, False
        if run:
            recorded = run.read_results()["verdict"].get("start") or run.stored().table["encoder"]
            pretrained = bool(recorded.get("pretrained"))
            size, layers = self._start_size(encoder, pretrained), self.recipe.encoder.options.get("layers", ())
            start = load_encoder(run.start, size, self.bands.count, layers=layers, registry=self.recipe.registry)
            _beside(start, encoder)
            if not pretrained and needs_fitting(start, encoder):  # Format 1 stored it as it was initialised.
                framed = Candidate(start, start.size, self.bands).frame(self.fitting.sample(NORM_IMAGES), self.skipped)
                fit_norms(start, encoder, mixed_batches(framed))
        results, images, _ = self._score(encoder, start, pretrained)
        if results["verdict"]["outcome"] == "unscored" and images.splits.all_trained:
            raise UserError(
                f"the labels of all {int(images.splits.labelled.sum()):,} images were trained on, so every score would "
                "be inflated. Name other images to score, as data.val=DIR."
            )
        return results

    @cached_property
    def _own_labels(self) -> np.ndarray:
        return trained_labels.of_source(self.training_source) if self.reads_labels else np.empty(0, np.int64)

    @cached_property
    def _unscorable(self) -> np.ndarray:
        return np.concatenate([self._own_labels, trained_labels.of_models(self.models)])

    def _baseline(self, name: str) -> Candidate:
        if name in (TRAINED, START):
            raise OptionError("evaluation.baselines", f"the results already use '{name}'. Write './{name}'.")
        with under("evaluation.baselines"):
            encoder = load_encoder(name, channels=self.bands.count, registry=self.recipe.registry)
        own = Bands.from_json(encoder.extras.get("bands"))
        return Candidate(encoder, encoder.size, own if own.ranges and own.count == self.bands.count else self.bands)

    def _start_size(self, encoder: Encoder, pretrained: bool) -> int | None:
        """A pretrained start keeps the size that it was exported at, which is its best."""
        return None if pretrained else encoder.size or self.context.size

    def _score(
        self, encoder: Encoder, start: Encoder | None, pretrained: bool
    ) -> tuple[dict[str, Any], Images, Findings]:
        candidates = {TRAINED: Candidate(encoder, encoder.size or self.context.size, self.bands, self.evaluators.taps)}
        if start:
            candidates[START] = Candidate(start, start.size, self.bands, self.evaluators.taps)
        for name, baseline in self.baselines.items():
            _beside(baseline.encoder, encoder)
            candidates[name] = baseline
        images = Images(self._read(candidates), self._unscorable, self.recipe.data.align_domains)
        findings = self.evaluators.run(images, list(candidates))

        raw = {name: images.sets[0].vectors[name, Tap()][:, 0] for name in candidates}
        judged = verdict.judge(findings.by_class, raw[TRAINED], raw.get(START), _why_unscored(images.splits))
        judged["notes"] = list(dict.fromkeys([*judged["notes"], *self._notes(images, findings)]))
        if start:
            judged["start"] = {"pretrained": pretrained, "size": start.size}
        tests = judged.pop("baselines", {})
        results = {"format": runs.FORMAT, **findings.results}
        if self.baselines:
            judged["baselines"] = {name: {"size": x.size, **tests.get(name, {})} for name, x in self.baselines.items()}
            results["baselines"] = findings.baselines
        return results | {"verdict": judged}, images, findings

    def _read(self, candidates: dict[str, Candidate]) -> list[SetFeatures]:
        """A set that may have to be divided serves on both sides, and gets the copies that either side wants."""
        both = max(self.evaluators.train_copies, self.evaluators.val_copies)
        serves_once = self.val and any(record.classes for record in self.val.first) and not len(self._unscorable)
        reported = self.source is not None and self.recipe.evaluation.report
        copies = [self.evaluators.train_copies if serves_once else both, both]
        return [
            read_set(
                candidates,
                source,
                self.recipe.evaluation.max_images,
                self.skipped,
                copies=count,
                thumbnails=THUMBNAILS if reported and source is self.sets[-1] else 0,
                file_digests=len(self._unscorable) > 0,
            )
            for source, count in zip(self.sets, copies, strict=False)
        ]

    def _notes(self, images: Images, findings: Findings) -> Iterator[str]:
        folds = next((measured[TRAINED].folds for measured in findings.by_class.values()), [])
        trained_on_it = self.recipe.evaluation.train is None and self.source is not None
        yield from images.splits.notes
        yield from notes.on_sampling(self.sets, self.recipe.evaluation.max_images)
        yield from notes.on_labels(images.splits, folds, trained_on_it)
        yield from notes.on_domains(images.splits)
        yield from notes.on_means(images)
        yield from findings.notes


def _why_unscored(splits: Splits) -> str:
    if not splits.labelled.any():
        return "With no labels to score by"
    if splits.all_trained:
        return "With no image to score whose label was not trained on"
    return "With no score by class"


def _beside(encoder: Encoder, other: Encoder) -> Encoder:
    to_channels_last(encoder.to(next(other.parameters()).device).eval())
    return encoder
