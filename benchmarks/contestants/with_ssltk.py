"""ssltk's feed and view generator alone. Its training is timed through the launcher, and needs nothing here."""

from collections.abc import Iterator
from itertools import count

import torch

from contestants.job import Job, serve
from measuring import use_cores
from ssltk import Context
from ssltk.data import feeds
from ssltk.data.sources import open_source
from ssltk.data.unreadable import Skipped
from ssltk.recipe.reader import find_recipe, parse_overrides, read_recipe
from ssltk.recipe.resolved import Recipe
from ssltk.training.assembly import assemble


def views(job: Job) -> Iterator[list[torch.Tensor]]:
    """Normalised too, as the peers' are, though in a run the encoder does that."""
    use_cores()
    changes = {"data.cache": bool(job.arrays), "train.steps": job.steps}
    recipe = Recipe(read_recipe(find_recipe(job.recipe)).changed(parse_overrides(changes), None))
    source, device = open_source(job.shards), torch.device(job.device)
    method, canvas = assemble(recipe, Context(source)), feeds.choose_canvas(source, recipe.data, job.size)
    feed = feeds.open_feed(source, recipe.data, recipe.train, canvas, device, Skipped())
    encoder = method.objective.encoder.to(device)
    for seed, batch in zip(count(), feed.batches(job.batch_size, 0)):
        made = method.views(batch.to(device), torch.Generator().manual_seed(seed))
        yield [(view.pixels - encoder.mean).div_(encoder.deviation) for view in made.values()]


if __name__ == "__main__":
    serve(views=views)
