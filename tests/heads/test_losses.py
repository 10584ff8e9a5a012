"""Each head's loss and gradients against lightly's, or torch's where lightly has no such loss."""

import pytest
import torch
import torch.nn.functional as F
from collection import given_step
from comparing import assert_same
from torch import nn

from ssltk import Context, View
from ssltk.contracts.context import Names
from ssltk.heads import aet, barlow_twins, byol, dino, moco, rotnet, simclr, simsiam, supervised, vicreg
from ssltk.layers import MovingAverage

losses = pytest.importorskip("lightly.loss")
CONTEXT = Context(Names(classes=("a", "b", "c")), views={"x1": 8, "x2": 8}, layers={"features": (6,)})
NARROW = {"hidden_dim": 4, "projection_dim": 6}


def pair(grad=True):
    return {view: torch.randn(12, 6, requires_grad=grad) for view in ("x1", "x2")}


def test_byol_is_four_plus_twice_lightlys_two_negative_cosines():
    p, t, cosine = pair(), pair(False), losses.NegativeCosineSimilarity()
    theirs = 4 + 2 * (cosine(p["x1"], t["x2"]) + cosine(p["x2"], t["x1"]))
    assert_same(byol.Byol(CONTEXT, **NARROW)(given_step(prediction=p, target=t)), theirs, p.values())


def test_simsiam_is_four_plus_four_times_the_published_loss_and_stops_the_gradient():
    head, z, cosine = (
        simsiam.SimSiam(CONTEXT, projection_dim=6, predictor_dim=4),
        pair(),
        losses.NegativeCosineSimilarity(),
    )
    published = (
        cosine(head.predictor(z["x1"]), z["x2"].detach()) + cosine(head.predictor(z["x2"]), z["x1"].detach())
    ) / 2
    assert_same(head(given_step(head, projection=z)), 4 + 4 * published, z.values())


def test_the_margin_hinges_each_image_and_not_the_mean():
    head = byol.Byol(CONTEXT, **NARROW, pairs=(("x1", "x2"),), margin=0.5)
    p, t = torch.tensor([[1.0, 0], [3, 4]]), torch.tensor([[0.0, 1], [0, 1]])  # D is 2 and 0.4.
    assert head(given_step(prediction={"x1": p}, target={"x2": t})).item() == pytest.approx(0.75)


@pytest.mark.parametrize(
    ("cls", "reference"),
    [
        (simclr.SimClr, lambda: losses.NTXentLoss(temperature=0.2)),
        (barlow_twins.BarlowTwins, lambda: losses.BarlowTwinsLoss(lambda_param=0.0051)),
        (vicreg.VicReg, lambda: losses.VICRegLoss()),
    ],
)
def test_a_head_on_two_projections(cls, reference):
    z = pair()
    assert_same(cls(CONTEXT, **NARROW)(given_step(projection=z)), reference()(*z.values()), z.values())


def info_nce(queries, keys, negatives):
    loss = losses.NTXentLoss(temperature=0.2, memory_bank_size=negatives.shape)
    loss.memory_bank.bank = F.normalize(negatives)
    return loss(queries, keys)


def test_moco_v3_has_the_other_images_keys_as_negatives():
    q, k = pair(), pair(False)
    terms = [
        info_nce(q[a][[row]], k[b][[row]], k[b][torch.arange(12) != row])
        for a, b in (("x1", "x2"), ("x2", "x1"))
        for row in range(12)
    ]
    assert_same(moco.MoCo(CONTEXT, **NARROW)(given_step(prediction=q, target=k)), torch.stack(terms).mean(), q.values())


def test_moco_can_standardize_its_projections():
    z = moco.MoCo(CONTEXT, **NARROW, standardize=True).projector(5 + 3 * torch.randn(200, 6))
    torch.testing.assert_close(torch.var_mean(z, 0, correction=0), (torch.ones(6), torch.zeros(6)), atol=2e-3, rtol=0)


