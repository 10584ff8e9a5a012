import pytest
from collection import ROOT, metrics_of, same_weights

from ssltk.errors import Interrupted
from ssltk.registry import Registry
from ssltk.testing.trial import narrow_head
from ssltk.training.interrupts import Interrupts

SOURCE = (ROOT / "plugins/example/ssltk_thumbnail.py").read_text()
VIEWS = {"rotnet": "rotations", "aet": "projective"}


def test_it_has_at_most_25_lines():
    assert len(SOURCE.splitlines()) <= 25


@pytest.mark.parametrize("head", Registry().names("head"))
def test_installed_by_entry_point_it_trains_with_a_bound_and_resumes_exactly(
    install, train, monkeypatch, finished, head
):
    if "thumbnail" not in Registry().names("constraint"):
        install("ssltk_thumbnail", SOURCE)
    options = [f"{key}={value}" for key, value in narrow_head(Registry(), head).items()]
    options = [f"head.{option}" for option in options] + [
        f"views.name={VIEWS.get(head, 'multi_view')}",
        "views.size=16",
    ]
    if head in ("mae", "dinov2"):
        options += ["encoder.model=test_vit", "encoder.args.patch_size=4"]
    if head == "distill":
        options += [f"head.teacher={finished}"]
    options += ["constraints.thumbnail.at_most=0.001", "train.log_every=1"]
    train(*options, "output=unbroken")
    signals = iter([0, 15])
    with monkeypatch.context() as patch, pytest.raises(Interrupted):
        patch.setattr(Interrupts, "agree", lambda self, due: (next(signals), due))
        train(*options)
    train(*options)
    assert same_weights("run", "unbroken")
    path, unbroken = ([line["thumbnail/multiplier"] for line in metrics_of(run)] for run in ("run", "unbroken"))
    assert path == unbroken == sorted(set(path))
