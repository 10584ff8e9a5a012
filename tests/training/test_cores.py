"""How many threads a run takes, and that it leaves its caller's process as it was."""

import os
import random
import signal
import warnings

import numpy as np
import pytest
import timm.optim.muon
import torch
from accelerate import Accelerator

from ssltk import patches
from ssltk.hardware import cores, precision


@pytest.fixture
def eight_cores(monkeypatch):
    monkeypatch.setattr(cores.joblib, "cpu_count", lambda: 8)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)


@pytest.mark.parametrize(
    ("asked", "environment", "expected"),
    [
        (None, {}, 8),
        (None, {"OMP_NUM_THREADS": "1"}, 1),
        (None, {"OMP_NUM_THREADS": "3,2"}, 3),
        (None, {"OMP_NUM_THREADS": "many"}, 8),
        (None, {"OMP_NUM_THREADS": "1", "ACCELERATE_DYNAMO_BACKEND": "NO"}, 8),
        (None, {"OMP_NUM_THREADS": "3", "ACCELERATE_DYNAMO_BACKEND": "NO"}, 3),
        (None, {"OMP_NUM_THREADS": "1", "TORCHELASTIC_RUN_ID": "none", "LOCAL_WORLD_SIZE": "2"}, 4),
        (5, {"OMP_NUM_THREADS": "3"}, 5),
    ],
)
def test_the_recipe_beats_the_environment_which_beats_the_cores(eight_cores, monkeypatch, asked, environment, expected):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    with cores.using_cores(asked):
        assert torch.get_num_threads() == expected
    assert torch.get_num_threads() == 1


@pytest.mark.parametrize(
    ("asked", "busy", "expected"),
    [
        (None, [0.2, 0.3, 0.1], [8, 8, 8]),
        (None, [0, 3, 0, 0], [8, 8, 8, 8]),
        (None, [0.6, 0.6, 1, 0, 0], [8, 7, 7, 7, 8]),
        (None, [8, 8, 5, 5], [8, 1, 1, 3]),
        (8, [4, 4, 4], [8, 8, 8]),
    ],
    ids=["a light load", "a burst", "one core for a while", "all cores", "train.threads"],
)
def test_cores_that_other_programs_keep_busy_are_left_to_them(eight_cores, monkeypatch, asked, busy, expected):
    """`busy` is the others' load in each second."""
    usage, found = cores.Usage(0, 0, 0), []
    monkeypatch.setattr(cores, "read_usage", lambda: usage)
    with cores.using_cores(asked):
        for load in busy:
            own = min(torch.get_num_threads(), 8 - load)
            usage = cores.Usage(usage.clock + 1, usage.own + own, usage.unused + 8 - load - own)
            with monkeypatch.context() as patch:
                patch.setattr(cores.time, "monotonic", lambda now=usage.clock: now)
                cores.share_cores()
            found.append(torch.get_num_threads())
    assert found == expected


def test_a_run_leaves_its_callers_process_as_it_was(train, monkeypatch):
    def state():
        return {
            "threads": torch.get_num_threads(),
            "generators": (torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()),
            "backends": (torch.backends.cudnn.benchmark, torch.backends.cudnn.conv.fp32_precision),
            "signals": (signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM)),
            "environment": dict(os.environ),
            "warnings": list(warnings.filters),
            "muon": timm.optim.muon.zeropower_via_newtonschulz,
            "accelerate": callers.mixed_precision,
        }

    train("output=imports")
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    monkeypatch.setattr(precision, "cpu_has_bf16", lambda: False)
    with patches.own_accelerate_state():
        callers = Accelerator(cpu=True, mixed_precision="bf16")
        before = state()
        train("train.threads=2", "train.steps=1", "optimizer.name=muon")
        assert state() == before
