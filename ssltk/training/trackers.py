"""Copy the metrics to TensorBoard, Weights & Biases or MLflow. A resumed run carries on in the same record."""

import json
import os
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from typing import Any

from accelerate.tracking import TensorBoardTracker

from ssltk import console
from ssltk.errors import OptionError
from ssltk.recipe.merge import Table, leaves
from ssltk.runs import RunFolder, shareable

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
    config = {key: x if isinstance(x, int | float) else str(x) for key, x in leaves(shareable(recipe))}
    logs: list[Track] = []
    with ExitStack() as stack:
        for name in names:
            folder.trackers.mkdir(exist_ok=True)
            log, ids[name] = stack.enter_context(_TRACKERS[name](folder, ids.get(name), config))
            folder.record(trackers=ids)
            logs.append(log)

        def track(values: dict[str, float], step: int) -> None:
            for log in logs:
                log(values, step)

        yield track


@contextmanager
def _tensorboard(folder: RunFolder, run_id: str | None, config: Table) -> Iterator[tuple[Track, str]]:
    tracker = TensorBoardTracker(run_id or folder.path.name, folder.trackers)
    tracker.start()
    try:
        if not run_id:
            tracker.store_init_configuration(dict(config))
        yield tracker.log, tracker.run_name
    finally:
        tracker.finish()


@contextmanager
def _wandb(folder: RunFolder, run_id: str | None, config: Table) -> Iterator[tuple[Track, str]]:
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    import wandb

    # wandb would store and send the command line, which may hold a URL's secret.
    settings = wandb.Settings(x_disable_meta=True, save_code=False)
    try:
        run = wandb.init(
            project=os.environ.get("WANDB_PROJECT", PROJECT),
            name=folder.path.name,
            id=run_id or uuid.uuid4().hex,
            config=None if run_id else config,
            resume="allow",
            reinit="create_new",  # The caller's own run stays open, and gets nothing.
            dir=str(folder.trackers),
            settings=settings,
        )
    except wandb.Error as error:
        raise _cannot_start("wandb", error, "Run `wandb login`, or set WANDB_MODE=offline.") from None
    exit_code = 1
    try:
        yield run.log, run.id
        exit_code = 0
    finally:
        run.finish(exit_code)


@contextmanager
def _mlflow(folder: RunFolder, run_id: str | None, config: Table) -> Iterator[tuple[Track, str]]:
    """Through a client of its own, since MLflow's functions keep the first run's database for the whole process."""
    os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
    import mlflow
    from mlflow.entities import Metric

    local, server = folder.trackers.absolute(), os.environ.get("MLFLOW_TRACKING_URI")
    try:
        with console.quiet("mlflow"):
            client = mlflow.MlflowClient(server or f"sqlite:///{local.as_posix()}/mlflow.db")
            experiment = _experiment(client, None if server else (local / "mlflow").as_uri())
            record = _reopened(client, experiment, run_id) or _new_run(client, experiment, folder.path.name, config)
    except mlflow.MlflowException as error:
        raise _cannot_start("MLflow", error, "Check MLFLOW_TRACKING_URI.") from None

    def log(values: dict[str, float], step: int) -> None:
        now = int(1000 * time.time())
        client.log_batch(record, metrics=[Metric(key, value, now, step) for key, value in values.items()])

    status = "KILLED"  # A signal is no Exception.
    try:
        yield log, record
        status = "FINISHED"
    except Exception:
        status = "FAILED"
        raise
    finally:
        client.set_terminated(record, status)


def _experiment(client: Any, artifacts: str | None) -> str:
    name = os.environ.get("MLFLOW_EXPERIMENT_NAME", PROJECT)
    if (found := client.get_experiment_by_name(name)) is None:
        return client.create_experiment(name, artifacts)
    if found.lifecycle_stage == "deleted":
        fix = f"Run `mlflow experiments restore -x {found.experiment_id}`, or set another MLFLOW_EXPERIMENT_NAME."
        raise OptionError("train.trackers", f"MLflow's experiment '{name}' has been deleted. {fix}")
    return found.experiment_id


def _reopened(client: Any, experiment: str, run_id: str | None) -> str | None:
    """None if the experiment does not have the run, or has it no longer."""
    if not run_id or not client.search_runs([experiment], f"attributes.run_id = '{run_id}'"):
        return None
    client.update_run(run_id, status="RUNNING")
    return run_id


def _new_run(client: Any, experiment: str, name: str, config: Table) -> str:
    from mlflow.entities import Param

    tags = json.loads(os.environ.get("MLFLOW_TAGS", "{}"))
    run_id = client.create_run(experiment, tags=tags, run_name=name).info.run_id
    client.log_batch(run_id, params=[Param(key, str(value)) for key, value in config.items()])
    return run_id


def _cannot_start(library: str, error: Exception, fix: str) -> OptionError:
    reason = str(error).strip().partition("\n")[0].rstrip(".")
    return OptionError("train.trackers", f"{library} cannot start ({reason}). {fix}")


_TRACKERS = {"tensorboard": _tensorboard, "wandb": _wandb, "mlflow": _mlflow}
