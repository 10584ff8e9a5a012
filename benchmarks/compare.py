"""ssltk, lightly and stable-pretraining side by side. Writes comparison.json, .md and .png. Needs ssltk[peers]."""

import argparse
import os
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

SUITES = ("host", "views", "steps", "constraints", "fast_gpu", "accuracy")
PEERS = ("lightly", "stable-pretraining")


def read_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cifar10", type=Path, help="holds train-*.tar and test-*.tar")
    parser.add_argument("--pacs", type=Path, help="holds train/ and val/, as DOMAIN/CLASS/image")
    parser.add_argument("--photos", type=Path, help="a folder of full-size JPEGs")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--only", nargs="+", choices=SUITES, default=SUITES)
    parser.add_argument("--rounds", type=int, default=3, help="turns that each contestant takes at a speed")
    parser.add_argument("--minutes", type=float, default=15, help="that a peer trains, for its accuracy")
    parser.add_argument("--seeds", type=int, default=3, help="for ssltk's accuracy")
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=PEERS, help="that take part")
    parser.add_argument("--peer-seeds", type=int, default=3, help="for the better peer's accuracy")
    parser.add_argument("--no-control", dest="control", action="store_false", help="no whole ssltk runs, no SimCLR")
    parser.add_argument("--jobs", type=int, default=1, help="how many accuracy runs share the cores out")
    parser.add_argument("--smoke", action="store_true", help="only check that everything runs")
    parser.add_argument("--output", type=Path, default=Path("runs/compare"))
    arguments = parser.parse_args()
    if missing := [name for name in arguments.peers if not find_spec(name.replace("-", "_"))]:
        parser.error(f"{' and '.join(missing)} must be installed: pip install '.[peers]'")
    for name in ("cifar10", "pacs", "photos"):
        if (folder := getattr(arguments, name)) and not folder.is_dir():
            parser.error(f"--{name} {folder} is no folder")
    if min(arguments.rounds, arguments.seeds, arguments.peer_seeds, arguments.jobs) < 1 or arguments.minutes <= 0:
        parser.error("counts and minutes must be above 0")
    return arguments


def main() -> None:
    arguments = read_arguments()
    if arguments.device == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""  # Before torch is imported, and for every process started from here.
    os.environ["LIGHTLY_DID_VERSION_CHECK"] = "True"  # Or it asks a server for its latest version.
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")]))

    import torch

    from ssltk.hardware.precision import choose_precision
    from suites import presenting
    from suites.inputs import Inputs
    from suites.setting import Setting

    if arguments.device == "cuda" and not torch.cuda.is_available():
        raise SystemExit("torch finds no GPU.")
    arguments.output = arguments.output.resolve()
    options = vars(arguments)
    inputs = Inputs(arguments.output / "inputs", *(options.pop(name) for name in ("cifar10", "pacs", "photos")))
    inputs.folder.mkdir(parents=True, exist_ok=True)
    chosen, sections = options.pop("only"), []
    setting = Setting(inputs, precision=choose_precision("auto", arguments.device), **options)
    for suite in chosen:
        for section in import_module(f"suites.{suite}").measure(setting):
            print(presenting.as_markdown(section), end="\n\n", flush=True)
            sections.append(section)
            presenting.write(sections, presenting.describe(setting), arguments.output)
    print(*presenting.describe(setting).values(), f"written to {arguments.output}", sep="\n")


if __name__ == "__main__":
    main()
