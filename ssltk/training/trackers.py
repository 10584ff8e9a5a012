"""Copy the metrics to TensorBoard, Weights & Biases or MLflow. A resumed run carries on in the same record."""

import os
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from typing import Any

from accelerate.tracking import GeneralTracker, MLflowTracker, TensorBoardTracker, WandBTracker

from ssltk.errors import OptionError
from ssltk.recipe.merge import Table, leaves
from ssltk.runs import RunFolder, without_secrets

PROJECT = "ssltk"
Track = Callable[[dict[str, float], int], None]


def check_installed(names: Sequence[str]) -> None:
    for name in names:
        if not find_spec(name):
            raise OptionError("train.trackers", f"{name} is not installed. Install the extra ssltk[{name}].")


@contextmanager
def tracking(names: Sequence[str], folder: RunFolder, recipe: Table) -> Iterator[Track]:
    """For the main process."""
    ids = folder.read_provenance().get("trackers", {}) if names else {}
    config = {key: x if isinstance(x, int | float) else str(x) for key, x in leaves(without_secrets(recipe))}
    trackers: list[GeneralTracker] = []
    with ExitStack() as stack:
        for name in names:
            folder.trackers.mkdir(exist_ok=True)
            tracker, run_id = _STARTERS[name](folder, ids.get(name))
            stack.callback(tracker.finish)
            if name not in ids:  # MLflow refuses a second value for a setting.
                tracker.store_init_configuration(dict(config))
                ids[name] = run_id
                folder.record(trackers=ids)
            trackers.append(tracker)

        def track(values: dict[str, float], step: int) -> None:
            for tracker in trackers:
                tracker.log(values, step=step)

        yield track


def _tensorboard(folder: RunFolder, run_id: str | None) -> tuple[Any, str]:
    tracker = TensorBoardTracker(run_id or folder.path.name, folder.trackers)
    tracker.start()
    return tracker, tracker.run_name


def _wandb(folder: RunFolder, run_id: str | None) -> tuple[Any, str]:
    import wandb

    run_id = run_id or uuid.uuid4().hex
    # wandb would store and send the command line, which may hold a URL's secret.
    settings = wandb.Settings(x_disable_meta=True, save_code=False)
    project = os.environ.get("WANDB_PROJECT", PROJECT)
    tracker = WandBTracker(
        project, name=folder.path.name, id=run_id, resume="allow", dir=str(folder.trackers), settings=settings
    )
    tracker.start()
    return tracker, run_id


def _mlflow(folder: RunFolder, run_id: str | None) -> tuple[Any, str]:
    os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
    import mlflow

    local = folder.trackers.absolute()
    server = os.environ.get("MLFLOW_TRACKING_URI")
    mlflow.set_tracking_uri(server or f"sqlite:///{local.as_posix()}/mlflow.db")
    artifacts = None if server else (local / "mlflow").as_uri()
    tracker = MLflowTracker(PROJECT, artifacts, run_id, run_name=folder.path.name)
    tracker.start()
    return tracker, tracker.active_run.info.run_id


_STARTERS = {"tensorboard": _tensorboard, "wandb": _wandb, "mlflow": _mlflow}
