"""What only a GPU can show. Each test is skipped without one."""

import pytest
import torch
from collection import PRELAX, metrics_of

from ssltk.errors import Interrupted
from ssltk.training.trainer import Trainer

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
EVERYTHING = [*PRELAX, "constraints.domain_adversary.at_most=0.2", "constraints.mutual_information={}"]


@pytest.fixture(autouse=True)
def _on_the_gpu(monkeypatch):
    monkeypatch.delenv("ACCELERATE_USE_CPU")


def losses(run):
    return [line["loss"] for line in metrics_of(run)]


@pytest.mark.parametrize("change", ["train.precision=bf16", "train.precision=fp16", "train.compile=true"])
def test_the_first_loss_is_that_of_eager_fp32(train, change):
    train(*EVERYTHING, "train.log_every=1", "output=plain")
    train(*EVERYTHING, "train.log_every=1", change)
    assert losses("run")[0] == pytest.approx(losses("plain")[0], rel=0.05)


def test_a_step_never_waits_for_the_gpu(train, monkeypatch):
    step = Trainer.step

    def strict(trainer, batch):
        assert trainer.accelerator.device.type == "cuda"
        torch.cuda.set_sync_debug_mode("error" if trainer.done else "default")
        try:
            return step(trainer, batch)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    monkeypatch.setattr(Trainer, "step", strict)
    assert train(*EVERYTHING, "train.precision=auto")["run"]["steps"] == 4


def test_a_run_resumes(train, monkeypatch):
    step = Trainer.step

    def stopping(trainer, batch):
        if trainer.done == 3:
            raise Interrupted(2)
        return step(trainer, batch)

    with monkeypatch.context() as patch, pytest.raises(Interrupted):
        patch.setattr(Trainer, "step", stopping)
        train(*EVERYTHING, "train.checkpoint_every=2")
    train(*EVERYTHING)
    train(*EVERYTHING, "output=unbroken")
    assert losses("run") == pytest.approx(losses("unbroken"), rel=0.01)
