"""What a comparison is run with, and the form of what it finds."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from suites.inputs import Inputs


@dataclass(frozen=True)
class Setting:
    inputs: Inputs
    output: Path
    device: str
    precision: str
    """The best that the device has."""
    rounds: int
    minutes: float
    seeds: int
    peers: Sequence[str]
    peer_seeds: int
    control: bool
    jobs: int
    smoke: bool = False
    """Tiny amounts of work, which show that everything runs and say nothing about speed."""

    def amount(self, cpu: int, cuda: int, smoke: int) -> int:
        return smoke if self.smoke else cuda if self.device == "cuda" else cpu


@dataclass
class Section:
    title: str
    rows: dict[str, dict[str, float]]
    """By contestant or variant, and then by column. The plot shows the first column."""
    notes: tuple[str, ...] = ()
    details: object = None
    """Every single reading, for the JSON."""
