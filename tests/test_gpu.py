"""What only a GPU can show.

conftest.py hides the GPU from the other tests, which fork. One test here starts the rest in a process that can see it.
"""

import os
import shutil
import subprocess
import sys

import pytest
import torch
from collection import PRELAX, metrics_of

import ssltk
from ssltk.contracts.synthetic import synthetic_batch
from ssltk.errors import Interrupted
from ssltk.recipe.reader import find_recipe, read_recipe
from ssltk.recipe.resolved import Recipe
from ssltk.registry import Registry
from ssltk.testing import check_head
from ssltk.testing.trial import narrow_head
from ssltk.training.assembly import assemble
from ssltk.training.trainer import Trainer

SEES_THE_GPU = "SSLTK_TEST_GPU" in os.environ
gpu = pytest.mark.skipif(not (SEES_THE_GPU and torch.cuda.is_available()), reason="runs in the GPU's own process")

DOMAINS = ["constraints.domain_adversary={}", "constraints.mutual_information={}", "data.balance_domains=true"]
EVERYTHING = [*PRELAX, *DOMAINS, "constraints.domain_adversary.at_most=0.2"]
VIT = ["encoder.model=test_vit", "encoder.args.patch_size=4"]
LOCAL_VIEWS = "views.each.local={size = 8, count = 2}"


def head(name):
    return [f"head.{key}={value}" for key, value in narrow_head(Registry(), name).items()]


REPLAYED = {
    "byol + prelax": PRELAX,
    "rotnet + domains": ["views.name=rotations", "views.size=16", *head("rotnet"), *DOMAINS],
    "aet + domains": ["views.name=projective", "views.size=16", *head("aet"), *DOMAINS],
    "dino with multi-crop": [*head("dino"), *VIT, LOCAL_VIEWS],
    "moco with a queue": [*head("moco"), "head.queue=24"],
    **{name: head(name) for name in ("simclr", "simsiam", "vicreg", "barlow_twins", "supervised", "nnclr")},
    **{name: [*head(name), *VIT, LOCAL_VIEWS] for name in ("dinov2", "lejepa", "swav")},
    "mae": [*head("mae"), *VIT, "views.count=1"],
    "koleo, sigreg, supervised": [f"constraints.{name}={{}}" for name in ("koleo", "sigreg", "supervised")],
    "fused sgd": ["optimizer={name = 'momentum', lr = 0.01}"],
    "muon": ["optimizer={name = 'muon', lr = 0.003}"],
    "larc, outside the graph": ["optimizer={name = 'larc', lr = 0.1, weight_decay = 1e-4}"],
    "fp16": ["train.precision=fp16"],
    "bf16": ["train.precision=bf16"],
    "muon in fp16": ["train.precision=fp16", "optimizer={name = 'muon', lr = 0.003}"],
    "drop path": [*VIT, "encoder.args.drop_path_rate=0.3"],
    "clipping": ["optimizer.clip_norm=0.1"],
    "a bound": EVERYTHING,
    "a change of resolution": ["schedule.resolution=[0.5, 1.0]"],
    "a stream with workers": ["data.cache=false", "data.workers=2"],
    "evaluation.every": ["evaluation.every=5"],
}


@pytest.mark.skipif(SEES_THE_GPU or not shutil.which("nvidia-smi"), reason="needs a GPU")
@pytest.mark.timeout(1800)
def test_the_gpus_tests_in_a_process_of_their_own(request):
    environment = {
        name: x for name, x in os.environ.items() if name not in ("CUDA_VISIBLE_DEVICES", "ACCELERATE_USE_CPU")
    }
    environment["SSLTK_TEST_GPU"] = "1"
    if "SSLTK_HIDDEN_DEVICES" in os.environ:
        environment["CUDA_VISIBLE_DEVICES"] = os.environ["SSLTK_HIDDEN_DEVICES"]
    command = [sys.executable, "-m", "pytest", "-q", __file__]
    done = subprocess.run(command, cwd=request.config.rootpath, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-8000:]


def losses(run):
    return [line["loss"] for line in metrics_of(run)]


