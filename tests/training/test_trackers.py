"""Against MLflow with a local store, and wandb offline. What each has stored is read back."""

import json
import os
import socket
from pathlib import Path

import pytest

import ssltk
from ssltk.errors import Interrupted
from ssltk.runs import read_metrics
from ssltk.training.trainer import Trainer

pytestmark = pytest.mark.libraries


@pytest.fixture(autouse=True)
def _nothing_of_the_users(monkeypatch, tmp_path_factory):
    for variable in [name for name in os.environ if name.startswith(("WANDB_", "MLFLOW_"))]:
        monkeypatch.delenv(variable)
    home = str(tmp_path_factory.mktemp("home"))
    for variable in ("WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(variable, home)
    monkeypatch.setenv("NETRC", f"{home}/netrc")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")


@pytest.fixture
def wandb(monkeypatch):
    """Its server is a port of this test's, which refuses every connection."""
    import wandb

    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{closed.getsockname()[1]}")
        yield wandb
        wandb.teardown()


def stop_after_two_steps(monkeypatch, error):
    step = Trainer.step

    def failing(self, batch):
        if self.done == 2:
            raise error
        return step(self, batch)

    monkeypatch.setattr(Trainer, "step", failing)


def mlflow_runs(database="run/trackers/mlflow.db"):
    import mlflow

    client = mlflow.MlflowClient(f"sqlite:///{Path(database).absolute()}")
    return client, client.search_runs([client.get_experiment_by_name("ssltk").experiment_id])


def wandb_records():
    """For each session, its records by kind. The file is a log of LevelDB's, and these fit in its first block."""
    from wandb.proto.wandb_internal_pb2 import Record

    for file in sorted(Path("run/trackers/wandb").glob("offline-run-*/*.wandb")):
        content, records = file.read_bytes()[7:], {}
        while content:
            end = 7 + int.from_bytes(content[4:6], "little")
            record, content = Record.FromString(content[7:end]), content[end:]
            kind = record.WhichOneof("record_type")
            records.setdefault(kind, []).append(getattr(record, kind))
        yield records


def test_mlflow_resumes_its_run_and_keeps_each_folders_runs_in_that_folder(train):
    for steps in (4, 6):
        train("train.trackers=['mlflow']", f"train.steps={steps}")
    train("train.trackers=['mlflow']", "output=other")
    client, [run] = mlflow_runs()
    assert (run.info.run_name, run.info.status, run.data.params["train.steps"]) == ("run", "FINISHED", "4")
    logged = {metric.step: metric.value for metric in client.get_metric_history(run.info.run_id, "loss")}
    assert logged == pytest.approx({line["step"]: line["loss"] for line in read_metrics(Path("run/metrics.jsonl"))})
    assert list(logged) == [2, 4, 6]
    assert [run.info.run_name for run in mlflow_runs("other/trackers/mlflow.db")[1]] == ["other"]
    assert sorted(os.listdir()) == ["other", "run"]
    assert "MLFLOW_TRACKING_URI" not in os.environ


def test_mlflow_learns_how_a_run_ended_and_what_was_deleted_is_explained(train, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{Path('shared.db').absolute()}")
    for error, status in ((RuntimeError(), "FAILED"), (Interrupted(2), "KILLED")):
        with monkeypatch.context() as patch, pytest.raises(type(error)):
            stop_after_two_steps(patch, error)
            train("train.trackers=['mlflow']", "train.checkpoint_every=2")
        client, [run] = mlflow_runs("shared.db")
        assert run.info.status == status

    client.delete_run(run.info.run_id)
    train("train.trackers=['mlflow']", "train.checkpoint_every=2")
    assert [run.info.status for run in mlflow_runs("shared.db")[1]] == ["FINISHED"]
    client.delete_experiment(run.info.experiment_id)
    with pytest.raises(ssltk.UserError, match=r"'ssltk' has been deleted. Run `mlflow experiments restore"):
        train("train.trackers=['mlflow']", "output=other")


def test_wandb_gets_one_run_that_fails_and_then_finishes(train, wandb, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    with monkeypatch.context() as patch, pytest.raises(RuntimeError):
        stop_after_two_steps(patch, RuntimeError())
        train("train.trackers=['wandb']", "train.checkpoint_every=2")
    train("train.trackers=['wandb']", "train.checkpoint_every=2")
    sessions = list(wandb_records())
    run_id = json.loads(Path("run/provenance.json").read_text())["trackers"]["wandb"]
    runs = [run for session in sessions for run in session["run"]]
    assert {(run.project, run.display_name, run.run_id) for run in runs} == {("ssltk", "run", run_id)}
    assert "train.batch_size" in {item.key for item in runs[0].config.update}
    assert [session["exit"][0].exit_code for session in sessions] == [1, 0]
    assert [[row.step.num for row in session["history"]] for session in sessions] == [[2], [4]]


def test_wandb_without_a_login_says_what_to_do(train, wandb):
    with pytest.raises(ssltk.UserError, match=r"wandb cannot start .* Run `wandb login`, or set WANDB_MODE=offline"):
        train("train.trackers=['wandb']")
