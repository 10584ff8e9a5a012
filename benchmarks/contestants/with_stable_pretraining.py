"""BYOL as stable-pretraining's documentation builds it: a Module, a Lightning Trainer and a Manager."""

from collections.abc import Callable, Iterator
from functools import partial

import lightning
import stable_pretraining as spt
import torch
from stable_pretraining.data import gpu_transforms as batched
from stable_pretraining.data import transforms as single
from stable_pretraining.forward import byol
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torch import nn

from contestants import plain_torch
from contestants.job import Job, Log, serve

JITTER = {"brightness": 0.4, "contrast": 0.4, "saturation": 0.2, "hue": 0.1, "p": 0.8}
NORMALISATION = {"mean": IMAGENET_DEFAULT_MEAN, "std": IMAGENET_DEFAULT_STD}
BLUR_AND_SOLARIZE = ((1.0, 0.0), (0.1, 0.2))
PRECISIONS = {"fp32": "32-true", "bf16": "bf16-mixed", "fp16": "16-mixed"}


def transforms(job: Job) -> tuple[Callable, nn.Module | None]:
    """One for each image and, when tuned, one for the whole batch on its device, which is built on kornia."""
    scale, square = (job.min_scale, 1.0), (job.size, job.size)
    if not job.tuned:
        chains = [
            single.Compose(
                single.RandomResizedCrop(square, scale=scale),
                single.RandomHorizontalFlip(0.5),
                single.ColorJitter(**JITTER),
                single.RandomGrayscale(0.2),
                *[single.PILGaussianBlur(p=blur)] * job.blurs,
                *[single.RandomSolarize(128, p=solarize)] * bool(solarize),
                single.ToImage(**NORMALISATION),
            )
            for blur, solarize in BLUR_AND_SOLARIZE
        ]
        return partial(_apply, single.MultiViewTransform(chains)), None
    chains = [
        batched.GPUCompose(
            [
                batched.GPURandomResizedCrop(job.size, scale=scale),
                batched.GPURandomHorizontalFlip(p=0.5),
                batched.GPUColorJitter(**JITTER),
                batched.GPURandomGrayscale(p=0.2),
                *[batched.GPUGaussianBlur(kernel_size=23, sigma=(0.1, 2.0), p=blur)] * job.blurs,
                *[batched.GPURandomSolarize(thresholds=0.0, additions=0.0, p=solarize)] * bool(solarize),
                batched.GPUNormalize(**NORMALISATION),
            ]
        )
        for blur, solarize in BLUR_AND_SOLARIZE
    ]
    resize = [single.Resize((job.size * 8 // 7,) * 2)] * job.blurs
    return partial(_apply, single.Compose(*resize, single.ToImage())), batched.MultiView(chains)


def _apply(transform: Callable, image: object) -> dict:
    return transform({"image": image, "label": 0})  # Its batched views need one.


def views(job: Job) -> Iterator[list[torch.Tensor]]:
    for_each, for_batch = transforms(job)
    move = batched.ToDevice(job.device)
    for batch in map(move, plain_torch.loader(job, for_each)):
        yield [view["image"] for view in (for_batch.to(job.device)(batch) if for_batch else batch)["views"]]


class Watch(lightning.Callback):
    def __init__(self, log: Log) -> None:
        self.log_of_job = log

    def on_train_batch_end(self, trainer: lightning.Trainer, module: spt.Module, outputs: dict, *_: object) -> None:
        self.log_of_job.step(outputs["loss"].detach())
        trainer.should_stop = self.log_of_job.progress >= 1


def _head(inputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, 1024), nn.BatchNorm1d(1024), nn.ReLU(inplace=True), nn.Linear(1024, 256))


def train(job: Job) -> None:
    spt.set(cache_dir=job.output)
    if job.tuned:
        spt.make_it_fast()
    encoder, log = plain_torch.encoder(job).to(memory_format=plain_torch.layout(job)), Log(job)
    with_teacher = partial(spt.TeacherStudentWrapper, base_ema_coefficient=job.momentum, final_ema_coefficient=1.0)
    module = spt.Module(
        forward=byol,
        backbone=with_teacher(encoder),
        projector=with_teacher(_head(encoder.num_features)),
        predictor=_head(256),
        byol_loss=spt.losses.BYOLLoss(),
        optim={  # Its loss is 2 - 2 cos where lightly's is -cos, so the same updates need half the rate.
            "optimizer": {"type": "SGD", "lr": job.lr / 2, "momentum": 0.9, "weight_decay": 1e-3},
            "scheduler": partial(torch.optim.lr_scheduler.LambdaLR, lr_lambda=lambda step: log.cosine()),
            "interval": "step",
        },
    )
    for_each, for_batch = transforms(job)
    data = spt.data.DataModule(train=plain_torch.loader(job, for_each))
    data.gpu_transform = for_batch
    trainer = lightning.Trainer(
        accelerator=job.device,
        devices=1,
        precision=PRECISIONS[job.precision],
        max_epochs=1,
        callbacks=[Watch(log)],
        enable_checkpointing=False,
        default_root_dir=job.output,
    )
    spt.Manager(trainer=trainer, module=module, data=data, seed=job.seed)()
    plain_torch.save(encoder, job)


if __name__ == "__main__":
    serve(train, views)
