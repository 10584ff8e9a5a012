"""Replayed steps, under an emulated CUDA graph. tests/test_gpu.py does the like on a real one."""

import contextlib
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from collection import PRELAX, metrics_of

import ssltk
from ssltk import UserError
from ssltk.errors import OptionError
from ssltk.hardware.devices import as_on_a_gpu
from ssltk.recipe.reader import find_recipe, parse_overrides, read_recipe
from ssltk.recipe.resolved import Recipe
from ssltk.registry import Registry
from ssltk.testing.emulation import EmulatedRecorder
from ssltk.testing.terms import fitting_trial
from ssltk.testing.trial import TinyEncoder, Trial, advance, narrow_head, registry_with
from ssltk.training import compilation, replay, run
from ssltk.training.assembly import assemble
from ssltk.training.checkpoints import Checkpoints

REGISTRY = registry_with("encoder", TinyEncoder)
TERMS = [x for x in Registry().entries if x.kind in ("head", "constraint") and not x.third_party]
HALF_THEN_FULL = {"schedule": {"resolution": [0.5, 1.0], "warmup": 0.2}}


@pytest.fixture(autouse=True)
def _gpu_paths():
    with as_on_a_gpu():
        yield


@pytest.fixture
def recorders(monkeypatch):
    """Let whole runs replay on a CPU."""
    made = []
    monkeypatch.setattr(run, "wants_replay", lambda train, device: bool(train.replay))
    monkeypatch.setattr(replay, "CudaRecorder", lambda: (made.append(EmulatedRecorder()), made[-1])[1])
    return made


def losses(readings):
    return [float(x["loss"]) for x in readings]


def assert_replays_as_plain(trial):
    """Fourteen steps: a stop after the fourth, and a new resolution from the eighth."""
    with trial.trainer(steps=14) as plain:
        expected = losses(advance(plain, 14))
    checkpoints, first, second = Checkpoints(Path("checkpoints")), EmulatedRecorder(), EmulatedRecorder()
    with trial.trainer(first, steps=14) as replayed:
        found = losses(advance(replayed, 4))
        checkpoints.save(replayed.state_dict())
    with trial.trainer(second, steps=14) as replayed:
        checkpoints.load(replayed.load_state_dict)
        found += losses(advance(replayed, 10))
    assert (first.replays, second.recordings, second.replays) == (1, 2, 4)
    assert found == pytest.approx(expected, rel=1e-4, abs=1e-6)
    return replayed


@pytest.mark.parametrize("entry", TERMS, ids=lambda entry: f"{entry.kind}-{entry.name}")
def test_each_shipped_term_gives_the_losses_of_plain_steps(entry):
    changes = {"head": narrow_head(REGISTRY, entry.name if entry.kind == "head" else "byol")}
    if entry.kind == "constraint":
        changes["constraints"] = {entry.name: {"at_most": 0.1, "ramp": 0.5}}
    trial = fitting_trial(REGISTRY, changes | HALF_THEN_FULL)
    assert not trial.assembled().not_replayable()
    assert assert_replays_as_plain(trial).updates_inside


@pytest.mark.parametrize(("name", "inside"), [("adamw", True), ("larc", False), ("muon", False)])
def test_an_optimiser_that_cannot_be_recorded_runs_after_the_replay(name, inside):
    optimizer = {"name": name, "lr": 0.01, "weight_decay": 0.01, "clip_norm": 0.5}
    trial = Trial(REGISTRY, {"optimizer": optimizer, **HALF_THEN_FULL})
    assert assert_replays_as_plain(trial).updates_inside == inside


def test_a_whole_run_replays_with_drop_path_a_stream_and_checks(train, recorders, capsys):
    options = [*PRELAX, "train.steps=8", "encoder.args.drop_path_rate=0.3", "data.cache=false", "evaluation.every=4"]
    train(*options, "train.replay=false", "output=plain")
    train(*options)
    assert "replayed" in capsys.readouterr().out
    assert [recorder.replays for recorder in recorders] == [5]
    assert losses(metrics_of("run")) == pytest.approx(losses(metrics_of("plain")), rel=1e-3)


class Unclaimed(ssltk.Constraint):
    def forward(self, step):
        return step.features("x1").square().mean()


class Reading(Unclaimed):
    replayable = True

    def forward(self, step):
        return super().forward(step) * float(step.progress)


class WholeViews(ssltk.ViewGenerator):
    replayable = True

    def __init__(self, context):
        super().__init__()
        self.pipeline, self.sizes = ssltk.Pipeline(context, {"crop": {}, "flip": {}}, 16), {"x1": 16, "x2": 16}

    def forward(self, batch, generator):
        return {name: self.pipeline(batch, generator) for name in self.sizes}


