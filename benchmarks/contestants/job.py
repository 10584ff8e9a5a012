"""What a contestant is asked to do, and how it reports back."""

import json
import math
import sys
import time
from collections.abc import Callable, Iterable
from contextlib import closing
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path


@dataclass(frozen=True)
class Job:
    """BYOL as recipes/cifar10/byol.toml has it, which is lightly's CIFAR-10 benchmark."""

    task: str = "train"
    """Or "views", which stops short of the model."""
    recipe: str = "cifar10/byol"
    """ssltk's. The peers are told the same through the other fields."""
    output: str = ""
    shards: str = ""
    arrays: str = ""
    """The same images already decoded, as torchvision keeps CIFAR-10. A peer reads these if they are given."""
    contrastive: bool = False
    """SimCLR's loss in place of BYOL's, which only lightly is asked for."""
    tuned: bool = False
    device: str = "cpu"
    precision: str = "fp32"
    model: str = "ssltk_resnet18_small"
    model_args: dict = field(default_factory=dict)
    size: int = 32
    batch_size: int = 128
    lr: float = 0.06
    momentum: float = 0.99
    min_scale: float = 0.08
    seed: int = 0
    steps: int = 0
    seconds: float = 0
    """A budget in place of `steps`. It counts from `launched`, and the schedules end with it."""
    launched: float = 0
    log_every: int = 1

    @property
    def blurs(self) -> bool:
        return self.size >= 128


class Log:
    """Writes the pace in the form of ssltk's metrics.jsonl, and knows how much of the job is done."""

    def __init__(self, job: Job) -> None:
        self.job, self.steps, self.since = job, 0, time.perf_counter()
        self.first_step = math.inf

    @property
    def progress(self) -> float:
        if self.job.steps:
            return self.steps / self.job.steps
        elapsed, budget = time.time() - self.first_step, self.job.launched + self.job.seconds - self.first_step
        return min(elapsed / budget if budget > 0 else 1, 1) if self.steps else 0

    def cosine(self) -> float:
        return (1 + math.cos(math.pi * self.progress)) / 2

    def step(self, result: object = 0.0) -> None:
        """`result` is a number that the step computed. Reading it waits for a GPU."""
        self.steps, self.first_step = self.steps + 1, min(self.first_step, time.time())
        if self.steps % self.job.log_every == 0:
            line = {"step": self.steps, "loss": float(result)}
            line["images_per_second"] = self.job.log_every * self.job.batch_size / (time.perf_counter() - self.since)
            with Path(self.job.output, "metrics.jsonl").open("a") as stream:
                print(json.dumps(line), file=stream)
            self.since = time.perf_counter()


def serve(train: Callable[[Job], None] | None = None, views: Callable[[Job], Iterable] | None = None) -> None:
    """Do the job that the command line gives."""
    job = Job(**json.loads(sys.argv[1]))
    if job.task == "train":
        return train(job)
    log = Log(job)
    with closing(views(job)) as batches:
        for batch in islice(batches, job.steps):
            log.step(batch[-1][0, 0, 0, 0])
    return None
