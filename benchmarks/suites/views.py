"""From images to BYOL's two views, with no model."""

import os
from collections.abc import Iterator
from dataclasses import replace

from contestants.job import Job
from suites.setting import Section, Setting
from suites.starting import contestants, take_turns


def measure(setting: Setting) -> Iterator[Section]:
    inputs, on_cpu = setting.inputs, setting.device == "cpu"
    small = Job(task="views", device=setting.device, shards=inputs.small, log_every=setting.amount(10, 50, 1))
    small = replace(small, steps=small.log_every * setting.amount(5, 5, 2), batch_size=setting.amount(128, 128, 4))
    large = replace(small, recipe="imagenette/byol", size=224, shards=inputs.large)
    cases = {
        "Augmentation alone, 32 px": replace(small, arrays=inputs.arrays(inputs.small)),
        "PNG shards to views, 32 px": small,
        "Full-size JPEG shards to views, 224 px": replace(large, steps=min(small.steps, 6), log_every=1)
        if on_cpu
        else large,
    }
    cores = sorted(os.sched_getaffinity(0))[:1] if on_cpu else ()
    for title, job in cases.items():
        rows, readings = take_turns(dict.fromkeys(contestants(setting.peers), job), setting.rounds, cores)
        rows = {name: {key: row[key] for key in ("images/s", "ssltk's ratio")} for name, row in rows.items()}
        yield Section(f"{title}, on one core" if on_cpu else title, rows, details=readings)
