"""BYOL's whole training step, beside the bare model's passes. Also the time to the first step, and peak memory."""

from collections.abc import Iterator
from dataclasses import replace

from contestants.job import Job
from suites.setting import Section, Setting
from suites.starting import DOCUMENTED, VARIANTS, contestants, take_turns

VIT = {"model": "vit_tiny_patch16_224", "model_args": {"img_size": 32, "patch_size": 4}}


def measure(setting: Setting) -> Iterator[Section]:
    inputs, on_gpu, best = setting.inputs, setting.device == "cuda", setting.precision
    resnet = Job(device=setting.device, precision=best, shards=inputs.small, arrays=inputs.arrays(inputs.small))
    # A GPU runs ahead of its log, so its lines are far apart: 390 steps are a CIFAR-10 epoch.
    resnet = replace(resnet, batch_size=setting.amount(128, 128, 4), log_every=setting.amount(1, 130, 1))
    resnet = replace(resnet, steps=resnet.log_every * setting.amount(4, 4, 2))
    cases = {} if on_gpu else {"ResNet-18 at 32 px, fp32": replace(resnet, precision="fp32")}
    cases |= {f"ResNet-18 at 32 px, {best}": resnet, f"ViT-Tiny/4 at 32 px, {best}": replace(resnet, **VIT)}
    if on_gpu:
        large = replace(resnet, recipe="imagenette/byol", model="resnet50", size=224, shards=inputs.large, arrays="")
        every = setting.amount(0, 32, 1)
        cases[f"ResNet-50 at 224 px from shards, {best}"] = replace(large, log_every=every, steps=4 * every)
    measured = set()
    for title, job in cases.items():
        # As documented, a peer trains in fp32 whatever the others do, so once for each model is enough.
        names = [name for name in contestants(setting.peers) if name not in DOCUMENTED or job.model not in measured]
        if on_gpu:
            names += VARIANTS
        measured.add(job.model)
        rows, readings = take_turns(dict.fromkeys([*names, "bare model"], job), setting.rounds)
        peer = max(row["images/s"] for name, row in rows.items() if name.startswith(tuple(setting.peers)))
        for row in rows.values():
            row["times the fastest peer"] = row["images/s"] / peer
        if job.log_every > 1:
            rows = {
                name: {key.replace("first step", f"step {job.log_every}"): x for key, x in row.items()}
                for name, row in rows.items()
            }
        yield Section(f"Training step, {title}, batch {job.batch_size}", rows, details=readings)
