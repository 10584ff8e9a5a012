import multiprocessing
import os
import random
import resource
import shutil
import signal
import time
from pathlib import Path

import pytest
import torch
from collection import PRELAX, Trap, metrics_of, numbered, same_weights

from ssltk import UserError, runs
from ssltk.cli import main
from ssltk.errors import Interrupted
from ssltk.evaluators.knn import Knn
from ssltk.training.trainer import Trainer

STATEFUL = """
import os, signal, torch, ssltk

class Stateful(ssltk.Constraint):
    def __init__(self, context):
        super().__init__()
        self.register_buffer("centre", torch.zeros(context.feature_dim))
        self.linear, self.calls = torch.nn.Linear(context.feature_dim, 1), 0

    def forward(self, step):
        noisy = step.features("x1") - self.centre + torch.randn(1) + self.calls / 100
        gain = torch.nan if self.calls + 1 == int(os.environ.get("NAN_AT", 0)) else 1
        return gain * self.linear(noisy).square().mean()

    def after_step(self, step):
        self.centre.lerp_(step.features("x1").mean(0), 0.1)
        self.calls += 1
        if self.calls == int(os.environ.get("SIGNAL_AT", 0)):
            for number in os.environ["SIGNALS"].split():
                os.killpg(0, int(number)) if "OWN_GROUP" in os.environ else signal.raise_signal(int(number))
        if self.calls == int(os.environ.get("POISON_AT", 0)):
            step.encoder.model.bn1.running_var.fill_(torch.inf)

    def get_extra_state(self):
        return {"calls": self.calls}

    def set_extra_state(self, state):
        self.calls = state["calls"]

@ssltk.hookimpl
def ssltk_constraints():
    return {"stateful": Stateful}
"""
OWN_STATE = ["plugins=stateful.py", "constraints.stateful.at_most=0.01", "train.steps=12"]


@pytest.fixture(autouse=True)
def _plugin(_isolated):
    Path("stateful.py").write_text(STATEFUL)


@pytest.fixture
def launch(tiny):
    """Run the command in a process group of its own."""

    def target(overrides, prepare):
        os.setpgid(0, 0)
        os.environ["OWN_GROUP"] = "1"
        prepare()
        main(["train", str(tiny), "output=run", *overrides])

    def start(*overrides, prepare=lambda: None):
        process = multiprocessing.get_context("fork").Process(target=target, args=(overrides, prepare))
        process.start()
        return process

    return start


def untimed(run):
    return [{k: v for k, v in line.items() if k not in ("images_per_second", "data_wait")} for line in metrics_of(run)]


def checkpoints():
    return [int(folder.name[5:]) for folder in Path("run/checkpoints").glob("step-*")]


def interrupt(train, monkeypatch, *overrides):
    with monkeypatch.context() as patch, pytest.raises(Interrupted):
        patch.setenv("SIGNAL_AT", "5")
        patch.setenv("SIGNALS", str(int(signal.SIGINT)))
        train(*overrides)


def test_twenty_kills_at_random_moments_change_nothing(train, launch):
    options = [*OWN_STATE, *PRELAX, "train.steps=150", "train.checkpoint_every=2", "train.log_every=3"]
    options += [
        "constraints.domain_adversary={at_most = 0.0, hidden_dim = 8}",
        "schedule={name = 'plateau', every = 15, patience = 0}",
    ]
    train(*options, "output=unbroken")
    pace = 8 / max(line["images_per_second"] for line in metrics_of("unbroken"))
    chance = random.Random(0)
    for kill in range(20):
        reached, process = max(checkpoints(), default=0), launch(*options)
        while kill % 4 and process.is_alive() and max(checkpoints(), default=0) == reached:
            time.sleep(0.002)
        time.sleep(chance.uniform(0, 3 * pace))
        process.kill()
        process.join()
        assert process.exitcode == -signal.SIGKILL
    assert 30 <= max(checkpoints()) < 150
    train(*options)
    assert same_weights("run", "unbroken")
    assert untimed("run") == untimed("unbroken")
    assert [path.name for path in Path("run/checkpoints").iterdir()] == ["step-000000150"]