def test_moco_v2_has_a_queue_of_the_latest_keys():
    head, q, k = moco.MoCo(CONTEXT, **NARROW, queue=20, predictor=False, pairs=(("x1", "x2"),)), pair(), pair(False)
    step, before = given_step(projection=q, target=k), head.queue.clone()
    assert_same(head(step), info_nce(q["x1"], k["x2"], before), [q["x1"]])
    step.encoder = nn.Linear(1, 1)
    head.target_encoder = MovingAverage(step.encoder, 0.9)
    head.after_step(step)
    torch.testing.assert_close(head.queue, torch.cat([F.normalize(k["x2"]), before[:8]]))


def test_dino_with_multi_crop_before_and_after_its_centre_moves():
    context = Context(views={"x1": 8, "x2": 8, "local1": 4}, layers={"features": (6,)}, encoder=nn.Linear(1, 1))
    head, theirs = dino.Dino(context, **NARROW, prototypes=10), losses.DINOLoss(output_dim=10)
    for progress, temperature in ((0.05, 0.055), (0.5, 0.07)):
        z, t = pair() | {"local1": torch.randn(12, 6, requires_grad=True)}, pair(False)
        step = given_step(projection=z, target=t, progress=progress)
        teacher, student = [head.target_prototypes(x) for x in t.values()], [head.prototypes(x) for x in z.values()]
        assert_same(head(step), theirs(teacher, student, teacher_temp=temperature), z.values())
        step.encoder = context.encoder
        head.after_step(step)


def test_the_supervised_head_is_cross_entropy_over_the_labelled_images():
    head, features = supervised.Supervised(CONTEXT), pair()
    step = given_step(features=features)
    step.labels[:3] = -1
    assert_same(head(step), F.cross_entropy(head.classifier(features["x1"][3:]), step.labels[3:]), [features["x1"]])


def test_rotnet_is_cross_entropy_over_the_turned_views():
    context = Context(
        views=CONTEXT.views, layouts={x: {"quarter_turn.turns": None} for x in CONTEXT.views}, layers=CONTEXT.layers
    )
    head, features = rotnet.RotNet(context), pair()
    turns = {"x1": torch.full((12,), 0), "x2": torch.full((12,), 3)}
    step = given_step(
        features=features, views={view: View(None, {"quarter_turn.turns": x}) for view, x in turns.items()}
    )
    theirs = sum(F.cross_entropy(head.classifier(features[view]), turns[view]) for view in turns) / 2
    assert_same(head(step), theirs, features.values())


def test_aet_regresses_the_coefficients_from_both_images():
    head = aet.Aet(Context(layouts={"warped": {"warp.homography": None}}, layers={"features": (1,)}))
    nn.init.zeros_(head.regressor.bias)
    head.regressor.weight.data = torch.tensor([[1.0, -1.0]] * 8)
    features = {"x1": torch.tensor([[5.0]]), "warped": torch.tensor([[2.0]])}
    views = {"warped": View(None, {"warp.homography": torch.tensor([[3.0] * 4 + [1.0] * 4])})}
    assert head(given_step(features=features, views=views)).item() == pytest.approx(2.0)


@pytest.mark.parametrize(("progress", "expected"), [(0.0, 0.1), (0.5, 0.05), (1.0, 0.0)])
def test_the_moving_averages_momentum_rises_to_one_along_a_cosine(progress, expected):
    online = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(online.weight)
    average = MovingAverage(online, 0.9)
    nn.init.ones_(online.weight)
    average.follow(online, progress)
    assert average.module.weight.item() == pytest.approx(expected)


def test_byol_can_keep_its_momentum_constant():
    context = Context(layers={"features": (6,)}, encoder=nn.Linear(1, 1, bias=False))
    nn.init.zeros_(context.encoder.weight)
    head, step = byol.Byol(context, **NARROW, final_momentum=0.99), given_step(projection=pair(), progress=0.9)
    step.encoder = context.encoder
    nn.init.ones_(context.encoder.weight)
    head.after_step(step)
    assert head.target_encoder.module.weight.item() == pytest.approx(0.01)


def test_moco_says_when_its_queue_holds_an_images_own_past_keys():
    context = Context(layers={"features": (6,)}, images=100)
    assert moco.MoCo(context, **NARROW, queue=50).review({}, {}) == []
    [note] = moco.MoCo(context, **NARROW, queue=300).review({}, {})
    assert "300" in note and "at most 50" in note
