"""Each mistake is one message that names the cause, before anything is written."""

from pathlib import Path

import pytest

import ssltk
from ssltk import UserError

ROTNET = ["views.name=rotations", "views.size=16", "head.name=rotnet"]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["train.epoch=3"], "command line: train.epoch: unknown option 'epoch'. Did you mean 'epochs'"),
        (["trian.steps=3"], "Did you mean 'train'"),
        (["batch_size=3"], "did you mean 'train.batch_size'"),
        (["train.steps"], "Write key=value"),
        (["train.steps=0"], "train.steps: 0 is not valid: should be greater than 0"),
        (["train.steps=true"], "should be a valid integer"),
        (["train.steps=2", "train.epochs=2"], "not both"),
        (["optimizer.lr=nan"], "optimizer.lr"),
        (["head=simsiam"], 'head.name = "simsiam"'),
        (["head.name=byoll"], "head.name: unknown head 'byoll'. Did you mean 'byol'"),
        (["head.momentun=0.9"], "Did you mean 'momentum'"),
        (["constraints.r2z={}"], "Did you mean 'r2s'"),
        (["constraints.r2z=false"], "Did you mean 'r2s'"),
        (["constraints.knn={}"], "'knn' is one of the evaluators"),
        (["constraints.r2s={at_most=1, at_least=0}"], "not both"),
        (["views.augmentations.crop.scale=[0.9, 0.2]"], "smaller number should come first"),
        (["views.augmentations.flipp={}"], "Did you mean 'flip'"),
        (["views.each.x2.augmentations.blur.q=1"], "views.each.x2: augmentations.blur.q: unknown option"),
        (["views.each.x9.size=8"], "unknown view 'x9'"),
        (["optimizer.name=adamx"], "Did you mean 'adam"),
        (["optimizer.args.beta=1"], "Did you mean 'betas'"),
        (["encoder.model=resnet188"], "Did you mean 'resnet18'"),
        (["encoder.args.widht=3"], "timm cannot build resnet10t"),
        (["encoder.model=ssltk_alexnet"], "cannot take images of 16 px"),
        (["encoder.freeze=fc"], "no gradient reaches it"),
        (["data.train=nowhere"], "data.train: there is nothing at .*nowhere"),
        (["data.val=nowhere"], "data.val: there is nothing at"),
        (["data.train=sample:fashon/train"], "Did you mean 'sample:fashion/train'"),
        (["data.train=pipe:touch owned"], "never does"),
        (["plugins=missing.py"], "no Python file"),
        (["constraints.r3s={}"], "constraints.r3s: reads the view 'x3'.*views.rotated = true"),
        (["constraints.rotation_pl={}"], "constraints.rotation_pl: .*views.rotated = true"),
        (["head.name=simclr", "constraints.r2s={}"], "constraints.r2s: reads the head's predictor"),
        ([*ROTNET, "constraints.r2s={}"], "constraints.r2s: reads the head's projector"),
        (["head.name=rotnet"], 'views.name = "rotations"'),
        (["head.name=aet"], 'views.name = "projective"'),
        (["data.layout=flat", "head.name=supervised"], "needs labels"),
        (["data.val=false", "schedule.name=plateau"], "data.val, which is not set"),
        (["data.layout=class", "constraints.domain_adversary={}"], "at least two domains, and data.train has none"),
        (["train.batch_size=3", "constraints.mutual_information={}"], "Set train.batch_size to 4"),
        (
            ["constraints.mutual_information.layer=conv4"],
            "unknown layer 'conv4'.*Available: patches, act1, layer1, layer2",
        ),
        (["evaluators.svm.layers=fc7"], "evaluators.svm.layers: unknown layer 'fc7'.*layer4"),
    ],
    ids=lambda value: " ".join(value) if isinstance(value, list) else "",
)
def test_a_mistake_is_named_before_any_training(train, overrides, message):
    with pytest.raises(UserError, match=message):
        train(*overrides)
    assert not list(Path().iterdir())


def test_the_message_names_the_file_that_holds_the_mistake(tiny):
    Path("parent.toml").write_text(f'extends = "{tiny}"\n[head]\nmomentun = 0.9')
    Path("child.toml").write_text('extends = "parent.toml"\n[head]\nmargin = 0.1')
    with pytest.raises(UserError, match=r"^parent\.toml: head\.momentun: unknown option"):
        ssltk.train("child.toml")


def test_one_domain_is_too_few_for_the_adversary(train, images):
    with pytest.raises(UserError, match="only 'day'"):
        train(f"data.train={{day = '{images}/train/day'}}", "constraints.domain_adversary={}")


def test_a_balanced_batch_must_hold_two_of_each_domain(train):
    with pytest.raises(UserError, match="cannot hold two images for each of 2 domains"):
        train("data.balance_domains=true", "train.batch_size=3")


def test_scoring_on_the_training_set_is_refused(train, images):
    with pytest.raises(UserError, match="inflated"):
        train(f"data.val={images}/train")
