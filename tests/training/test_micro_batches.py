"""A step in micro-batches has the gradients of the whole batch."""

import copy
from itertools import pairwise

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import ssltk
from ssltk.registry import Registry
from ssltk.testing.processes import in_two_processes
from ssltk.testing.terms import fitting_trial
from ssltk.testing.trial import IMAGES, SUBJECT, TinyEncoder, Trial, advance, batch_at, narrow_head, registry_with
from ssltk.training.memory import smaller_sizes
from ssltk.training.micro_batches import in_micro_batches

REGISTRY = registry_with("encoder", TinyEncoder)
TERMS = [x for x in Registry().entries if x.kind in ("head", "constraint") and not x.third_party]


def gradient(method, size):
    objective, batch = method.objective, batch_at(0)
    views = method.views(batch, torch.Generator().manual_seed(0))
    objective.zero_grad()
    torch.manual_seed(0)
    with in_micro_batches(objective, size, IMAGES):
        loss = objective(views, batch.labels, batch.domains, torch.tensor(0.5)).loss
    loss.backward()
    return torch.cat([x.grad.flatten() for x in objective.parameters() if x.requires_grad])


def assert_same_gradient(method, size=IMAGES // 4):
    """No encoder may see more than a quarter of the rows that it saw."""
    rows = []
    hook = nn.modules.module.register_module_forward_pre_hook(
        lambda module, inputs: rows.append(len(inputs[0])) if isinstance(module, nn.GroupNorm) else None
    )
    with hook:
        whole, most = gradient(method, None), max(rows)
        rows.clear()
        assert (gradient(method, size) - whole).norm() < 1e-5 * whole.norm()
    assert max(rows) == most * size // IMAGES


@pytest.mark.parametrize("entry", TERMS, ids=lambda entry: f"{entry.kind}-{entry.name}")
def test_each_shipped_term_has_the_whole_batchs_gradient(entry):
    changes = {"head": narrow_head(REGISTRY, entry.name if entry.kind == "head" else "byol")}
    if entry.kind == "constraint":
        changes["constraints"] = {entry.name: {}}
    assert_same_gradient(fitting_trial(REGISTRY, changes).rehearsed())


class Stranger(ssltk.Head):
    """It calls the encoder itself, and its blocks mix images, draw, and work in place."""

    def __init__(self, context):
        super().__init__()
        block = nn.Sequential(nn.ELU(inplace=True), nn.Linear(12, 12), nn.BatchNorm1d(12), nn.Dropout())
        self.blocks, self.calls = nn.Sequential(nn.Linear(12, 12), block, copy.deepcopy(block)), 0

    def forward(self, step):
        self.calls += 1
        flipped = step.encoder(pixels=step.views["x1"].pixels.flip(3))["features"]
        unforeseen = step.features("x1", "stage1").square().mean() if self.calls > 1 else 0
        return (self.blocks(step.features("x1")) @ flipped.T).logsumexp(1).mean() + unforeseen


def test_a_strangers_head_has_it_too_in_uneven_parts():
    assert_same_gradient(Trial(registry_with("head", Stranger), {"head": {"name": SUBJECT}}).rehearsed(), 6)


class Noisy(TinyEncoder):
    def __init__(self, context):
        super().__init__(context)
        self.stages[0].extend([nn.BatchNorm2d(8), nn.Dropout()])


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_batch_norm_and_dropout_act_as_on_each_micro_batch_alone_with_all_of_an_images_views(card, device):
    objective = Trial(registry_with("encoder", Noisy), {"encoder": {"name": SUBJECT}}).rehearsed().objective.to(device)
    split, by_hand = objective.encoder, copy.deepcopy(objective.encoder)
    pixels = torch.rand(2, 6, 3, 8, 8, device=device)
    torch.manual_seed(0)
    with in_micro_batches(objective, 3, 6):
        split(pixels.flatten(0, 1))["features"].square().sum().backward()
    torch.manual_seed(0)
    for part in pixels.chunk(2, dim=1):
        by_hand(part.flatten(0, 1))["features"].square().sum().backward()
    torch.testing.assert_close(split.state_dict(), by_hand.state_dict())
    torch.testing.assert_close(*([x.grad for x in encoder.parameters()] for encoder in (split, by_hand)))


def test_two_processes_in_micro_batches_give_the_losses_of_one_without():
    trial = Trial(REGISTRY, {"head": narrow_head(REGISTRY, "simclr")})

    def losses(**options):
        with trial.trainer(**options) as trainer:
            return torch.stack([readings["loss"] for readings in advance(trainer, 3)])

    first, second = in_two_processes(lambda: losses(micro_batches={1.0: 2}))
    torch.testing.assert_close((first + second) / 2, losses())


@given(st.integers(1, 5000))
def test_the_sizes_to_try_fall_from_the_batch_to_one_by_at_most_half(images):
    sizes = smaller_sizes(images)
    assert (sizes[0], sizes[-1]) == (images, 1) and len(sizes) < 30
    assert all(larger / 2 <= smaller < larger for larger, smaller in pairwise(sizes))