@pytest.mark.parametrize(
    ("cls", "reason"), [(Unclaimed, "does not say replayable"), (Reading, "reads a tensor's value")]
)
def test_a_run_says_which_component_keeps_it_from_replaying(tiny, recorders, capsys, cls, reason):
    ssltk.train(tiny, {"constraints.mine": cls})
    [note] = [line for line in capsys.readouterr().out.splitlines() if "not replayed" in line]
    assert "constraints.mine" in note and reason in note and not recorders
    with pytest.raises(UserError, match=r"train\.replay: constraints\.mine"):
        ssltk.train(tiny, {"constraints.mine": cls, "train.replay": True, "output": "insisting"})


def test_views_that_are_written_as_one_forward_are_made_anew_for_each_replay(tiny, recorders):
    options = {"views": WholeViews, "train.steps": 6}
    ssltk.train(tiny, options | {"train.replay": False, "output": "plain"})
    ssltk.train(tiny, options | {"output": "run"})
    assert recorders[0].replays == 3
    assert losses(metrics_of("run")) == pytest.approx(losses(metrics_of("plain")), rel=1e-3)


def test_replay_cannot_be_demanded_of_a_cpu(train):
    with pytest.raises(UserError, match="one CUDA GPU"):
        train("train.replay=true")


@pytest.fixture
def cuda_calls(monkeypatch):
    """torch.cuda's streams and graphs as a list of calls. Whatever is "recorded" runs at once."""
    calls = []

    def noting(name, **members):
        return SimpleNamespace(name=name, **{x: lambda *_, x=x: calls.append(f"{name}.{x}") for x in members})

    @contextlib.contextmanager
    def graph(graph, stream, capture_error_mode):
        calls.append(f"capture on {stream.name}, {capture_error_mode}")
        if "refuse" in calls:
            raise RuntimeError("operation not permitted when stream is capturing\nand much more")
        yield

    monkeypatch.setattr(torch.cuda, "Stream", lambda: noting("side", wait_stream=1))
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: noting("main", wait_stream=1))
    monkeypatch.setattr(torch.cuda, "stream", lambda x: contextlib.nullcontext(calls.append(f"run on {x.name}")))
    monkeypatch.setattr(torch.cuda, "CUDAGraph", lambda: noting("graph", replay=1))
    monkeypatch.setattr(torch.cuda, "graph", graph)
    monkeypatch.setattr(replay.patches, "leave_failed_capture", lambda: calls.append("leave"))
    return calls


def test_two_steps_warm_up_on_the_side_stream_before_the_capture(cuda_calls):
    with Trial(REGISTRY, {}).trainer(replay.CudaRecorder()) as replayed:
        advance(replayed, 4)
    warm_up = ["side.wait_stream", "run on side", "main.wait_stream"]
    assert cuda_calls == [*warm_up, *warm_up, "capture on side, thread_local", "graph.replay", "graph.replay"]


def test_a_failure_to_record_gives_one_note_and_plain_steps(cuda_calls, capsys):
    cuda_calls.append("refuse")
    with Trial(REGISTRY, {}).trainer() as plain:
        expected = losses(advance(plain, 6))
    with Trial(REGISTRY, {}).trainer(replay.CudaRecorder()) as failing:
        assert losses(advance(failing, 6)) == pytest.approx(expected, rel=1e-5)
    [note] = capsys.readouterr().out.splitlines()
    assert "cannot be recorded (RuntimeError: operation not permitted" in note and cuda_calls.count("leave") == 1
    insisting = Trial(REGISTRY, {"train": {"replay": True}})
    with insisting.trainer(replay.CudaRecorder()) as failing, pytest.raises(OptionError, match="cannot be recorded"):
        advance(failing, 3)


def test_a_failure_to_compile_gives_one_note_and_plain_steps(train, monkeypatch, capsys):
    def crash(graph, inputs):
        raise RuntimeError("the compiler crashed")

    train("output=plain")
    monkeypatch.setattr(run, "should_compile", lambda *_: True)
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=crash))
    train()
    assert capsys.readouterr().out.count("cannot be compiled") == 1
    assert losses(metrics_of("run")) == losses(metrics_of("plain"))


@pytest.mark.parametrize(
    ("name", "overrides", "images", "expected"),
    [
        ("cifar10/byol", [], 200 * 50_000, True),  # About 760 s replayed, of which compiling saves a quarter.
        ("cifar10/byol", [], 20 * 50_000, False),
        ("cifar10/byol", ["schedule.resolution=[0.5, 0.75, 1.0]"], 200 * 50_000, False),
        ("byol", [], 1500 * 64, False),
    ],
)
def test_a_gpu_compiles_only_when_the_run_repays_it(name, overrides, images, expected):
    recipe = Recipe(read_recipe(find_recipe(name)).changed(parse_overrides(overrides), None))
    assert compilation.repays(assemble(recipe, ssltk.Context()), "cuda", images) == expected
