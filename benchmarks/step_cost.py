"""What constraints add to a whole training step: views, forward and backward passes, and the optimiser."""

import argparse
from functools import partial

import torch
from measuring import alternate, table

from ssltk import Batch, hardware
from ssltk.contracts.context import Names
from ssltk.recipe.reading import find_recipe, parse_overrides, read_recipe
from ssltk.recipe.resolved import Recipe
from ssltk.training.assembly import assemble
from ssltk.training.placement import place
from ssltk.training.precision import DTYPES, accelerating
from ssltk.training.rehearsal import made_up_batch, rehearse
from ssltk.training.trainer import Trainer


def step(trainer: Trainer, batch: Batch) -> float:
    return trainer.step(batch)["loss"].item()  # Reading the loss waits for a GPU.


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipes", nargs="*", default=["imagenet_places/rotnet", "imagenet_places/rotnet_mi"])
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument("--precision", default="auto")
    parser.add_argument("--rounds", type=int, default=5)
    arguments, jobs = parser.parse_args(), {}
    hardware.use_cores(None)
    with accelerating(arguments.precision) as (accelerator, precision):
        for name in arguments.recipes:
            recipe = Recipe(read_recipe(find_recipe(name)).changed(parse_overrides(arguments.set), None))
            method = assemble(recipe, Names(("a", "b"), ("one", "other")))
            canvas, device = recipe.data.canvas or method.context.size, accelerator.device
            place(method, device, DTYPES[precision])
            rehearse(method, canvas, device)
            trainer = Trainer(method, recipe, accelerator, 1000, compiled=recipe.train.compile is True)
            jobs[name] = partial(step, trainer, made_up_batch(recipe.train.batch_size, canvas, 2).to(device))
        seconds = alternate(jobs, arguments.rounds, warm_up=2)
    first = seconds[arguments.recipes[0]]
    rows = [[name, f"{value:.3f}", f"{value / first:.3f}"] for name, value in seconds.items()]
    print(table(["recipe", f"seconds a step, {precision}, {torch.get_num_threads()} threads", "ratio"], rows))


if __name__ == "__main__":
    main()
