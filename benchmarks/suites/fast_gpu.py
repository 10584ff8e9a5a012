"""cifar10/fast_gpu as a user runs it, start-up and scoring included. It is left out on a CPU."""

import json
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from measuring import run
from suites.setting import Section, Setting

EPOCHS = (77, 400)


def measure(setting: Setting) -> Iterator[Section]:
    folder = setting.inputs.cifar10
    if setting.device != "cuda" or not folder:
        return
    rows = {}
    for epochs in (0.1,) if setting.smoke else EPOCHS:
        with tempfile.TemporaryDirectory() as output:
            options = [f"data.train={folder}/train-*.tar", f"data.val={folder}/test-*.tar", f"train.epochs={epochs}"]
            cost = run([sys.executable, "-m", "ssltk.run", "cifar10/fast_gpu", *options, f"output={output}"])
            results = json.loads(Path(output, "results.json").read_text())
        rows[f"{epochs} epochs"] = {
            "kNN top-1": 100 * results["knn"]["top1"],
            "linear top-1": 100 * results["linear"]["top1"],
            "seconds to the last step": cost.seconds - results["run"]["evaluation_seconds"],
            "seconds in all": cost.seconds,
        }
    yield Section("cifar10/fast_gpu", rows)
