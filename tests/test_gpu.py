"""What only a GPU can show. Each test is skipped without one."""

import pytest
import torch
from collection import PRELAX, metrics_of

from ssltk.contracts.context import Names
from ssltk.errors import Interrupted
from ssltk.recipe.reading import find_recipe, read_recipe
from ssltk.recipe.resolved import Recipe
from ssltk.training.assembly import assemble
from ssltk.training.rehearsal import made_up_batch
from ssltk.training.trainer import Trainer

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
EVERYTHING = [*PRELAX, "constraints.domain_adversary.at_most=0.2", "constraints.mutual_information={}"]


@pytest.fixture(autouse=True)
def _on_the_gpu(monkeypatch):
    monkeypatch.delenv("ACCELERATE_USE_CPU")


def losses(run):
    return [line["loss"] for line in metrics_of(run)]


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_the_first_loss_is_that_of_fp32(train, precision):
    train(*EVERYTHING, "train.log_every=1", "output=plain")
    train(*EVERYTHING, "train.log_every=1", f"train.precision={precision}")
    assert losses("run")[0] == pytest.approx(losses("plain")[0], rel=0.05)


@pytest.mark.timeout(900)
def test_replayed_cuda_graphs_train_as_eager_steps_do(train):
    # Each resolution warms up, records and replays. Two steps share a log line, so a reading must outlive its step.
    settings = [*PRELAX, "train.steps=12", "schedule.resolution=[0.5, 1.0]"]
    train(*settings, "output=eager")
    train(*settings, "train.compile=true")
    assert losses("run") == pytest.approx(losses("eager"), rel=0.05)


def test_views_are_those_of_the_cpu():
    recipe = Recipe(read_recipe(find_recipe("imagenette/byol_prelax")))
    views = assemble(recipe, Names()).views
    batch = made_up_batch(8, 336, 0)
    here, there = (views(x, torch.Generator().manual_seed(0)) for x in (batch, batch.to(torch.device("cuda"))))
    for name in here:  # A CPU rounds its crops to bytes, which can tip a pixel over solarisation's threshold.
        assert (here[name].pixels - there[name].pixels.cpu()).abs().mean() < 0.005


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
