"""Copy the metrics to TensorBoard, Weights & Biases or MLflow, through Accelerate."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

from accelerate import Accelerator
from accelerate.tracking import filter_trackers

from ssltk.errors import OptionError
from ssltk.recipe.merge import Table, leaves


def check_installed(names: Sequence[str]) -> None:
    for name in names:
        if not find_spec(name):
            raise OptionError("train.trackers", f"{name} is not installed. Install the extra ssltk[{name}].")


@contextmanager
def tracking(
    accelerator: Accelerator, names: Sequence[str], folder: Path, recipe: Table
) -> Iterator[Callable[[dict[str, float], int], None]]:
    if names:
        accelerator.project_configuration.set_directories(str(folder / "trackers"))
        accelerator.log_with = filter_trackers(list(names), accelerator.logging_dir)
        config = {key: value if isinstance(value, int | float) else str(value) for key, value in leaves(recipe)}
        accelerator.init_trackers(folder.name, config)
    try:
        yield accelerator.log
    finally:
        for tracker in accelerator.trackers:
            tracker.finish()
