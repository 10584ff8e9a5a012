"""ssltk.testing passes every shipped component, and fails each kind of faulty one."""

import itertools
import random
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from marked import fit_briefly

import ssltk
from ssltk import testing
from ssltk.registry import Registry
from ssltk.testing import processes
from ssltk.testing.trial import narrow_head

REGISTRY = Registry()
# encoders/test_transformers.py checks the encoder that needs that library.
SHIPPED = [entry for entry in REGISTRY.entries if not entry.third_party and entry.name != "transformers"]
OPTIONS = {"view_generator": {"size": 32}, "encoder": {"model": "test_resnet"}, "constraint": {"same_gradients": True}}


@pytest.mark.parametrize("entry", SHIPPED, ids=lambda entry: f"{entry.kind}-{entry.name}")
def test_a_shipped_component_conforms(entry, monkeypatch):
    fit_briefly(monkeypatch)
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


class Counting(Forgetful):
    """It survives a checkpoint, and its count does not show in the loss for a long while."""

    replayable = True

    def forward(self, step):
        return step.features("x1").mean() * (self.seen < 1000)

    def get_extra_state(self):
        return self.seen

    def set_extra_state(self, state):
        self.seen = state


class CountingOutside(ssltk.Head):
    replayable = True

    def __init__(self, context):
        super().__init__()
        self.steps = itertools.count()

    def forward(self, step):
        return step.features("x1").mean() + next(self.steps)


class Rebinding(ssltk.Head):
    replayable = True

    def __init__(self, context):
        super().__init__()
        self.register_buffer("centre", torch.zeros(()))

    def forward(self, step):
        return (step.features("x1") - self.centre).square().mean()

    def after_step(self, step):
        self.centre = 0.9 * self.centre + 0.1 * step.features("x1").mean()


class Homeless(ssltk.Head):
    def forward(self, step):
        features = step.features("x1")
        return (features - torch.ones(features.shape[1])).square().mean()


class ReadingLater(ssltk.Constraint):
    replayable = True

    def forward(self, step):
        return step.features("x1").mean()

    def after_step(self, step):
        step.progress.tolist()


class Picking(ssltk.Augmentation):
    replayable = True

    def draw(self, batch, generator):
        return {"chosen": torch.rand(len(batch), generator=generator) < 0.5}

    def apply(self, pixels, parameters):
        pixels = pixels.clone()
        pixels[parameters["chosen"]] = 1 - pixels[parameters["chosen"]]
        return pixels


class Drawing(ssltk.Head):
    def forward(self, step):
        features = step.features("x1")
        return (features * torch.rand_like(features)).mean()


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
        (lambda cls: testing.check_head(cls, same_gradients=True), Drawing, "Use step.random"),
        (testing.check_head, Counting, "replayable, but changes self.seen"),
        (testing.check_head, CountingOutside, "replayable, but.*loss differs from a plain step's"),
        (testing.check_head, Rebinding, "replayable, but changes self.centre"),
        (testing.check_head, type("Claiming", (Syncing,), {"replayable": True}), "replayable, but.*`if tensor`"),
        (testing.check_head, Homeless, "fails on a GPU.*same device"),
        (testing.check_constraint, ReadingLater, r"replayable, but.*\.tolist"),
        (testing.check_augmentation, Picking, "replayable, but.*indexing by a mask"),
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


def test_a_process_that_traced_before_its_first_backward_pass_is_not_forked():
    program = """
import torch
from ssltk.testing.processes import can_fork
torch.export.export(torch.nn.Linear(2, 2), (torch.ones(1, 2),))
torch.ones(1, requires_grad=True).backward()
print(can_fork() and torch.backends.cuda.is_built())  # A build without CUDA starts no threads.
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "False"


def test_a_class_from_a_plugin_file_is_checked_where_processes_must_be_spawned(monkeypatch):
    Path("idea.py").write_text(
        "import ssltk\n"
        "def loss(features): return features.square().mean()\n"
        "class Idea(ssltk.Head):\n"
        "    def forward(self, step):\n"
        "        return loss(step.features('x1'))\n"
        "@ssltk.hookimpl\n"
        "def ssltk_heads(): return {'idea': Idea}\n"
    )
    started, spawned = [], processes._spawned
    monkeypatch.setattr(processes, "can_fork", lambda: False)
    monkeypatch.setattr(processes, "_spawned", lambda *arguments: (started.append(1), spawned(*arguments))[1])
    testing.check_head(Registry(["idea.py"]).find("head", "idea"), same_gradients=True)
    assert started == [1]
