"""ssltk.testing passes every shipped component, and fails each kind of faulty one."""

import random

import pytest
import torch

import ssltk
from ssltk import testing
from ssltk.registry import Registry
from ssltk.testing.trial import narrow_head

REGISTRY = Registry()
SHIPPED = [entry for entry in REGISTRY.entries if entry.package.startswith("ssltk_") or entry.package == "ssltk"]
OPTIONS = {"view_generator": {"size": 32}, "encoder": {"model": "test_resnet"}, "constraint": {"same_gradients": True}}


@pytest.mark.parametrize("entry", SHIPPED, ids=lambda entry: entry.name)
def test_a_shipped_component_conforms(entry):
    options = OPTIONS.get(entry.kind, {})
    if entry.kind == "head":
        options = narrow_head(REGISTRY, entry.name) | {"same_gradients": True}
        del options["name"]
    getattr(testing, f"check_{entry.kind}")(entry.cls, **options)


def test_the_queue_and_the_nce_estimator_conform():
    moco, information = REGISTRY.find("head", "moco"), REGISTRY.find("constraint", "mutual_information")
    testing.check_head(moco, same_gradients=True, queue=24, predictor=False, hidden_dim=16, projection_dim=8)
    testing.check_constraint(information, same_gradients=True, estimator="nce", hidden_dim=16, at_least=1.0)


class Detached(ssltk.Head):
    def forward(self, step):
        return step.features("x1").detach().mean()


class NotFinite(ssltk.Head):
    def forward(self, step):
        return (-step.features("x1").abs()).log().mean()


class Forgetful(ssltk.Head):
    seen = 0

    def forward(self, step):
        return step.features("x1").mean() + self.seen

    def after_step(self, step):
        self.seen += 1


class Syncing(ssltk.Head):
    def forward(self, step):
        loss = step.features("x1").mean()
        return loss if loss > 0 else -loss


class Ungathered(ssltk.Head):
    def forward(self, step):
        return step.features("x1").std(0).mean()


class Demanding(ssltk.Constraint):
    def forward(self, step):
        return step.features("x99").mean()


class Unseeded(ssltk.Augmentation):
    def draw(self, batch, generator):
        return {"gain": torch.rand(len(batch))}


class InPlace(ssltk.Augmentation):
    def draw(self, batch, generator):
        return {}

    def apply(self, pixels, parameters):
        return pixels.mul_(0.5)


class Unsized(ssltk.ViewGenerator):
    pass


class Unexportable(ssltk.Encoder):
    def __init__(self, context):
        super().__init__()
        self.linear, self.gain = torch.nn.Linear(3, 4), 1 + random.random()

    def forward(self, pixels):
        return {"features": self.linear(pixels.mean((2, 3))) * self.gain}


class Meddling(ssltk.Evaluator):
    def score(self, train, val):
        return {"mean": train.vectors.add_(1).mean()}


@pytest.mark.parametrize(
    ("check", "cls", "advice"),
    [
        (testing.check_head, Detached, "no gradient reaches"),
        (testing.check_head, NotFinite, "its loss is .*nan"),
        (testing.check_head, Forgetful, "register_buffer"),
        (testing.check_head, Syncing, "breaks the graph.*test_conformance.py"),
        (lambda cls: testing.check_head(cls, same_gradients=True), Ungathered, "Use step.gather"),
        (testing.check_constraint, Demanding, "every head refuses it: reads the view 'x99'"),
        (testing.check_constraint, Detached, "subclass of ssltk.Constraint"),
        (testing.check_augmentation, Unseeded, "ignores the generator"),
        (testing.check_augmentation, InPlace, "changes its arguments"),
        (testing.check_view_generator, Unsized, "set self.sizes"),
        (testing.check_encoder, Unexportable, "gives other features"),
        (testing.check_evaluator, Meddling, "changes the features"),
    ],
)
def test_a_faulty_component_is_told_what_to_change(check, cls, advice):
    random.seed(0)
    with pytest.raises(AssertionError, match=advice):
        check(cls)