@pytest.mark.parametrize(
    ("signals", "data"),
    [
        ((signal.SIGINT, signal.SIGTERM), []),
        ((signal.SIGTERM,), ["data.cache=false", "data.workers=2", "data.shuffle=7"]),
    ],
)
def test_signals_to_the_whole_tree_save_and_exit(train, launch, signals, data):
    wishes = {"SIGNAL_AT": "5", "SIGNALS": " ".join(str(int(number)) for number in signals)}
    process = launch(*OWN_STATE, *data, prepare=lambda: os.environ.update(wishes))
    process.join()
    assert (process.exitcode, checkpoints()) == (128 + signals[0], [5])
    train(*OWN_STATE, *data)
    train(*OWN_STATE, *data, "output=unbroken")
    assert same_weights("run", "unbroken")
    assert untimed("run") == untimed("unbroken")


def test_a_full_disk_leaves_the_last_checkpoint_whole(train, launch, monkeypatch, capfd):
    interrupt(train, monkeypatch, *OWN_STATE)
    process = launch(*OWN_STATE, prepare=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (30_000, 30_000)))
    process.join()
    error = capfd.readouterr().err
    assert (process.exitcode, checkpoints()) == (1, [5])
    assert "error: cannot write" in error and "Traceback" not in error
    train(*OWN_STATE)
    train(*OWN_STATE, "output=unbroken")
    assert same_weights("run", "unbroken")


def test_two_runs_cannot_share_a_folder(train, launch, monkeypatch):
    monkeypatch.setattr(runs, "LOCK_WAIT_SECONDS", 0)
    first = launch("train.steps=100000")
    try:
        while first.is_alive() and not Path("run/metrics.jsonl").exists():
            time.sleep(0.01)
        assert first.is_alive()
        with pytest.raises(UserError, match="another run is using run"):
            train("train.steps=100000")
    finally:
        first.kill()
        first.join()


@pytest.mark.parametrize("cache", ["true", "false"])
def test_a_resume_notices_that_the_data_has_changed(train, images, monkeypatch, cache):
    shutil.copytree(images / "train", "data")
    options = [*OWN_STATE, "data.train=data", f"data.cache={cache}"]
    interrupt(train, monkeypatch, *options)
    Path("data/day/down/0.png").write_bytes(numbered(1))
    with pytest.raises(UserError, match=r"data\.train has changed"):
        train(*options)
    shutil.copy(images / "train/day/down/0.png", "data/day/down/0.png")
    assert train(*options)["run"]["steps"] == 12


@pytest.mark.parametrize(
    ("fault", "message"),
    [("NAN_AT", "not finite at step 7, in stateful\\."), ("POISON_AT", "bn1.running_var is not finite at step 8")],
)
def test_what_is_not_finite_stops_the_run_and_keeps_the_good_checkpoint(train, monkeypatch, fault, message):
    monkeypatch.setenv(fault, "7")
    with pytest.raises(UserError, match=message):
        train(*OWN_STATE, "train.checkpoint_every=4", "train.log_every=100")
    assert checkpoints() == [4]


def test_a_failing_evaluator_does_not_cost_the_training(train, monkeypatch, capsys):
    monkeypatch.setattr(Knn, "score", lambda *arguments: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        train()
    assert "the training is saved" in capsys.readouterr().out
    assert Path("run/encoder/model.safetensors").exists()
    monkeypatch.setattr(Trainer, "step", None)
    assert train("evaluators.knn=false", "evaluators.rankme={}")["rankme"]["rank"] > 1


def test_a_checkpoint_runs_no_code(train, monkeypatch):
    interrupt(train, monkeypatch, *OWN_STATE)
    torch.save(Trap(), "run/checkpoints/step-000000005/optimizer.bin")
    with pytest.raises(UserError, match="cannot resume from"):
        train(*OWN_STATE)
    assert not Path("owned").exists()
