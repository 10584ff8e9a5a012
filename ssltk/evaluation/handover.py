"""What a run hands back, and the control that its training has to beat: what it would have given without learning."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from torch import Tensor

from ssltk import console
from ssltk.contracts.encoder import Encoder
from ssltk.encoders.adapter import TimmEncoder
from ssltk.encoders.export import export, load_export, write_extras, write_trained_labels
from ssltk.evaluation.candidates import Candidate, Contest
from ssltk.evaluation.pictures import Pictures
from ssltk.evaluation.results import CONTROL, START, TRAINED
from ssltk.evaluation.scorer import OWN, Scorer
from ssltk.evaluation.splits import Splits
from ssltk.evaluation.start import fit_norms
from ssltk.inference.card import trained_labels_of
from ssltk.inference.domains import NO_DOMAIN, domain_means
from ssltk.inference.features import FeatureTable
from ssltk.inference.neighbours import among
from ssltk.recipe.resolved import Recipe
from ssltk.runs import RunFolder


class Handover:
    """`folder` holds the trained encoder and its start. They are loaded as users will load them, and each runs once."""

    def __init__(self, scorer: Scorer, recipe: Recipe, folder: RunFolder, pretrained: bool) -> None:
        self.scorer, self.recipe, self.folder, self.pretrained = scorer, recipe, folder, pretrained
        self.context, self.cls, self.options = scorer.context, recipe.encoder.cls, recipe.encoder.options
        self.whiten = issubclass(self.cls, TimmEncoder) and bool(self.options.get("whiten"))

    def score(self, views: Iterable[Tensor]) -> tuple[dict[str, Any], Pictures]:
        """`views` are training's batches, for the BatchNorm statistics of an encoder that did not see them."""
        scorer, folder = self.scorer, self.folder
        loaded = load_export(self.cls, folder.encoder, self.context, self.options)
        found = scorer.read(self._encoders(loaded, views))
        kept, control, choice = self._choose(found)
        if kept.encoder is not loaded:
            export(kept.encoder, folder.encoder, self.context, self.options)
        if control:
            export(control.encoder, folder.control, self.context, self.options)
        for candidate in {kept, control or kept}:
            scorer.remember(candidate)
        compared = found | {TRAINED: kept} | ({CONTROL: control} if control else {})
        results, splits, findings = scorer.score(compared, self.pretrained)
        if choice:
            results["verdict"]["choice"] = choice
        if kept.kind != TRAINED:
            reason = "did not help on the fitting images" if choice["images"] else "collapsed"
            opening = f"Training {reason}, so encoder/ holds {kept.name}. "
            results["verdict"]["summary"] = opening + results["verdict"]["summary"]
        self._record(kept.fitting, bool(control))
        shown, limit = scorer.aligned(kept.tables[OWN])[-1], self.recipe.evaluation.max_images
        return results, Pictures.of(shown, splits.kept[-len(shown) :], scorer.sets[-1], limit, findings, scorer.bands)

    def _encoders(self, trained: Encoder, views: Iterable[Tensor]) -> dict[str, Encoder]:
        """The control is left out if it is the start."""
        folder, context, options = self.folder, self.context, self.options
        idle = load_export(self.cls, folder.start, context, options, trained.size).to(context.device)
        fitted = fit_norms(idle, trained, views, self.pretrained)
        if not self.pretrained:
            if fitted:
                export(idle, folder.start, context, options)
            return {TRAINED: trained, START: idle}
        start = load_export(self.cls, folder.start, context, options)
        bare = self._without_whitening(idle)
        bare.crop_pct = trained.crop_pct
        differs = fitted or bare is not idle or (bare.size, bare.crop_pct) != (start.size, start.crop_pct)
        return {TRAINED: self._without_whitening(trained), START: start} | ({CONTROL: bare} if differs else {})

    def _without_whitening(self, encoder: Encoder) -> Encoder:
        """A start that was whitened is whitened anew."""
        if self.whiten and isinstance(encoder, TimmEncoder) and encoder.is_whitened:
            return encoder.ending_in(None) or encoder
        return encoder

    def _choose(self, found: dict[str, Candidate]) -> tuple[Candidate, Candidate | None, dict[str, Any]]:
        """What to export, the control unless it is the start, and the scores that chose them."""
        scorer, start = self.scorer, found[START]
        trained, untrained = (self._variants(x) for x in (found[TRAINED], found.get(CONTROL, start)))
        controls = [x for x in untrained if x is not start]
        if self.whiten and len(trained) == 1:
            console.say("note", "this encoder has no place for a last linear layer, and is not whitened")
        if not self.recipe.evaluation.keep_best:
            return trained[0], next(iter(controls), None), {}
        splits = Splits.of([start.fitting], scorer.unscorable, [[found[TRAINED].fitting]], self.context.device)
        contest = Contest(start, splits, self.context, lambda table: scorer.aligned([table])[0])
        kept = contest.winner([*trained, *controls, start])
        control = kept if kept.kind == CONTROL else contest.winner(controls) if controls else None
        tried = [{"encoder": x.name, "kept": x is kept, **scores} for x, scores in contest.scores.items()]
        return kept, control, {"kept": kept.kind, "whitened": kept.whitened, "images": contest.images, "scores": tried}

    def _variants(self, candidate: Candidate) -> list[Candidate]:
        whitened = self.scorer.whitened(candidate) if self.whiten else None
        return [whitened, candidate] if whitened else [candidate]

    def _record(self, fitting: FeatureTable, has_control: bool) -> None:
        """What the encoders must know wherever they are copied to."""
        folder = self.folder
        if self.recipe.data.align_domains:
            means = domain_means(fitting.vectors, fitting.domains)
            write_extras(folder.encoder, domain_means={name: x for name, x in means.items() if name != NO_DOMAIN})
        inherited = trained_labels_of(self.recipe.starts())
        known = np.concatenate([self.scorer.own_labels, trained_labels_of(self.recipe.sources_of_weights())])
        places = {folder.encoder: known, folder.start: inherited} | ({folder.control: inherited} if has_control else {})
        for place, digests in places.items():
            if len(digests):  # By the digests of their pixels, a copy that was saved again without loss is known too.
                write_trained_labels(place, np.concatenate([digests, fitting.pixel_digests[among(digests, fitting)]]))
