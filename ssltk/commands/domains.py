"""`data.align_domains` in the commands: which mean each image loses."""

from torch import Tensor

from ssltk import console
from ssltk.commands.features import Embedded
from ssltk.commands.opening import Model
from ssltk.errors import OptionError
from ssltk.evaluation.alignment import NO_DOMAIN, Means, aligned, domain_means, notes_on_means


def stored_means(model: Model, layer: str = "features") -> Means:
    """The export's means, if the command aligns. They are those of the layer "features"."""
    wanted = model.recipe.data.align_domains and layer == "features"
    return model.encoder.extras.get("domain_means", {}) if wanted else {}


def align(model: Model, found: Embedded, known: Means) -> Means:
    """Align `found` in place, if the recipe says so, and return the `known` means with those that were new."""
    if not model.recipe.data.align_domains:
        return {}
    domains = found.domains
    if not any(domains) and not known and not model.encoder.extras.get("domain_means"):
        problem = "these images have no domains, so there are no means to subtract."
        raise OptionError("data.align_domains", f'{problem} If their folders are domains, set data.layout="domain".')
    means = domain_means(found.vectors, domains, known)
    found.vectors = aligned(found.vectors, domains, means)
    present = sorted({domain or NO_DOMAIN for domain in domains})
    old = [name or "the images with no domain" for name in present if name in known]
    new = [name or "the images with no domain" for name in present if name not in known]
    parts = [f"{_listed(names)} by {how}" for names, how in ((old, "known means"), (new, "their own mean")) if names]
    console.say("aligned", "; ".join(parts))
    for note in notes_on_means(domains, known):
        console.say("note", note)
    return means


def less_nearest_mean(units: Tensor, means: Tensor) -> Tensor:
    """Align unit vectors [images, dim] whose domains are unknown, by the nearest of `means` [domains, dim]."""
    return units - means[(2 * units @ means.T - means.square().sum(1)).argmax(1)]


def _listed(names: list[str]) -> str:
    return ", ".join(names) if len(names) <= 6 else f"{len(names):,} domains"
