"""Learning from a frozen teacher, and from some labels beside a pretext task."""

from dataclasses import replace

import pytest
import timm
import torch
import torch.nn.functional as F
from collection import given_step, metrics_of
from comparing import assert_same

from ssltk import Batch, Context, UserError, View
from ssltk.constraints.supervised import Supervised
from ssltk.contracts.context import Names
from ssltk.heads.distill import Distill, Teacher, whitening
from ssltk.inference.card import load_encoder


@pytest.fixture
def vit():
    return timm.create_model("test_vit", img_size=32, depth=1, num_classes=0).eval()


@pytest.fixture
def context(vit):
    """Whatever teacher is asked for, it is `vit`."""
    teacher = load_encoder(vit, 32)
    return Context(views={"x1": 16}, layers={"features": (6,)}, load_encoder=lambda *_: teacher)


@torch.no_grad()
def features_of(vit, pixels):
    return vit((F.interpolate(pixels, 32, mode="bicubic", antialias=True).clamp(0, 1) - 0.5) / 0.5)


def test_with_a_stream_the_teacher_sees_the_students_view_at_its_own_size(vit, context):
    head, pixels, student = Distill(context), torch.rand(12, 3, 16, 16), torch.randn(12, 6, requires_grad=True)
    teacher = features_of(vit, pixels)
    theirs = 2 - 2 * F.cosine_similarity(head.translator(student), teacher - teacher.mean(0)).mean()
    assert_same(head(given_step(features={"x1": student}, views={"x1": View(pixels)})), theirs, [student])


def test_with_a_cached_set_each_image_gets_the_features_of_its_whole_canvas(vit, context):
    head, canvases = Distill(context, whiten=0), torch.randint(256, (20, 3, 24, 24), dtype=torch.uint8)
    head.prepare(map(Batch.of, canvases.split(15)))
    teacher, student = features_of(vit, canvases / 255), torch.randn(3, 6, requires_grad=True)
    step = given_step(features={"x1": student})  # It has no pixels, so the teacher cannot run.
    step.indices = torch.tensor([17, 2, 9])
    theirs = 2 - 2 * F.cosine_similarity(head.translator(student), (teacher - teacher.mean(0))[[17, 2, 9]]).mean()
    assert_same(head(step), theirs, [student])
    assert set(head.state_dict()) == {"translator.weight", "translator.bias"}


@pytest.mark.parametrize(("share", "ratio"), [(0, 2), (0.5, 2**0.5), (1, 1)])
def test_whitening_evens_out_the_directions_and_invents_none(share, ratio):
    features = 7 + torch.tensor([[1.0, 0, 0], [-1, 0, 0]] * 4 + [[0, 1, 0], [0, -1, 0]])
    first, second, third = (F.normalize(features - features.mean(0)) @ whitening(features, share)).norm(dim=0)
    assert (first / second, third) == pytest.approx((ratio, 0))


@pytest.mark.parametrize(("has", "chosen", "shown"), [(1, None, [0, 0, 0]), (13, (3, 2, 1), [3, 2, 1])])
def test_a_teacher_of_pictures_sees_one_band_as_grey_and_otherwise_the_chosen_bands(vit, context, has, chosen, shown):
    teacher, pixels = Teacher(replace(context, channels=has), "vit", None, chosen), torch.rand(2, has, 16, 16)
    torch.testing.assert_close(teacher(pixels), features_of(vit, pixels[:, shown]))


@pytest.mark.parametrize("chosen", [None, (0, 1), (0, 1, 13)])
def test_a_teacher_whose_channels_differ_asks_which_to_see(context, chosen):
    with pytest.raises(UserError, match=r"takes 3 channels, and the images have 13. Set channels .* from 0 to 12"):
        Distill(replace(context, channels=13), channels=chosen)


@pytest.mark.parametrize(
    "overrides",
    [
        ["head.name=distill", "head.teacher={}"],
        ["constraints.distill.teacher={}", "data.cache=false", "data.workers=0"],
    ],
    ids=["a head, cached", "a constraint, streamed"],
)
def test_a_run_teaches(train, finished, overrides):
    gentle = [
        "views.augmentations.crop.scale=[0.8, 1.0]",
        "views.augmentations.color_jitter=false",
        "views.augmentations.grayscale=false",
        "train.log_every=6",
    ]
    train(*(override.format(finished) for override in overrides), "train.steps=60", "optimizer.lr=0.01", *gentle)
    losses = [line["distill"] for line in metrics_of("run")]
    assert losses[-1] < 0.75 * losses[0]


def test_the_supervised_constraint_costs_nothing_in_a_batch_with_no_labels():
    constraint = Supervised(Context(Names(classes=("a", "b", "c")), layers={"features": (6,)}))
    features = torch.randn(4, 6, requires_grad=True)
    step = given_step(features={"x1": features})
    step.labels[:] = -1
    assert_same(constraint(step), 0 * features.sum(), [features])


def test_the_supervised_constraint_refuses_one_class():
    with pytest.raises(UserError, match=r"two classes in data\.train, which has only 'cat'"):
        Supervised(Context(Names(classes=("cat",)), layers={"features": (6,)}))