@gpu
@pytest.mark.parametrize("options", REPLAYED.values(), ids=REPLAYED)
def test_replayed_steps_give_the_losses_of_plain_ones(train, options):
    # Two steps share a log line, so a reading must outlive its step. A momentum frozen into the graph shows as 5%.
    train(*options, "train.steps=14", "train.replay=false", "output=plain")
    train(*options, "train.steps=14", "train.replay=true")
    assert losses("run") == pytest.approx(losses("plain"), rel=0.01, abs=1e-3)


@gpu
def test_a_run_splits_its_steps_to_fit_half_the_memory(train, capsys):
    options = [*VIT, "views.size=128", "train.batch_size=96", "train.replay=false"]
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    train(*options, "output=whole")
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(torch.cuda.max_memory_reserved() / 2 / torch.cuda.mem_get_info()[1])
    try:
        train(*options)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert "at a time" in capsys.readouterr().out
    assert losses("run") == pytest.approx(losses("whole"), rel=0.01)


@gpu
def test_replay_is_the_default(train, capsys):
    train()
    assert "replayed" in capsys.readouterr().out


@gpu
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_the_first_loss_is_that_of_fp32(train, precision):
    train(*EVERYTHING, "train.log_every=1", "output=plain")
    train(*EVERYTHING, "train.log_every=1", f"train.precision={precision}")
    assert losses("run")[0] == pytest.approx(losses("plain")[0], rel=0.05)


@gpu
@pytest.mark.timeout(900)
def test_compiled_and_replayed_steps_train_as_plain_ones_do(train):
    train("train.steps=8", "train.replay=false", "output=plain")
    train("train.steps=8", "train.replay=true", "train.compile=true")
    assert losses("run") == pytest.approx(losses("plain"), rel=0.05)


@gpu
def test_views_are_those_of_the_cpu():
    views = assemble(Recipe(read_recipe(find_recipe("imagenette/byol_prelax"))), ssltk.Context()).views
    batch = synthetic_batch(8, 336, 0)
    here, there = (views(x, torch.Generator().manual_seed(0)) for x in (batch, batch.to(torch.device("cuda"))))
    for name in here:  # A CPU rounds its crops to bytes, which can tip a pixel over solarisation's threshold.
        assert (here[name].pixels - there[name].pixels.cpu()).abs().mean() < 0.005


@gpu
@pytest.mark.parametrize("replay", ["true", "false"])
def test_a_step_never_waits_for_the_gpu(train, monkeypatch, replay):
    step = Trainer.step

    def strict(trainer, batch):
        assert trainer.device.type == "cuda"
        torch.cuda.set_sync_debug_mode("error" if trainer.done > 2 else "default")  # A capture and its check wait.
        try:
            return step(trainer, batch)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    monkeypatch.setattr(Trainer, "step", strict)
    assert train(*EVERYTHING, "train.precision=auto", "train.steps=6", f"train.replay={replay}")["run"]["steps"] == 6


@gpu
@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_a_replayed_run_resumes(train, monkeypatch, optimizer):
    step, options = Trainer.step, [*EVERYTHING, "train.steps=14", f"optimizer.name={optimizer}"]

    def stopping(trainer, batch):
        if trainer.done == 7:
            raise Interrupted(2)
        return step(trainer, batch)

    with monkeypatch.context() as patch, pytest.raises(Interrupted):
        patch.setattr(Trainer, "step", stopping)
        train(*options, "train.checkpoint_every=6")
    train(*options)
    train(*options, "output=unbroken")
    assert losses("run") == pytest.approx(losses("unbroken"), rel=0.01)


class Waiting(ssltk.Head):
    replayable = True

    def forward(self, step):
        torch.cuda.synchronize()  # The rehearsal cannot see this, so it is the capture that fails.
        return (step.features("x1") + step.random(1)).square().mean()


class Plain(ssltk.Head):
    def forward(self, step):
        return step.features("x1").square().mean()


@gpu
def test_the_conformance_checks_run_beside_a_gpu():
    torch.zeros(1, device="cuda")
    check_head(Plain, same_gradients=True)


@gpu
def test_a_run_outlives_a_failed_capture(tiny, capsys):
    assert ssltk.train(tiny, {"head": Waiting, "train.steps": 6})["run"]["steps"] == 6
    assert capsys.readouterr().out.count("cannot be recorded") == 1
