import copy
from statistics import fmean

import pytest
import torch
from collection import metrics_of

import ssltk
from ssltk.hardware.devices import to_channels_last
from ssltk.patches import avoid_onednn_faults
from ssltk.recipe.settings import Weighting
from ssltk.testing.trial import CPU, Trial, advance, batch_at, registry_with
from ssltk.training.assembly import assemble
from ssltk.training.rehearsal import rehearse
from ssltk.training.weights import Weight

PRELAX = {"views": {"rotated": True}, "constraints": {x: {} for x in ("r2s", "r3s", "augmentation_pl", "rotation_pl")}}


class Witness(ssltk.Constraint):
    def __init__(self, context):
        super().__init__()
        self.unused, self.lazy = torch.nn.Linear(1, 1), torch.nn.LazyLinear(1)

    def forward(self, step):
        read = step.features("x1"), step.features("x1", "stage1"), step.projection("x1"), step.target("x2")
        self.saw = {tensor.dtype for tensor in read}, torch.is_autocast_enabled("cpu")
        return self.lazy(read[0]).mean()


def trial(changes, dtype=torch.float32):
    return Trial(registry_with("constraint", Witness), changes, dtype)


@pytest.mark.parametrize(
    ("changes", "batches"),
    [(PRELAX, [16, 16, 16]), ({"views": {"name": "rotations", "size": 32}, "head": {"name": "rotnet"}}, [64])],
)
def test_each_group_of_views_has_one_encoder_pass_however_many_terms_read_it(changes, batches):
    with trial(changes).trainer() as trainer:
        seen = []
        trainer.objective.encoder.register_forward_pre_hook(lambda _, inputs: seen.append(len(inputs[0])))
        advance(trainer, 1)
    assert seen == batches


def test_passes_run_in_bf16_and_terms_and_averages_in_float32():
    with trial({"constraints": {"subject": {}}}, torch.bfloat16).trainer() as trainer:
        objective, inner = trainer.objective, []
        objective.encoder.stages[0][0].register_forward_hook(lambda *call: inner.append(call[2].dtype))
        before = torch.cat([x.flatten() for x in objective.head.target_encoder.parameters()])
        with torch.autocast("cpu"):
            batch = batch_at(0)
            objective(trainer.views(batch, torch.Generator()), batch.labels, batch.domains, torch.tensor(0.0))
        assert objective.terms[1].criterion.saw == ({torch.float32}, False)
        advance(trainer, 2)
    after = torch.cat([x.flatten() for x in objective.head.target_encoder.parameters()])
    assert set(inner) == {torch.bfloat16}
    assert after.dtype == torch.float32 and not after.equal(before)


def test_the_distance_of_fp16_zeros_is_finite():
    assert ssltk.cosine_distance(torch.zeros(1, 4).half(), torch.ones(1, 4).half()).tolist() == [2.0]


def test_the_rehearsal_leaves_no_trace_but_freezes_what_is_unused():
    method = assemble(trial({"constraints": {"subject": {}}}).recipe(), ssltk.Context())
    before = {name: value.clone() for name, value in method.objective.state_dict().items() if "lazy" not in name}
    rehearse(method, 32, CPU)
    assert all(method.objective.state_dict()[name].equal(value) for name, value in before.items())
    witness = method.objective.terms[1].criterion
    assert (witness.unused.weight.requires_grad, witness.lazy.weight.requires_grad) == (False, True)


@pytest.mark.parametrize(("progress", "expected"), [(0.0, 0.0), (0.1, 0.5), (0.4, 2.0), (0.9, 2.0)])
def test_a_ramp_is_linear(progress, expected):
    assert Weight(Weighting(weight=2.0, ramp=0.4))(torch.tensor(progress)).item() == pytest.approx(expected)


@pytest.mark.parametrize(
    ("bound", "measure", "expected"),
    [
        ({"at_most": 0.2}, 1.386294 - 1, 0.193147),
        ({"at_least": 1.0}, 0.6, 0.3),
        ({"at_most": 9}, 0, 0.01),
        ({"at_least": 999}, 0, 100),
    ],
)
def test_the_hand_worked_dual_step(bound, measure, expected):
    weight = Weight(Weighting(weight=0.1, dual_rate=0.5, **bound))
    weight.ascend(torch.tensor(float(measure)))
    assert weight.multiplier.item() == pytest.approx(expected, abs=1e-6)


def test_a_run_ends_at_a_bound_that_it_would_otherwise_break(train, tmp_path):
    (tmp_path / "energy.py").write_text(
        "import ssltk\n"
        "class Grow(ssltk.Head):\n"
        "    def forward(self, step): return (step.features('x1') - 2).square().mean()\n"
        "class Energy(ssltk.Constraint):\n"
        "    def forward(self, step): return step.features('x1').square().mean()\n"
        "@ssltk.hookimpl\n"
        "def ssltk_heads(): return {'grow': Grow}\n"
        "@ssltk.hookimpl\n"
        "def ssltk_constraints(): return {'energy': Energy}\n"
    )
    common = [
        "plugins=energy.py",
        "head.name=grow",
        "train.steps=300",
        "optimizer.lr=0.03",
        "views.count=1",
        "schedule.name=constant",
    ]
    train(*common, "constraints.energy.weight=0", "train.steps=100", "output=free")
    bound = train(*common, "constraints.energy={weight = 0.1, at_most = 1.0, dual_rate = 0.05}")["run"]["bounds"][
        "energy"
    ]
    assert fmean(line["energy"] for line in metrics_of("free")[-5:]) > 3
    # (x - 2)² + lambda x² is least at x = 2 / (1 + lambda), which is 1 when lambda is 1.
    assert (bound["measure"], bound["multiplier"]) == pytest.approx((1.0, 1.0), rel=0.1)


@pytest.mark.parametrize(("channels", "side"), [(3, 32), (4, 8), (7, 32), (7, 9), (12, 32)])
def test_a_narrow_strided_1x1_convolution_has_the_gradients_of_double_precision(channels, side):
    conv = torch.nn.Conv2d(channels, 16, 1, stride=2)
    exact, maps = copy.deepcopy(conv).double(), torch.randn(13, channels, side, side)
    to_channels_last(conv)
    avoid_onednn_faults(conv, torch.float32)
    conv(maps.contiguous(memory_format=torch.channels_last)).square().mean().backward()
    exact(maps.double()).square().mean().backward()
    torch.testing.assert_close(conv.weight.grad, exact.weight.grad.float())


def test_bf16_gradients_are_right_where_a_map_is_smaller_than_the_stride():
    conv = trial({}, torch.bfloat16).rehearsed().objective.encoder.stages[1][0]
    maps = torch.randn(60, 8, 1, 1)
    expected = torch.autograd.grad(conv(maps).square().sum(), conv.weight)
    for _ in range(5):
        torch.full((4096,), torch.nan)  # What uninitialised memory may hold.
        with torch.autocast("cpu"):
            output = conv(maps)
        torch.testing.assert_close(torch.autograd.grad(output.float().square().sum(), conv.weight), expected)
