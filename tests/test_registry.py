from importlib import metadata
from pathlib import Path

import pytest
from collection import metrics_of

from ssltk import UserError
from ssltk.registry import Registry

TEMPLATE = """
import torch
import ssltk

class Mine(ssltk.Constraint):
    def __init__(self, context, *, {option}: float = 1.0):
        super().__init__()

    def forward(self, step):
        features = step.features("x1")
        return {result}

{decorator}
def {hook}():
    return {{"{name}": {cls}}}
"""


def source(**changes):
    usual = {
        "option": "scale",
        "result": "features.mean()",
        "decorator": "@ssltk.hookimpl",
        "hook": "ssltk_constraints",
    }
    return TEMPLATE.format(**usual | {"name": "mine", "cls": "Mine"} | changes)


def test_an_installed_plugin_trains(install, train):
    install("acme", source())
    train("constraints.mine.scale=2")
    assert "mine" in metrics_of("run")[0]
    assert [(x.package, x.version) for x in Registry().entries if x.name == "mine"] == [("acme", "1.2")]


def test_a_local_plugin_does_not_outlive_its_run(train):
    Path("idea.py").write_text(source())
    train("plugins=idea.py", "constraints.mine={}")
    with pytest.raises(UserError, match="unknown constraint 'mine'"):
        train("constraints.mine={}", "output=other")


@pytest.mark.parametrize(
    ("text", "fault"),
    [
        ("import not_there", "acme failed to load: ModuleNotFoundError: No module named 'not_there'"),
        ("raise SystemExit(3)", "acme failed to load: SystemExit"),
        (
            source(hook="ssltk_constraint"),
            "acme implements an unknown hook 'ssltk_constraint'. Did you mean 'ssltk_constraints'",
        ),
        (source(decorator=""), "acme defines ssltk_constraints without the @ssltk.hookimpl decorator"),
        (source(cls="torch.nn.ReLU"), "acme offers .*ReLU.* no subclass of ssltk.Constraint"),
    ],
    ids=range(5),
)
def test_a_broken_plugin_is_named_when_it_is_needed_and_otherwise_harmless(install, train, text, fault):
    install("acme", text)
    with pytest.raises(UserError, match=fault):
        train("constraints.mine={}")
    assert train("constraints.r2s={}")["run"]["steps"] == 4


def test_two_plugins_may_not_claim_one_name(install, train):
    install("acme", source(name="r2s"))
    with pytest.raises(UserError, match="'r2s' is claimed by acme and ssltk_residual"):
        train("constraints.r2s={}")
    assert train()["run"]["steps"] == 4


@pytest.mark.parametrize(
    ("changes", "fault"),
    [
        ({"result": "features"}, r"Mine \(from acme\) returned a loss of shape \[13, 16\]"),
        ({"result": "features.mean(1)"}, "Average it over the batch"),
        ({"result": "1.0"}, "returned a float"),
        ({"result": "ssltk.Term(features.mean(), measure=features[0])"}, "the loss's shape"),
        ({"option": "weight"}, "acme.Mine has an option 'weight'"),
    ],
)
def test_a_term_of_the_wrong_shape_is_named(install, train, changes, fault):
    install("acme", source(**changes))
    with pytest.raises(UserError, match=fault):
        train("constraints.mine={}")


def test_an_exception_in_an_authors_code_keeps_its_traceback(train):
    Path("idea.py").write_text(source(result="1 / 0"))
    with pytest.raises(ZeroDivisionError) as error:
        train("plugins=idea.py", "constraints.mine={}")
    assert error.traceback[-1].path.name == "idea.py"


def test_without_its_entry_point_a_plugin_is_unknown_and_the_rest_works(train, monkeypatch):
    everything = metadata.entry_points
    monkeypatch.setattr(
        metadata, "entry_points", lambda **x: [p for p in everything(**x) if p.name != "ssltk_residual"]
    )
    with pytest.raises(UserError, match="unknown constraint 'r2s'"):
        train("constraints.r2s={}")
    train("constraints.augmentation_pl={}")
    assert "augmentation_pl" in metrics_of("run")[0]
