"""Against stand-ins for the two libraries, which note what they are asked."""

import sys
from importlib.machinery import ModuleSpec
from pathlib import Path
from unittest.mock import MagicMock

import pytest


@pytest.fixture
def library(monkeypatch):
    def stand_in(name):
        module = MagicMock(__spec__=ModuleSpec(name, None))
        monkeypatch.setitem(sys.modules, name, module)
        return module

    for variable in ("WANDB_PROJECT", "WANDB_MODE", "MLFLOW_TRACKING_URI", "MLFLOW_RUN_ID"):
        monkeypatch.delenv(variable, raising=False)
    return stand_in


def test_wandb_gets_one_project_and_resumes_its_run(train, library):
    wandb = library("wandb")
    for steps in (4, 6):
        train("train.trackers=['wandb']", f"train.steps={steps}")
    first, second = (call.kwargs for call in wandb.init.call_args_list)
    assert first == second and (first["project"], first["name"], first["resume"]) == ("ssltk", "run", "allow")
    assert [call.kwargs["step"] for call in wandb.init.return_value.log.call_args_list] == [2, 4, 6]


def test_mlflow_keeps_its_files_in_the_folder_and_resumes_its_run(train, library):
    mlflow = library("mlflow")
    mlflow.start_run.return_value.info.run_id = "abc"
    limits = mlflow.utils.validation
    limits.MAX_PARAM_VAL_LENGTH, limits.MAX_PARAMS_TAGS_PER_BATCH = 500, 100
    for steps in (4, 6):
        train("train.trackers=['mlflow']", f"train.steps={steps}")
    mlflow.set_tracking_uri.assert_called_with(f"sqlite:///{Path('run/trackers/mlflow.db').absolute()}")
    assert [call.kwargs["run_id"] for call in mlflow.start_run.call_args_list] == [None, "abc"]
