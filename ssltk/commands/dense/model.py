"""The model of a command that says where: it must take frames of any shape."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

from ssltk import console
from ssltk.commands.settings import Settings
from ssltk.data.sources import Source
from ssltk.data.units import check_units
from ssltk.data.unreadable import Skipped
from ssltk.errors import UserError
from ssltk.inference.model import Model

LARGE = 448
"""A download is built for this side, which all usual patches divide, so that its positions keep their detail."""


def dense_model(settings: Settings, source: Source) -> Model:
    bands = settings.bands_for(source)
    check_units(bands, source)
    if isinstance(settings.card.name, str) and not settings.card.folder and not settings.size:
        with suppress(UserError):  # It takes one size only.
            return settings.load(bands, (LARGE, LARGE))
    return settings.load(bands, any_size=True)


@contextmanager
def skipping(settings: Settings) -> Iterator[Skipped]:
    """Afterwards, say what could not be read."""
    skipped = Skipped(settings.data.max_skipped)
    yield skipped
    for name, reason in skipped.reasons.items():
        console.say("skipped", f"{name} ({reason})")
