"""BYOL and SimCLR from lightly's parts, in the plain PyTorch loop that its documentation gives."""

import copy
from collections.abc import Iterator

import torch
from lightly.loss import NegativeCosineSimilarity, NTXentLoss
from lightly.models.modules import BYOLPredictionHead, BYOLProjectionHead, SimCLRProjectionHead
from lightly.models.utils import deactivate_requires_grad, update_momentum
from lightly.transforms.byol_transform import BYOLTransform, BYOLView1Transform, BYOLView2Transform
from torch import Tensor, nn

from contestants import plain_torch
from contestants.job import Job, Log, serve


def views(job: Job) -> Iterator[list[torch.Tensor]]:
    options = {"input_size": job.size, "min_scale": job.min_scale} | ({} if job.blurs else {"gaussian_blur": 0.0})
    for batch in plain_torch.loader(job, BYOLTransform(BYOLView1Transform(**options), BYOLView2Transform(**options))):
        yield [view.to(job.device, memory_format=plain_torch.layout(job), non_blocking=True) for view in batch]


class Byol(nn.Module):
    def __init__(self, encoder: nn.Module, momentum: float) -> None:
        super().__init__()
        self.online = nn.Sequential(encoder, BYOLProjectionHead(encoder.num_features, 1024, 256))
        self.predictor, self.target = BYOLPredictionHead(256, 1024, 256), copy.deepcopy(self.online)
        self.criterion, self.momentum = NegativeCosineSimilarity(), momentum
        deactivate_requires_grad(self.target)

    def forward(self, one: Tensor, other: Tensor, decay: float) -> Tensor:
        update_momentum(self.online, self.target, 1 - (1 - self.momentum) * decay)
        pairs = (one, other), (other, one)
        return sum(self.criterion(self.predictor(self.online(x)), self.target(y)) for x, y in pairs) / 2


class SimClr(nn.Module):
    def __init__(self, encoder: nn.Module) -> None:
        super().__init__()
        self.online = nn.Sequential(encoder, SimCLRProjectionHead(encoder.num_features, 512, 128))
        self.criterion = NTXentLoss(temperature=0.2)

    def forward(self, one: Tensor, other: Tensor, decay: float) -> Tensor:
        return self.criterion(self.online(one), self.online(other))


def train(job: Job) -> None:
    encoder, log = plain_torch.encoder(job), Log(job)
    model = SimClr(encoder) if job.contrastive else Byol(encoder, job.momentum)
    model.to(job.device, memory_format=plain_torch.layout(job))
    optimizer = torch.optim.SGD(model.parameters(), job.lr, momentum=0.9, weight_decay=5e-4, fused=job.tuned or None)
    scaler = torch.amp.GradScaler(job.device, enabled=job.precision == "fp16")
    for one, other in views(job):
        optimizer.param_groups[0]["lr"] = job.lr * log.cosine()
        with plain_torch.autocast(job):
            loss = model(one, other, log.cosine())
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        log.step(loss.detach())
        if log.progress >= 1:
            break
    plain_torch.save(encoder, job)


if __name__ == "__main__":
    serve(train, views)
