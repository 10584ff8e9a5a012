"""Runs on a stand-in card that is too small for them."""

import re
from pathlib import Path

import pytest
import torch
from collection import metrics_of

from ssltk import UserError
from ssltk.inference.neighbours import nearest
from ssltk.testing import stand_in_gpu
from ssltk.testing.gpu.card import CUDA
from ssltk.testing.trial import IMAGES, TinyEncoder, Trial, advance, registry_with
from ssltk.training import memory
from ssltk.training.trainer import Trainer

CHANGES = {"views": {"size": 64, "count": 1, "augmentations": {"flip": {}}}, "head": {"name": "supervised"}}
TRIAL = Trial(registry_with("encoder", TinyEncoder), CHANGES | {"schedule": {"resolution": [0.25, 1.0]}}, device=CUDA)
VIT = ["encoder.model=test_vit", "encoder.args={patch_size = 2, depth = 2}", "views.augmentations={flip = {}}"]


def losses(readings):
    return [float(x["loss"]) for x in readings]


@pytest.fixture(scope="module")
def whole():
    """The losses of plain steps, and the memory that they need."""
    with stand_in_gpu() as card, TRIAL.trainer(2) as trainer:
        return losses(advance(trainer, 2)), card.peak


def test_only_the_resolution_that_does_not_fit_is_split_and_the_trial_changes_nothing(whole):
    with stand_in_gpu(memory=0.8 * whole[1]):
        method = TRIAL.rehearsed()
        before = {name: value.cpu() for name, value in method.objective.state_dict().items()}
        sizes = memory.choose_micro_batches(method, TRIAL.recipe(), IMAGES, 32, CUDA)
        assert list(sizes) == [1.0] and sizes[1.0] in (IMAGES // 2, IMAGES // 3 + 1)
        assert all(value.cpu().equal(before[name]) for name, value in method.objective.state_dict().items())


def test_a_step_that_loses_its_memory_to_another_program_is_split_there_and_then(whole, capsys):
    with stand_in_gpu(memory=0.8 * whole[1]), TRIAL.trainer(2) as trainer:
        assert losses(advance(trainer, 2)) == pytest.approx(whole[0], rel=1e-5)
    assert "images at a time at 64 px" in capsys.readouterr().out


def test_a_card_that_holds_no_step_gives_one_message_before_anything_is_written(train):
    with stand_in_gpu(memory=3e6), pytest.raises(UserError, match="ran out of memory") as error:
        train(*VIT, "train.batch_size=96", "train.micro_batch=48")
    assert re.search("micro_batch.*checkpointing.*batch_size", str(error.value)) and not Path("run/start").exists()


def test_a_run_resumes_with_another_micro_batch_and_with_checkpointing(train, monkeypatch):
    step = Trainer.step

    def stopping(trainer, batch):
        if trainer.done == 2:
            raise torch.OutOfMemoryError
        return step(trainer, batch)

    train(*VIT, "output=unbroken")
    with monkeypatch.context() as patch, pytest.raises(UserError, match="goes on from its last checkpoint"):
        patch.setattr(Trainer, "step", stopping)
        train(*VIT, "train.checkpoint_every=2")
    train(*VIT, "train.micro_batch=3", "encoder.checkpointing=true")
    assert losses(metrics_of("run")) == pytest.approx(losses(metrics_of("unbroken")), rel=1e-4)


def test_a_backward_pass_that_runs_out_of_memory_leaves_nothing_for_the_next_attempt(card):
    def fail():
        weight = torch.ones(1000, device="cuda", requires_grad=True)
        waiting, failing = weight.exp(), weight.exp()
        failing.register_hook(lambda _: torch.empty(2000, device="cuda"))
        loss = (waiting + failing).sum()
        card.memory = card.used + 1000
        loss.backward()

    with pytest.raises(torch.OutOfMemoryError):
        fail()
    memory.free_memory(CUDA)
    assert card.used == 0


def test_a_search_takes_smaller_blocks_on_a_small_card():
    bank, queries = torch.randn(2000, 8), torch.randn(300, 8)
    expected = torch.nn.functional.cosine_similarity(queries[:, None], bank, dim=2).topk(3).indices
    with stand_in_gpu(memory=1e6) as card:  # All the cosines are 2.4 MB.
        assert nearest(bank, queries, 3, CUDA)[1].equal(expected) and card.peak > 1e5
