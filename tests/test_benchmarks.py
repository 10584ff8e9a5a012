"""The benchmarks measure what they say. No test here depends on a speed."""

import json
import os
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import prelax
from contestants import job as jobs
from contestants import judge
from contestants.job import Job, Log
from measuring import on_own_cores, run
from ssltk.recipe.differences import differences
from ssltk.recipe.reader import find_recipe, parse_overrides, read_recipe
from ssltk.recipe.resolved import Recipe
from ssltk.runs import read_metrics
from suites import constraints, presenting, starting
from suites.inputs import Inputs
from suites.setting import Section

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the benchmarks need Linux")


def recipe(name, overrides=()):
    return Recipe(read_recipe(find_recipe(name)).changed(parse_overrides(overrides), None)).table()


def test_a_commands_peak_memory_leaves_out_the_process_that_started_it():
    ballast = b"x" * 300_000_000
    assert 50e6 < run([sys.executable, "-c", "b'x' * 60_000_000"]).peak_bytes < len(ballast)


def test_a_failing_command_stops_the_benchmark_with_its_message():
    with pytest.raises(SystemExit, match="no such thing"):
        run([sys.executable, "-c", "raise SystemExit('no such' + ' thing')"])


def test_what_a_launcher_started_is_stopped_and_given_time_to_save():
    saving = "lambda *_: (time.sleep(0.3), open('saved', 'w'), sys.exit(1))"
    trainer = f"import signal, sys, time; signal.signal(15, {saving}); print(1, file=open('log', 'w')); time.sleep(60)"
    launcher = "import subprocess, sys; subprocess.run([sys.executable, '-c', sys.argv[1]], check=True)"
    run([sys.executable, "-c", launcher, trainer], watch=Path("log"), stop_after=0.01)
    assert Path("saved").exists()


def test_the_judge_finds_the_exported_weights_in_a_checkpoint(train):
    train("output=run")
    exported = judge.weights_in(Path("run/encoder"))
    [checkpoint] = Path("run/checkpoints").iterdir()
    torch.testing.assert_close(judge.weights_in(checkpoint), exported, rtol=0, atol=0)


def test_a_job_is_held_to_its_share_of_the_cores():
    def cores_seen(item, cores):
        run([sys.executable, "-c", f"import os; open('{item}', 'w').write(str(len(os.sched_getaffinity(0))))"], cores)
        return Path(item).read_text()

    assert on_own_cores(cores_seen, "abc", jobs=len(os.sched_getaffinity(0))) == ["1"] * 3


def test_a_peers_schedule_runs_from_its_first_step_to_the_end_of_its_budget(monkeypatch):
    log, decays = Log(Job(output=".", seconds=100, launched=1000)), []
    for now in (1020, 1060, 1100):
        monkeypatch.setattr(jobs.time, "time", lambda now=now: now)
        log.step()
        decays.append(log.cosine())
    assert decays == pytest.approx([1, 0.5, 0])


def test_the_peers_are_given_the_settings_of_ssltks_recipe():
    job, table = Job(), recipe("cifar10/byol")
    assert (job.model, job.size, job.batch_size, job.lr, job.momentum, job.min_scale) == (
        table["encoder"]["model"],
        table["views"]["size"],
        table["train"]["batch_size"],
        table["optimizer"]["lr"],
        table["head"]["momentum"],
        table["views"]["augmentations"]["crop"]["scale"][0],
    )
    assert recipe("cifar10/fast")["encoder"] == table["encoder"]


def test_lightly_trains_in_its_own_process_and_leaves_weights_for_the_judge(monkeypatch, images):
    monkeypatch.setenv("PYTHONPATH", str(Path(prelax.__file__).parent), prepend=os.pathsep)
    job = Job(output="run", arrays=Inputs(Path()).arrays(str(images / "val")), steps=2, batch_size=4)
    cost = starting.start("lightly, tuned", replace(job, model_args={"channels": [8, 8, 8, 8]}))
    assert [line["step"] for line in read_metrics(Path("run/metrics.jsonl"))] == [1, 2]
    assert cost.seconds_to_file and Path("run/encoder/model.safetensors").exists()


def test_every_row_of_the_prelax_table_and_every_costed_constraint_is_a_different_recipe():
    tables = [recipe(f"cifar10/{row.recipe}", row.overrides) for row in prelax.ROWS.values()]
    tables += [recipe("cifar10/byol", overrides) for overrides in constraints.VARIANTS.values()]
    assert all(differences(one, other) for index, one in enumerate(tables) for other in tables[:index])


def test_a_comparison_is_written_as_json_a_table_and_a_plot():
    section = Section("Speed", {"ssltk": {"images/s": 1234.5, "seeds": 3}, "peer": {"images/s": 2.5, "seeds": 1}})
    presenting.write([section], {"hardware": "an abacus"}, Path())
    assert "| ssltk | 1,234 | 3 |\n| peer | 2.50 | 1 |" in Path("comparison.md").read_text()
    stored = json.loads(Path("comparison.json").read_text())
    assert (stored["hardware"], stored["sections"][0]["rows"]) == ("an abacus", section.rows)
    assert Path("comparison.png").read_bytes().startswith(b"\x89PNG")
