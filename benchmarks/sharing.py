"""The main job's images a second, alone and beside a program that keeps one core busy. It needs an idle machine."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from statistics import harmonic_mean, median

from measuring import table


@contextmanager
def busy_core() -> Iterator[None]:
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as process:
        try:
            yield
        finally:
            process.kill()


def images_a_second(checkout: Path, steps: int) -> float:
    """Over all the steps but the first ten, which set up the kernels."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(checkout), str(checkout / "plugins")])}
    environment.pop("OMP_NUM_THREADS", None)
    with tempfile.TemporaryDirectory() as folder:
        options = [f"train.steps={steps}", f"output={folder}", "evaluation.report=false", "evaluation.max_images=100"]
        command = [sys.executable, "-m", "ssltk.run", "recipes/byol_prelax.toml", *options]
        subprocess.run(command, cwd=checkout, env=environment, check=True, stdout=subprocess.DEVNULL)
        lines = Path(folder, "metrics.jsonl").read_text().splitlines()[1:]
    return harmonic_mean([json.loads(line)["images_per_second"] for line in lines])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkouts", type=Path, nargs="*", default=[Path(__file__).parent.parent])
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    speeds: dict[tuple[Path, bool], list[float]] = {}
    for _ in range(arguments.rounds):
        for shared in (False, True):
            for checkout in arguments.checkouts:
                with busy_core() if shared else nullcontext():
                    speed = images_a_second(checkout.resolve(), arguments.steps)
                speeds.setdefault((checkout, shared), []).append(speed)
    rows = []
    for checkout in arguments.checkouts:
        alone, beside = median(speeds[checkout, False]), median(speeds[checkout, True])
        rows.append([checkout, f"{alone:,.0f}", f"{beside:,.0f}", f"{beside / alone:.0%}"])
    print(table(["checkout", "alone", "beside a busy core", "kept"], rows))


if __name__ == "__main__":
    main()
