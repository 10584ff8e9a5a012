"""What a run on several GPUs does differently, as far as one stand-in and two CPU processes can show it."""

import pytest
import torch
from accelerate import Accelerator, DistributedType
from torch import nn

from ssltk.testing.gpu.card import CUDA
from ssltk.testing.processes import in_two_processes
from ssltk.testing.trial import TinyEncoder, Trial, advance, batch_at, registry_with

REGISTRY = registry_with("encoder", TinyEncoder)


@pytest.mark.parametrize("synchronised", [True, False])
def test_batch_norm_is_synchronised_unless_the_recipe_says_otherwise(card, monkeypatch, synchronised):
    monkeypatch.setattr(Accelerator, "num_processes", 2)
    monkeypatch.setattr("ssltk.training.accelerator.gather_object", lambda names: names)
    with Trial(REGISTRY, {"train": {"sync_batch_norm": synchronised}}, device=CUDA).trainer() as trainer:
        assert any(isinstance(x, nn.SyncBatchNorm) for x in trainer.objective.modules()) == synchronised


def test_one_process_of_a_launcher_is_not_wrapped_in_ddp(card, monkeypatch):
    monkeypatch.setattr(Accelerator, "distributed_type", DistributedType.MULTI_GPU)
    with Trial(REGISTRY, {}, device=CUDA).trainer(replay=True) as trainer:
        assert trainer.model is trainer.objective


def test_processes_share_a_teachers_pass_and_do_not_send_its_targets_at_each_step():
    def seen_and_sent():
        with Trial(REGISTRY, {"constraints": {"distill": {}}}).trainer() as trainer:
            distill, seen = trainer.objective.terms[1].criterion, []
            distill.teacher.register_forward_pre_hook(lambda _, inputs: seen.append(len(inputs[0])))
            distill.prepare([batch_at(step) for step in range(4)])
            share = sum(seen) / len(distill.targets)
            distill.targets.fill_(torch.distributed.get_rank())
            advance(trainer, 2)
            return share, distill.targets.mean().item()

    assert in_two_processes(seen_and_sent) == [(0.5, 0), (0.5, 1)]
