import pytest
import torch
from collection import metrics_of

import ssltk
from ssltk.hardware import precision
from ssltk.heads.simsiam import SimSiam
from ssltk.recipe import settings
from ssltk.testing.trial import Trial, advance, registry_with
from ssltk.training import accelerator
from ssltk.training.schedule import Plateau, Schedule


def rates(schedule, steps, **group):
    torch_optimizer = torch.optim.SGD([{"params": [torch.zeros(1)], "lr_scale": 1.0, **group}])
    return [(schedule.apply(torch_optimizer, step), torch_optimizer.param_groups[0]["lr"])[1] for step in steps]


def test_a_linear_warm_up_and_then_a_cosine():
    schedule = Schedule("cosine", settings.Schedule(warmup=0.1), 2.0, 100, pretrained=False)
    assert rates(schedule, [0, 4, 10, 55, 100]) == pytest.approx([0.2, 1.0, 2.0, 1.0, 0.0])
    assert rates(schedule, [55], constant_lr=True) == [2.0]


def test_a_pretrained_encoder_waits_for_the_heads():
    schedule = Schedule("constant", settings.Schedule(warmup=0.0), 1.0, 100, pretrained=True)
    assert rates(schedule, [0, 14, 15], encoder=True, lr_scale=0.1) == [0, 0, 0.1]
    assert rates(schedule, [0]) == [1.0]


def test_the_plateau_rule_equals_torchs():
    ours, torch_optimizer = Plateau(patience=2), torch.optim.SGD([torch.zeros(1)], lr=1.0)
    theirs = torch.optim.lr_scheduler.ReduceLROnPlateau(torch_optimizer, patience=2)
    for loss in (5, 4, 4, 4.5, 4, 3, 3, 3, 3, 3, 2):
        ours.observe(loss)
        theirs.step(loss)
        assert ours.factor == pytest.approx(torch_optimizer.param_groups[0]["lr"])
    assert ours.factor == pytest.approx(0.01)


def test_a_run_divides_its_rate_when_the_validation_loss_stalls(train):
    train("schedule={name = 'plateau', every = 2, patience = 0, warmup = 0}", "train.steps=20", "optimizer.lr=1.0")
    best, rate = float("inf"), 1.0
    for line in metrics_of("run"):
        assert line["lr"] == pytest.approx(rate)
        best, rate = (
            (line["validation_loss"], rate) if line["validation_loss"] < best * (1 - 1e-4) else (best, rate / 10)
        )
    assert rate < 1


def trial(**options):
    head = {"name": "subject", "projection_dim": 8, "predictor_dim": 8, "constant_predictor_lr": True}
    return Trial(registry_with("head", SimSiam), {"head": head, "optimizer": options})


def test_biases_and_norms_get_no_decay_and_a_head_may_have_its_own_groups():
    with trial(weight_decay=0.5).trainer() as trainer:
        groups, predictor = trainer.optimizer.param_groups, set(trainer.objective.head.predictor.parameters())
    assert all(group["weight_decay"] == 0.5 * (x.ndim > 1) for group in groups for x in group["params"])
    assert {x for group in groups if group.get("constant_lr") for x in group["params"]} == predictor
    assert not groups[0]["nesterov"]


def test_gradients_are_clipped():
    with trial(lr=1.0, clip_norm=0.01).trainer() as trainer:
        before = torch.cat([x.flatten() for x in trainer.objective.parameters()])
        advance(trainer, 1)
    assert (torch.cat([x.flatten() for x in trainer.objective.parameters()]) - before).norm().item() == pytest.approx(
        0.01, rel=1e-2
    )


def test_muon_avoids_bf16_on_a_cpu_that_lacks_it(monkeypatch):
    monkeypatch.setattr("ssltk.hardware.precision.cpu_has_bf16", lambda: False)
    kinds, addmm = set(), torch.addmm
    monkeypatch.setattr(torch, "addmm", lambda *x, **options: (kinds.add(x[0].dtype), addmm(*x, **options))[1])
    with trial(name="muon").trainer() as trainer:
        advance(trainer, 1)
    assert kinds == {torch.float32}


@pytest.mark.parametrize(
    ("launcher", "asked", "device", "native", "expected"),
    [
        ("no", "auto", "cpu", False, "fp32"),
        ("no", "auto", "cpu", True, "bf16"),
        ("no", "auto", "cuda", True, "bf16"),
        ("no", "auto", "cuda", False, "fp16"),
        ("no", "bf16", "cpu", False, "bf16"),
        ("no", "fp16", "cpu", True, "fp32"),
        ("fp16", "fp32", "cuda", True, "fp16"),
    ],
)
def test_precision_follows_the_hardware_unless_somebody_chose(monkeypatch, launcher, asked, device, native, expected):
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", launcher)
    monkeypatch.setattr(precision, "cpu_has_bf16", lambda: native)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: native)
    assert precision.choose_precision(accelerator.launched_precision(asked), device) == expected


def test_one_process_trains_twice_in_different_precisions(tiny):
    used = [ssltk.train(tiny, {"train.precision": name})["run"]["precision"] for name in ("bf16", "fp32")]
    assert used == ["bf16", "fp32"]
