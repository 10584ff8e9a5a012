import os
import re
import subprocess
import sys
from pathlib import Path

import joblib
import pytest
from collection import ROOT

from ssltk import console
from ssltk.cli import main


def python(*arguments, **options):
    return subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, **options)


def test_help_does_not_import_torch():
    result = python("-X", "importtime", "-m", "ssltk.run", "--help")
    assert "RECIPE" in result.stdout.upper()
    assert " typer\n" in result.stderr
    assert "torch" not in result.stderr


def test_compare_does_not_import_torch():
    result = python("-X", "importtime", "-c", "from ssltk.cli import main; main(['compare', 'nowhere'])")
    assert "is no run folder" in result.stderr
    assert not re.search(r"\| +torch\n", result.stderr)
    assert re.search(r"\| +matplotlib\n", result.stderr)


def test_a_mistake_is_one_line_and_a_failure(capsys):
    with pytest.raises(SystemExit) as stop:
        main(["train", "byol", "train.stepz=1"])
    assert stop.value.code == 1
    [line] = capsys.readouterr().err.splitlines()
    assert line.startswith("error: command line: train.stepz: unknown option 'stepz'. Did you mean 'steps'?")


def test_the_main_command_uses_every_core_although_the_launcher_sets_one_thread(monkeypatch):
    monkeypatch.delenv("LOKY_MAX_CPU_COUNT")
    short = ["train.steps=2", "evaluation.max_images=200", "evaluation.report=false", "data.cache=false", "output=run"]
    environment = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"}
    recipe = ROOT / "recipes" / "byol_prelax.toml"
    result = python(
        "-m", "accelerate.commands.launch", "--num_processes=1", "-m", "ssltk.run", recipe, *short, env=environment
    )
    assert result.returncode == 0, result.stderr
    assert f", {joblib.cpu_count()} thread" in result.stdout
    assert "10,000 images, 10 classes" in result.stdout
    assert len(result.stdout.splitlines()) <= 20
    assert Path("run/results.json").exists()


def test_plugins_lists_components_and_explains_one(capsys):
    for arguments in (["plugins"], ["plugins", "r2s"]):
        with pytest.raises(SystemExit):
            main(arguments)
    words = " ".join(capsys.readouterr().out.split())
    assert re.search(r"r2s ssltk_residual [\d.]+ alpha=[\d.]+, ", words)
    assert re.search(r"alpha float >= 0 [\d.]+", words)


def test_off_a_terminal_progress_is_plain_lines_on_stdout(train, capsys, monkeypatch):
    monkeypatch.setattr(console, "SECONDS_BETWEEN_PLAIN_LINES", 0)
    train()
    printed = capsys.readouterr()
    assert re.search(
        r"^training +2/4  loss [\d.]+  [\d,]+ img/s  \d+% waiting  0:00:\d\d left$", printed.out, re.MULTILINE
    )
    assert not printed.err


def test_names_cannot_command_the_terminal():
    assert console.printable("a\x1b[2Jb\udcff") == "a\\x1b[2Jb\\udcff"


@pytest.mark.parametrize("words", [["plugins", "r2s"], ["train", "byol"]])
def test_a_message_that_quotes_a_url_leaves_out_its_secrets(words, capsys):
    with pytest.raises(SystemExit):
        main([*words, "https://ann:hunter2@example.invalid/a.tar?signature=hunter2"])
    printed = "".join(capsys.readouterr())
    assert "***@example" in printed
    assert "hunter2" not in printed


def test_a_traceback_leaves_out_secrets_too(monkeypatch, capsys):
    def crash(*arguments):
        raise RuntimeError(os.environ["PLACE"])

    monkeypatch.setenv("PLACE", "https://ann:hunter2@example.invalid/a.tar")
    monkeypatch.setattr("ssltk.commands.plugins.describe", crash)
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)
    with pytest.raises(RuntimeError) as raised:
        main(["plugins"])
    sys.excepthook(raised.type, raised.value, raised.tb)
    assert "RuntimeError: https://***@example.invalid/a.tar" in capsys.readouterr().err


def test_predict_imports_neither_the_training_nor_scikit_learn(finished, images):
    script = """
import contextlib, sys
from ssltk.cli import main
with contextlib.suppress(SystemExit):
    main(sys.argv[1:])
print("imported:", [name for name in sys.modules if name.startswith(("sklearn", "ssltk.training"))])
"""
    result = python("-c", script, "predict", finished, images / "val", images / "val", "out.csv")
    assert result.stdout.splitlines()[-1] == "imported: []", result.stderr
    assert Path("out.csv").exists()
