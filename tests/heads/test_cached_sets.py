"""What ssltk.testing's default trial does not reach: images that come again, queues, and multi-crop."""

from dataclasses import replace

import pytest
import torch

from ssltk.contracts.synthetic import synthetic_batch
from ssltk.hardware import distributed
from ssltk.testing.processes import in_two_processes
from ssltk.testing.trial import CPU, IMAGES, SIZE, TinyEncoder, Trial, narrow_head, registry_with

REGISTRY = registry_with("encoder", TinyEncoder)
MULTI_CROP = {"each": {"local": {"size": 16, "count": 2}}}
TRIALS = [
    Trial(REGISTRY, {"head": narrow_head(REGISTRY, "nnclr") | {"queue": 40}, "constraints": {"distill": {}}}),
    Trial(REGISTRY, {"head": narrow_head(REGISTRY, "swav") | {"queue": 40, "queue_start": 0.7}, "views": MULTI_CROP}),
    Trial(REGISTRY, {"head": narrow_head(REGISTRY, "simclr"), "views": MULTI_CROP}),
]


def losses(device=CPU):
    """Of seven steps of each trial, on a set of 24 images."""
    images, found = replace(synthetic_batch(24, SIZE, 2, 3), indices=torch.arange(24)), []
    own = distributed.own_rows(IMAGES // distributed.processes())
    for trial in TRIALS:
        with replace(trial, device=device).trainer(steps=7, replay=device != CPU) as trainer:
            for term in trainer.objective.terms:
                term.criterion.prepare(images.take(rows).to(device) for rows in torch.arange(24).split(10))
            for step in range(7):
                rows = (torch.arange(IMAGES) + step * IMAGES) % 24
                found.append(trainer.step(images.take(rows[own]).to(device))["loss"].item())
    return torch.tensor(found)


@pytest.fixture(scope="module")
def plain():
    return losses()


def test_replayed_steps_give_the_losses_of_plain_ones(plain, card):
    torch.testing.assert_close(losses(torch.device("cuda")), plain, atol=1e-3, rtol=0)
    assert card.replays == 6 * len(TRIALS)


def test_two_processes_give_the_losses_of_one(plain):
    first, second = in_two_processes(losses)
    torch.testing.assert_close((first + second) / 2, plain, atol=1e-3, rtol=0)
