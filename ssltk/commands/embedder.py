"""A command's model at work: on its threads, with the cache, and saying what it reads and aligns."""

from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from itertools import count

from ssltk import console
from ssltk.commands.settings import Settings
from ssltk.data.records import Record
from ssltk.data.sources import Source
from ssltk.data.units import check_units
from ssltk.data.unreadable import Skipped
from ssltk.errors import OptionError, UserError
from ssltk.hardware.cores import using_cores
from ssltk.inference.cache import Cache
from ssltk.inference.domains import NO_DOMAIN, Means, aligned_table, domain_means, notes_on_means
from ssltk.inference.features import FeatureTable, extract
from ssltk.inference.forward import Tap
from ssltk.inference.model import Model


@contextmanager
def embedding(
    settings: Settings, source: Source | None, tap: Tap, frame: tuple[int, int] | None = None
) -> Iterator["Embedder"]:
    """A command does all its work inside. `source` decides the bands of a model that recorded none."""
    with using_cores(settings.train.threads), closing(Cache()) as cache:
        model = settings.load(settings.bands_for(source) if source else None, frame)
        with settings.merged.locating():
            tap.example(model)  # Refuses a layer that the model lacks.
        yield Embedder(settings, model, tap, cache)


@dataclass(frozen=True)
class Embedder:
    settings: Settings
    model: Model
    tap: Tap
    cache: Cache

    def embed_source(self, source: Source, label: str = "source", most_unlabelled: int | None = None) -> FeatureTable:
        """Say what the source holds, and what could not be read. Every image with a label is embedded."""
        check_units(self.model.bands, source)
        # Labels are not looked for in a source that is only embedded, so their absence is no news.
        console.say(label, str(source).replace(", no labels", "", 1) if most_unlabelled is None else str(source))
        records: Iterable[Record] = source.records()
        total = source.length
        if most_unlabelled is not None and (total is None or total > most_unlabelled):
            passed = count()
            records, total = (x for x in records if x.is_annotated or next(passed) < most_unlabelled), None
        skipped = Skipped(self.settings.data.max_skipped)
        found = self.embed(records, total, skipped)
        for name, reason in skipped.reasons.items():
            console.say("skipped", f"{name} ({reason})")
        counts = f"{found.reused:,} reused, " * bool(found.reused) + f"{len(found) - found.reused:,} computed"
        console.say("features", f"{counts}, in {self.model.precision} on {self.model.device}")
        return found

    def embed(self, records: Iterable[Record], total: int | None, skipped: Skipped) -> FeatureTable:
        output = self.model, self.tap
        return extract([output], records, skipped, self.cache, total=total)[output]

    @property
    def stored_means(self) -> Means:
        """The export's means, if the command aligns. They are those of the layer "features"."""
        wanted = self.settings.data.align_domains and self.tap == Tap()
        return self.settings.card.domain_means if wanted else {}

    def align(self, found: FeatureTable, known: Means) -> tuple[FeatureTable, Means]:
        """If the settings say so. The `known` means come back with those that were new."""
        if not self.settings.data.align_domains:
            return found, {}
        self.check_domains(found, known)
        domains = found.domains
        means = domain_means(found.vectors, domains, known)
        present = sorted({domain or NO_DOMAIN for domain in domains})
        old, new = ([name for name in present if (name in known) == was_known] for was_known in (True, False))
        ways = (old, "known means"), (new, "their own mean")
        console.say("aligned", "; ".join(f"{_listed(names)} by {how}" for names, how in ways if names))
        for note in notes_on_means(domains, known):
            console.say("note", note)
        return aligned_table(found, means), means

    def check_domains(self, found: FeatureTable, known: Means) -> None:
        if not any(found.domains) and not known and not self.settings.card.domain_means:
            problem = "these images have no domains, so there are no means to subtract."
            fix = 'If their folders are domains, set data.layout="domain".'
            raise OptionError("data.align_domains", f"{problem} {fix}")


def check_finite(found: FeatureTable) -> None:
    broken = found.vectors.flatten(1).sum(1).isfinite().logical_not().nonzero()
    if len(broken):
        example = found.records[int(broken[0])].name
        raise UserError(f"the model gives NaN or infinite features, as for {example}. Use another model.")


def _listed(domains: list[str]) -> str:
    names = [name or "the images with no domain" for name in domains]
    return ", ".join(names) if len(names) <= 6 else f"{len(names):,} domains"
