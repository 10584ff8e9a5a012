"""The heads and constraints that take any number of views, or a queue, against lightly's losses."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from collection import given_step
from comparing import assert_same

from ssltk import Context, UserError
from ssltk.constraints import koleo, sigreg
from ssltk.heads import dino, lejepa, nnclr, simclr, simsiam, swav

losses = pytest.importorskip("lightly.loss")
modules = pytest.importorskip("lightly.models.modules")
TWO = Context(views={"x1": 8, "x2": 8}, layers={"features": (6,)})
MULTI_CROP = replace(TWO, views={"x1": 8, "x2": 8, "local1": 4, "local2": 4})
NARROW = {"hidden_dim": 4, "projection_dim": 6}


def vectors(context, images=12):
    return {view: torch.randn(images, 6, requires_grad=True) for view in context.views}


def test_simclr_pairs_each_large_view_with_every_other_view():
    z, nt_xent = vectors(MULTI_CROP), losses.NTXentLoss(temperature=0.2)
    pairs = [("x1", "x2"), ("x1", "local1"), ("x1", "local2"), ("x2", "local1"), ("x2", "local2")]
    theirs = sum(nt_xent(z[a], z[b]) for a, b in pairs) / 5
    assert_same(simclr.SimClr(MULTI_CROP, **NARROW)(given_step(projection=z)), theirs, z.values())


@pytest.mark.parametrize(
    ("context", "targets"),
    [
        (replace(TWO, views={"x1": 8, "x2": 8, "x3": 8}), [[1, 2], [0, 2], [0, 1]]),
        (MULTI_CROP, [[1], [0], [0, 1], [0, 1]]),
    ],
)
def test_simsiam_predicts_the_mean_of_the_other_large_views(context, targets):
    head, z = simsiam.SimSiam(context, projection_dim=6, predictor_dim=4), vectors(context)
    stacked, cosine = torch.stack([*z.values()]), losses.NegativeCosineSimilarity()
    terms = [cosine(head.predictor(x), stacked[of].mean(0).detach()) for x, of in zip(stacked, targets, strict=True)]
    assert_same(head(given_step(head, projection=z)), 4 + 4 * torch.stack(terms).mean(), z.values())


@pytest.mark.parametrize("cls", [simclr.SimClr, simsiam.SimSiam, swav.SwAV, lejepa.LeJepa])
def test_a_rotated_view_is_left_to_the_constraints_and_a_lone_view_is_refused(cls):
    rotated = replace(TWO, views={"x1": 8, "x2": 8, "x3": 8}, layouts={"x3": {"quarter_turn.turns": None}})
    head, z = cls(rotated, projection_dim=6), vectors(rotated)
    loss = head(given_step(head, features=z))
    getattr(loss, "loss", loss).backward()
    assert [view for view, x in z.items() if x.grad is not None] == ["x1", "x2"]
    with pytest.raises(UserError, match=r"has only x1. Set views.count"):
        cls(replace(TWO, views={"x1": 8}))


def test_swav_with_multi_crop_before_and_after_its_queue_starts():
    head = swav.SwAV(MULTI_CROP, **NARROW, prototypes=10, queue=24, queue_start=0.5)
    past = []
    for progress in (0.1, 0.4, 0.6):
        z = vectors(MULTI_CROP)
        step = given_step(projection=z, progress=progress)
        scores = [F.normalize(x) @ F.normalize(head.prototypes.weight).T for x in z.values()]
        queues = [torch.cat([batch[index] for batch in past]) for index in range(2)] if progress > 0.5 else None
        theirs = losses.SwaVLoss()(scores[:2], scores[2:], queues)
        assert_same(head(step), theirs, [*z.values(), head.prototypes.weight])
        with torch.no_grad():
            head.after_step(step)
        past.append(scores)


def test_sinkhorn_survives_scores_whose_exponential_overflows():
    choice = swav.sinkhorn(torch.tensor([[1000.0, 0.0], [0.0, 1000.0]]), 3)
    torch.testing.assert_close(choice, torch.eye(2))


@pytest.mark.parametrize("cls", [swav.SwAV, dino.Dino])
@pytest.mark.parametrize(("progress", "learns"), [(0.05, False), (0.15, True)])
def test_prototypes_stand_still_until_their_start(cls, progress, learns):
    head, z = cls(TWO, **NARROW, prototypes=10, prototypes_start=0.1), vectors(TWO)
    head(given_step(projection=z, target={view: x.detach() for view, x in z.items()}, progress=progress)).backward()
    assert head.prototypes.weight.grad.any() == learns
    assert z["x1"].grad.any()


def test_nnclr_is_nt_xent_with_the_neighbours_from_lightlys_bank():
    head, z, p = nnclr.NnClr(TWO, **NARROW, queue=30), vectors(TWO), vectors(TWO)
    bank, nt_xent = modules.NNMemoryBankModule(size=(30, 6)), losses.NTXentLoss(temperature=0.1)
    bank.bank = head.queue.clone()
    theirs = (nt_xent(bank(z["x1"].detach()), p["x2"]) + nt_xent(bank(z["x2"].detach()), p["x1"])) / 2
    assert_same(head(given_step(head, projection=z, prediction=p)), theirs, p.values())


@torch.no_grad()
def test_in_nnclr_no_image_is_its_own_neighbour():
    head, z = nnclr.NnClr(replace(TWO, images=24), **NARROW, queue=1000), vectors(TWO)
    assert len(head.queue) == 12
    steps = [given_step(head, projection=z) for _ in range(2)]
    for step in steps:
        step.indices = torch.arange(12)
    head.after_step(steps[0])
    unit = F.normalize(z["x1"])
    torch.testing.assert_close(steps[1].target("x1"), unit[(unit @ unit.T).fill_diagonal_(-2).argmax(1)])


def test_lejepa_with_multi_crop():
    head, features = lejepa.LeJepa(MULTI_CROP, **NARROW), vectors(MULTI_CROP)
    z = head.projector(torch.cat([*features.values()])).view(4, 12, 6)
    torch.manual_seed(0)  # As the step's generator is, so that both draw the same directions.
    theirs = losses.LeJEPALoss()(global_proj=z[:2], local_proj=z[2:])
    assert_same(head(given_step(features=features)), theirs, features.values())


@pytest.mark.parametrize(("projection_dim", "read"), [(6, "projection"), (None, "features")])
def test_sigreg_acts_on_the_projection_if_there_is_one(projection_dim, read):
    z, constraint = vectors(TWO), sigreg.SigReg(replace(TWO, head_projection_dim=projection_dim), views=("x1", "x2"))
    torch.manual_seed(0)
    assert_same(constraint(given_step(**{read: z})), losses.SIGReg()(torch.stack([*z.values()])), z.values())


def test_koleo_takes_each_view_apart():
    features = vectors(TWO)
    theirs = sum(losses.KoLeoLoss()(x) for x in features.values()) / 2
    assert_same(koleo.KoLeo(TWO, views=("x1", "x2"))(given_step(features=features)), theirs, features.values())


def test_koleo_and_its_gradient_are_finite_for_copies_of_an_image():
    features = torch.ones(4, 6, requires_grad=True)
    loss = koleo.KoLeo(TWO)(given_step(features={"x1": features}))
    assert loss.isfinite()
    assert torch.autograd.grad(loss, features)[0].isfinite().all()
