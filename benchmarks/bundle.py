"""Make a folder with all that the GPU tests and the comparison need on a machine without a network.

Run it with the same version of Python, and on the same platform, as that machine has.
"""

import argparse
import json
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PIP = (sys.executable, "-m", "pip", "--quiet")
SCRIPT = """#!/bin/sh
# Any arguments go to compare.py. Nothing outside this folder is changed.
set -eu
here=$(cd "$(dirname "$0")" && pwd)
test -d "$here/site" || python3 -m pip install --quiet --no-index --no-deps --target "$here/site" "$here"/wheels/*.whl
export PYTHONPATH="$here/site"
(cd "$here" && SSLTK_TEST_GPU=1 python3 -m pytest tests/test_gpu.py)
python3 "$here/benchmarks/compare.py" --device cuda --output "$here/results" "$@"
"""


def canonical(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="a new one")
    parser.add_argument("--installed", type=Path, help="that machine's `pip freeze`: what it has is left out")
    arguments = parser.parse_args()
    folder = arguments.folder.resolve()
    if folder.exists():
        parser.error(f"{folder} exists already")
    frozen = arguments.installed.read_text("utf-8-sig") if arguments.installed else ""
    # A build's label, as in torch==2.11.0+cu130, is unknown to the index.
    installed = {canonical(name): version for name, version in re.findall(r"(?m)^([\w.-]+)==([^+\s]+)", frozen)}
    installed.pop("ssltk", None)

    with tempfile.TemporaryDirectory() as scratch:
        pins, report = Path(scratch, "pins.txt"), Path(scratch, "report.json")
        pins.write_text("".join(f"{name}=={version}\n" for name, version in installed.items()))
        resolve = ["install", "--dry-run", "--ignore-installed", "--report", report, "--constraint", pins]
        subprocess.run([*PIP, *resolve, f"{ROOT}[peers,test]"], check=True)
        needed = {
            canonical(x["metadata"]["name"]): x["metadata"]["version"]
            for x in json.loads(report.read_bytes())["install"]
        }
    missing = [f"{name}=={version}" for name, version in needed.items() if name not in {"ssltk", *installed}]
    subprocess.run([*PIP, "wheel", "--no-deps", "--wheel-dir", folder / "wheels", ROOT, *missing], check=True)
    for name in ("benchmarks", "tests"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copy(ROOT / "pyproject.toml", folder)
    (folder / "run.sh").write_text(SCRIPT)
    size = sum(file.stat().st_size for file in folder.rglob("*")) / 1e6
    print(f"{folder}: {len(missing) + 1} wheels, {size:,.0f} MB. Copy it over, and run: sh run.sh")


if __name__ == "__main__":
    main()
