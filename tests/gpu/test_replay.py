"""Replayed steps, under the stand-in GPU. tests/test_gpu.py does the like on a real one."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch
from collection import metrics_of

import ssltk
from ssltk import UserError
from ssltk.errors import OptionError
from ssltk.registry import Registry
from ssltk.testing import stand_in_gpu
from ssltk.testing.gpu import graphs
from ssltk.testing.gpu.card import CUDA
from ssltk.testing.terms import fitting_trial
from ssltk.testing.trial import SUBJECT, TinyEncoder, Trial, advance, narrow_head, registry_with
from ssltk.training import compilation, replay, run
from ssltk.training.checkpoints import Checkpoints
from ssltk.training.rehearsal import rehearse

REGISTRY = registry_with("encoder", TinyEncoder)
TERMS = [x for x in Registry().entries if x.kind in ("head", "constraint") and not x.third_party]
ONE_VIEW = {"views": {"count": 1, "augmentations": {"flip": {}}}, "head": {"name": "supervised"}}


def losses(readings):
    return [float(x["loss"]) for x in readings]


def trained(trial, steps, **options):
    with trial.trainer(steps, **options) as trainer:
        return losses(advance(trainer, steps)), trainer


def weights(trainer):
    return torch.cat([x.detach().cpu().flatten() for x in trainer.objective.state_dict().values()])


@pytest.mark.parametrize("entry", TERMS, ids=lambda entry: f"{entry.kind}-{entry.name}")
def test_each_shipped_term_is_replayed_and_trains_as_on_the_cpu(entry):
    changes = {"head": narrow_head(REGISTRY, entry.name if entry.kind == "head" else "byol")}
    if entry.kind == "constraint":
        changes["constraints"] = {entry.name: {"at_most": 0.1, "ramp": 0.9}}
    trial = fitting_trial(REGISTRY, changes)
    trial = replace(trial, changes=trial.changes | {"views": trial.changes["views"] | {"augmentations": {"flip": {}}}})
    expected, plain = trained(trial, 4)
    with stand_in_gpu() as card:
        found, replayed = trained(replace(trial, device=CUDA), 4, replay=True)
    assert found == pytest.approx(expected, rel=1e-4, abs=1e-6) and (card.recordings, card.replays) == (1, 3)
    torch.testing.assert_close(weights(replayed), weights(plain), atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize(("name", "inside"), [("adamw", True), ("muon", True), ("larc", False)])
def test_a_replayed_run_resumes_and_changes_its_resolution_with_any_optimiser(card, name, inside):
    optimizer = {"name": name, "lr": 0.01, "weight_decay": 0.01, "clip_norm": 0.5}
    changes = ONE_VIEW | {"optimizer": optimizer, "schedule": {"resolution": [0.5, 1.0], "warmup": 0.2}}
    trial, checkpoints = Trial(REGISTRY, changes, device=CUDA), Checkpoints(Path("checkpoints"))
    with trial.trainer(14, replay=True) as first:
        found = losses(advance(first, 4))
        checkpoints.save(first.state_dict())
    with trial.trainer(14, replay=True) as second:
        checkpoints.load(second.load_state_dict)
        found += losses(advance(second, 10))
    assert found == pytest.approx(trained(trial, 14)[0], rel=1e-4)
    assert (card.recordings, second.updates_inside) == (3, inside)


def test_in_fp16_the_update_is_recorded_too_and_skips_what_plain_steps_skip():
    trial = Trial(REGISTRY, ONE_VIEW | {"optimizer": {"name": "muon", "lr": 0.01}}, torch.float16, CUDA)

    def train(**options):
        with trial.trainer(**options) as trainer:
            advance(trainer, 1)
            trainer.accelerator.scaler.update(256.0)
            advance(trainer, 4)
            before = weights(trainer)
            trainer.accelerator.scaler.update(2.0**40)
            advance(trainer, 1)
            assert weights(trainer).equal(before) and trainer.accelerator.scaler.get_scale() == 2.0**39
            trainer.accelerator.scaler.update(256.0)
            advance(trainer, 1)
            return weights(trainer)

    with stand_in_gpu(bf16=False) as card:
        torch.testing.assert_close(train(replay=True), train(), atol=1e-4, rtol=0)
    assert card.recordings == 1 and card.replays >= 3


class Claiming(ssltk.Head):
    replayable = True

    def __init__(self, context):
        super().__init__()
        self.calls, self.previous = 0, None

    def forward(self, step):
        self.calls += 1
        return self.loss(step, step.features("x1"))

    def loss(self, step, features):
        return features.square().mean()


class Stale(Claiming):
    def loss(self, step, features):
        previous, self.previous = self.previous, features.detach()
        return (features if previous is None or len(previous) != len(features) else features - previous).square().mean()


class Baked(Claiming):
    def loss(self, step, features):
        return features.square().mean() * self.calls


class BakedIntoTheGradient(Claiming):
    def loss(self, step, features):
        return (features.detach() + self.calls * (features - features.detach())).square().mean()


class Uploading(Claiming):
    def loss(self, step, features):
        return (features - torch.ones(features.shape[1]).to(features.device, non_blocking=True)).square().mean()


def forgetting_the_pixels(monkeypatch):
    load = replay.load
    monkeypatch.setattr(replay, "load", lambda fixed, inputs: load(fixed, inputs._replace(pixels=fixed.pixels)))


def losing_a_kernel(monkeypatch):
    add = graphs.Graph.add

    def adding(graph, operation, *rest):
        result = add(graph, operation, *rest)
        if operation is torch.ops.aten.gelu.default:
            graph.kernels.pop()
        return result

    monkeypatch.setattr(graphs.Graph, "add", adding)


@pytest.mark.parametrize(
    ("head", "plant", "reason"),
    [
        (Stale, None, "loss differs"),
        (Baked, None, "loss differs"),
        (BakedIntoTheGradient, None, "gradient differs"),
        (Uploading, None, "not pinned"),
        (Claiming, forgetting_the_pixels, "differs"),
        (Claiming, losing_a_kernel, "differs"),
    ],
)
def test_a_faulty_recording_is_caught_and_freed_and_the_weights_are_those_of_plain_steps(
    card, monkeypatch, capsys, head, plant, reason
):
    trial = Trial(registry_with("head", head), ONE_VIEW | {"head": {"name": SUBJECT}}, device=CUDA)
    _, plain = trained(trial, 5)
    if plant:
        plant(monkeypatch)
    _, replayed = trained(trial, 5, replay=True)
    [note] = capsys.readouterr().out.splitlines()
    assert "cannot be recorded" in note and reason in note and not card.graphs
    torch.testing.assert_close(weights(replayed), weights(plain), atol=1e-7, rtol=0)


def test_a_run_that_insists_on_replay_stops_at_a_faulty_recording(card):
    changes = ONE_VIEW | {"head": {"name": SUBJECT}, "train": {"replay": True}}
    with pytest.raises(OptionError, match=r"train\.replay.*differs"):
        trained(Trial(registry_with("head", Baked), changes, device=CUDA), 3, replay=True)


class Unclaimed(Claiming):
    replayable = False


class Reading(Claiming):
    def loss(self, step, features):
        return features.square().mean() * float(step.progress)


class Listing(Claiming):
    def loss(self, step, features):
        return features[:, [0, 2]].square().mean()


class UploadingOnce(Claiming):
    def loss(self, step, features):
        if self.previous is None:
            self.previous = torch.ones(features.shape[1]).to(features.device)
        return (features - self.previous).square().mean()


@pytest.mark.parametrize(
    ("head", "reason"),
    [
        (Unclaimed, "does not say replayable"),
        (Reading, "reads a tensor's value"),
        (Uploading, "uploads a tensor"),
        (Listing, "uploads a tensor"),
        (UploadingOnce, None),
    ],
)
def test_the_rehearsal_names_what_cannot_be_recorded(card, head, reason):
    method = Trial(registry_with("head", head), ONE_VIEW | {"head": {"name": SUBJECT}}, device=CUDA).assembled()
    obstacles = rehearse(method, 32, CUDA, for_replay=True).obstacles
    assert [x.startswith("head") and reason in x for x in obstacles] == ([True] if reason else [])


def test_dinov3_is_named_before_training_begins(card, train):
    dinov3 = ["encoder.model=vit_small_patch16_dinov3", "encoder.args={depth = 1, embed_dim = 48}", "views.size=32"]
    with pytest.raises(UserError, match=r"train\.replay: encoder, or what it calls, uploads a tensor"):
        train(*dinov3, "train.replay=true")
    assert not Path("run").exists()


class WholeViews(ssltk.ViewGenerator):
    replayable = True

    def __init__(self, context):
        super().__init__()
        self.pipeline, self.sizes = ssltk.Pipeline(context, {"crop": {}, "flip": {}}, 16), {"x1": 16, "x2": 16}

    def forward(self, batch, generator):
        return {name: self.pipeline(batch, generator) for name in self.sizes}


def test_views_that_are_written_as_one_forward_are_made_anew_for_each_replay(card):
    changes = {"views": {"name": SUBJECT}, "head": {"name": "supervised"}}
    trial = Trial(registry_with("view_generator", WholeViews), changes, device=CUDA)
    assert trained(trial, 5, replay=True)[0] == pytest.approx(trained(trial, 5)[0], rel=1e-4)
    assert card.replays == 4


class Drawing(Claiming):
    def loss(self, step, features):
        return step.random(1).mean() + 0 * features.sum()


def test_one_gpu_draws_what_several_processes_share(card):
    """The stand-in has the CPU's generator, and on a CPU two processes are tested against one."""
    trial = partial(Trial, registry_with("head", Drawing), ONE_VIEW | {"head": {"name": SUBJECT}})
    assert trained(trial(device=CUDA), 4, replay=True)[0] == pytest.approx(trained(trial(), 4)[0])


def test_replay_cannot_be_demanded_of_a_cpu(train):
    with pytest.raises(UserError, match="one CUDA GPU"):
        train("train.replay=true")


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
    ("milliseconds", "replayed", "queued", "expected"),
    [(50, True, False, True), (40, True, False, False), (50, False, True, True), (50, False, False, False)],
)
def test_a_gpu_compiles_if_its_own_first_steps_say_that_it_repays(
    card, monkeypatch, milliseconds, replayed, queued, expected
):
    """A quarter of a resolution's 10,000 steps must outlast 110 s, which takes 44 ms a step."""
    monkeypatch.setattr(graphs.Event, "elapsed_time", lambda *_: milliseconds)
    monkeypatch.setattr(graphs.Event, "query", lambda _: not queued)
    monkeypatch.setattr(compilation, "TIMED_STEPS", 3)
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    trial = Trial(REGISTRY, ONE_VIEW | {"schedule": {"resolution": [0.5, 1.0]}}, device=CUDA)
    with trial.trainer(20_000, compile=None, replay=replayed) as trainer:
        advance(trainer, 10)
    assert trainer.executor.compiled == expected
    assert card.recordings == replayed * (1 + expected)
