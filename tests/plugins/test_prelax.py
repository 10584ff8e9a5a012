import math

import pytest
import torch
from collection import given_step
from ssltk_predictive import AugmentationPL, RotationPL
from ssltk_residual import R2S, R3S
from torch import nn

import ssltk
from ssltk.testing.trial import Trial, batch_at, registry_with


def worked_step(predictor=None):
    head = ssltk.Head()
    head.predictor = predictor or nn.Identity()
    z = {"x1": torch.tensor([[1.0, 0]]), "x2": torch.tensor([[0.0, 1]]), "x3": torch.tensor([[3.0, 4]])}
    return given_step(head, projection=z, target=z)


@pytest.mark.parametrize(
    ("alpha", "r2s", "reverse", "r3s"), [(0, 2, 2, 0.4), (0.5, 0.585786, 2.632456, 0.585786), (1, 0, 2.894427, 2)]
)
def test_the_hand_worked_residual_losses(alpha, r2s, reverse, r3s):
    terms = [R2S(None, alpha=alpha, literal=True, reverse=x) for x in (False, True)] + [R3S(None, alpha=alpha)]
    assert [term(worked_step()).item() for term in terms] == pytest.approx([r2s, reverse, r3s], abs=1e-6)


def test_the_residual_goes_through_the_predictor_on_its_own():
    # With G = abs, G(z1) - G(z1 - z2) = (0, -1), which is opposite to t2. G(z1) - (G(z1) - G(z2)) would equal t2.
    assert R2S(None, alpha=1, literal=True)(worked_step(torch.abs)).item() == pytest.approx(4)


def test_r2s_subtracts_unit_vectors_whatever_the_predictors_scale():
    # (1, 0) - 0.3 (1, -1) / sqrt 2 = (0.787868, 0.212132), whose cosine with t2 = (0, 1) is 0.259989.
    losses = [R2S(None)(worked_step(lambda z, scale=scale: scale * z)).item() for scale in (1, 50)]
    assert losses == pytest.approx([1.480022] * 2, abs=1e-5)


@pytest.mark.parametrize("literal", [False, True])
def test_only_the_literal_r2s_can_learn_to_read_the_targets_view(literal):
    step = worked_step()
    z1, z2 = (step.projection(view).requires_grad_() for view in ("x1", "x2"))
    step.cache["target:x2"] = z2.detach()
    R2S(None, literal=literal)(step).backward()
    assert z1.grad.any()
    assert (z2.grad is not None) == literal


@pytest.mark.parametrize("name", ["byol", "simsiam"])
def test_alpha_zero_without_pl_is_the_base_method_in_loss_and_gradients(name):
    def outcome(head, constraints):
        changes = {"head": {"name": name, "projection_dim": 16, **head}, "constraints": constraints}
        method, batch = Trial(registry_with("constraint", R2S), changes).rehearsed(), batch_at(0)
        views = method.views(batch, torch.Generator().manual_seed(0))
        loss = method.objective(views, batch.labels, batch.domains, torch.tensor(0.0)).loss
        loss.backward()
        return loss, {key: x.grad for key, x in method.objective.named_parameters() if x.grad is not None}

    base = outcome({}, {})
    torch.testing.assert_close(outcome({"pairs": [["x2", "x1"]]}, {"r2s": {"alpha": 0, "weight": 1}}), base)
    assert not outcome({"pairs": [["x2", "x1"]]}, {"r2s": {"alpha": 1, "weight": 1}})[0].allclose(base[0])


def answering(constraint, outputs):
    constraint.network = nn.Linear(2, len(outputs))
    constraint.network.weight.data.zero_()
    constraint.network.bias.data = torch.tensor(outputs)
    return constraint


@pytest.mark.parametrize(("difference", "expected"), [(False, 5 + math.log(4 / 3)), (True, 1 + math.log(4))])
def test_pl_predicts_whatever_the_augmentations_declare(difference, expected):
    layout = {"mine.amount": ssltk.Continuous(2), "mine.on": ssltk.Discrete(2)}
    context = ssltk.Context(views={"x1": 8, "x2": 8}, layouts={"x1": layout, "x2": layout}, head_projection_dim=2)
    step = worked_step()
    for view, amount in (("x1", [1.0, 2.0]), ("x2", [1.0, 1.0])):
        step.views[view] = ssltk.View(None, {"mine.amount": torch.tensor([amount]), "mine.on": torch.tensor([1])})
    constraint = answering(
        AugmentationPL(context, space="projection", difference=difference), [0.0, 0.0, 0.0, math.log(3)]
    )
    assert constraint(step).loss.item() == pytest.approx(expected)


def test_rotation_pl_classifies_z3_minus_z1():
    context = ssltk.Context(views={"x3": 8}, layouts={"x3": {"quarter_turn.turns": None}}, head_projection_dim=2)
    constraint, step = answering(RotationPL(context, space="projection"), [0.0] * 4), worked_step()
    constraint.network.weight.data[:2] = torch.eye(2)  # The logits are (2, 4, 0, 0).
    step.views["x3"] = ssltk.View(None, {"quarter_turn.turns": torch.tensor([1])})
    assert constraint(step).loss.item() == pytest.approx(math.log(math.e**2 + math.e**4 + 2) - 4)


def test_by_default_the_residual_is_between_features_and_needs_no_projector():
    context = ssltk.Context(views={"x3": 8}, layouts={"x3": {"quarter_turn.turns": None}}, layers={"features": (2,)})
    constraint = answering(RotationPL(context), [0.0] * 4)
    constraint.network.weight.data[:2] = torch.eye(2)  # The logits are (1, -1, 0, 0).
    views = {"x3": ssltk.View(None, {"quarter_turn.turns": torch.tensor([0])})}
    step = given_step(views=views, features={"x1": torch.tensor([[1.0, 2]]), "x3": torch.tensor([[2.0, 1]])})
    assert constraint(step).loss.item() == pytest.approx(math.log(math.e + 1 / math.e + 2) - 1)
