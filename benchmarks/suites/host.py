"""What a replayed step leaves to the host, and how long a run takes to reach its first step."""

import tempfile
from collections.abc import Iterator
from dataclasses import replace
from statistics import median

import torch

from contestants.job import Job
from measuring import alternate
from ssltk import Context
from ssltk.contracts.synthetic import synthetic_batch
from ssltk.contracts.views import on_device
from ssltk.recipe.reader import find_recipe, read_recipe
from ssltk.recipe.resolved import Recipe
from ssltk.training.accelerator import accelerating
from ssltk.training.assembly import assemble
from ssltk.training.replay import load
from ssltk.training.trainer import Trainer
from suites.setting import Section, Setting
from suites.starting import UNLAUNCHED, start


def measure(setting: Setting) -> Iterator[Section]:
    yield _host_part(setting)
    yield _first_step(setting)


def _host_part(setting: Setting) -> Section:
    """The draws, the schedule, and the copies into the recording's tensors."""
    torch.set_num_threads(1)
    recipe, batch = Recipe(read_recipe(find_recipe("cifar10/byol"))), synthetic_batch(512, 32, 0)
    with accelerating(setting.precision) as (accelerator, _):
        method = assemble(recipe, Context())
        method.place(accelerator.device, torch.float32)
        trainer = Trainer(method, recipe, accelerator, 10**6)
        fixed = on_device(trainer.host_part(batch), accelerator.device)
        jobs = {"cifar10/byol": lambda: load(fixed, trainer.host_part(batch))}
        seconds = alternate(jobs, setting.amount(200, 200, 2), warm_up=5)
    return Section("The host's part of a step, batch 512", {name: {"ms": 1000 * x} for name, x in seconds.items()})


def _first_step(setting: Setting) -> Section:
    """Everybody reads the same shards. ssltk decodes them all before it starts, unless it is told to stream."""
    job = Job(device=setting.device, precision=setting.precision, shards=setting.inputs.small, steps=1)
    cached = replace(job, arrays="cached")  # For ssltk, which reads no arrays, this only leaves the cache on.
    contestants = {
        "ssltk, cached": ("ssltk", cached),
        "ssltk, streamed": ("ssltk", job),
        "ssltk train, cached": (UNLAUNCHED, cached),
        "ssltk train, streamed": (UNLAUNCHED, job),
        "lightly, tuned": ("lightly, tuned", job),
    }
    seconds: dict[str, list[float]] = {label: [] for label in contestants}
    for _ in range(setting.rounds):
        for label, (name, own) in contestants.items():
            with tempfile.TemporaryDirectory() as folder:
                seconds[label].append(start(name, replace(own, output=f"{folder}/run")).seconds_to_file)
    rows = {label: {"seconds": median(values)} for label, values in seconds.items()}
    return Section("From the command to the end of the first step", rows, details=seconds)
