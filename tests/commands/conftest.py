import pytest
import torch
from torch import nn

import ssltk
from ssltk.cli import main


@pytest.fixture
def command():
    """Run `ssltk ARGUMENTS`, and give its exit status."""

    def run(*arguments):
        with pytest.raises(SystemExit) as stop:
            main([str(argument) for argument in arguments])
        return stop.value.code

    return run


@pytest.fixture(scope="session")
def aligned(tiny, tmp_path_factory):
    """A finished run that aligns its two domains."""
    folder = tmp_path_factory.mktemp("aligned") / "run"
    ssltk.train(tiny, {"output": folder, "data.align_domains": True, "train.steps": 1})
    return folder


class Pixels(nn.Module):
    """An encoder whose features are its image's pixels, shrunk to 4 x 4 and scaled."""

    pretrained_cfg = {"input_size": (3, 8, 8)}  # noqa: RUF012

    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(48))

    def forward(self, pixels):
        return nn.functional.avg_pool2d(pixels, 2).flatten(1) * self.scale


@pytest.fixture
def pixels():
    return Pixels()
