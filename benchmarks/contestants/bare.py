"""The encoder's share of a BYOL step and nothing else: two passes with gradients and two without, on fixed pixels."""

import torch

from contestants import plain_torch
from contestants.job import Job, Log, serve
from measuring import use_cores


def train(job: Job) -> None:
    use_cores()  # With ssltk's allocator settings, so that nothing flatters the ratio.
    encoder, log = plain_torch.encoder(job).to(job.device, memory_format=torch.channels_last), Log(job)
    pixels = torch.randn(job.batch_size, 3, job.size, job.size).to(job.device, memory_format=torch.channels_last)
    while log.progress < 1:
        with plain_torch.autocast(job):
            loss = encoder(pixels).mean() + encoder(pixels).mean()
            with torch.no_grad():
                encoder(pixels), encoder(pixels)
        loss.backward()
        encoder.zero_grad()
        log.step(loss.detach())


if __name__ == "__main__":
    serve(train=train)
