"""What each constraint adds to a whole training step: views, forward and backward passes, and the optimiser."""

from collections.abc import Iterator
from functools import partial

from measuring import alternate, use_cores
from ssltk import Batch, Context
from ssltk.contracts.context import Names
from ssltk.contracts.synthetic import synthetic_batch
from ssltk.hardware.precision import DTYPES
from ssltk.recipe.reader import find_recipe, parse_overrides, read_recipe
from ssltk.recipe.resolved import Recipe
from ssltk.training.accelerator import accelerating
from ssltk.training.assembly import assemble
from ssltk.training.rehearsal import rehearse
from ssltk.training.trainer import Trainer
from suites.setting import Section, Setting

THIRD_VIEW = "views.rotated=true"
PRELAX = ("r2s", "r3s", "augmentation_pl", "rotation_pl")
VARIANTS = {
    "BYOL": [],
    **{
        f"+ {x}": [f"constraints.{x}={{}}"]
        for x in ("r2s", "augmentation_pl", "domain_adversary", "mutual_information")
    },
    **{f"+ {x}": [f"constraints.{x}={{}}", THIRD_VIEW] for x in ("r3s", "rotation_pl")},
    "Prelax-all": [*(f"constraints.{x}={{}}" for x in PRELAX), THIRD_VIEW, "head.pairs=[['x2', 'x1']]"],
}


def _steps(trainer: Trainer, batch: Batch, count: int) -> float:
    return [trainer.step(batch)["loss"] for _ in range(count)][-1].item()  # Reading the loss waits for a GPU.


def measure(setting: Setting) -> Iterator[Section]:
    use_cores()
    jobs, size, count = {}, setting.amount(64, 128, 4), setting.amount(1, 20, 1)
    with accelerating(setting.precision) as (accelerator, precision):
        for name, overrides in VARIANTS.items():
            recipe = Recipe(read_recipe(find_recipe("cifar10/byol")).changed(parse_overrides(overrides), None))
            method, device = assemble(recipe, Context(Names(("a", "b"), ("one", "other")))), accelerator.device
            method.place(device, DTYPES[precision])
            rehearse(method, 32, device)
            trainer = Trainer(method, recipe, accelerator, 10**6, replay=device.type == "cuda")
            jobs[name] = partial(_steps, trainer, synthetic_batch(size, 32, 2).to(device), count)
        seconds = alternate(jobs, setting.amount(2, 2, 1) * setting.rounds)
    rows = {name: {"ratio to BYOL": x / seconds["BYOL"], "seconds a step": x / count} for name, x in seconds.items()}
    yield Section(f"Constraints on cifar10/byol, {precision}, batch {size}", rows)
