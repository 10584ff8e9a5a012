"""`linear` against scikit-learn's tuned LogisticRegression on real features, and the memory of a very large `knn`."""

import argparse
import resource
import time
import warnings

import torch

from measuring import machine, table
from ssltk import Context, Features, hardware
from ssltk.commands.embed import embed_records
from ssltk.commands.opening import open_model
from ssltk.data.opening import open_source
from ssltk.data.skipping import Skipped
from ssltk.evaluation.extraction import Tap
from ssltk.evaluation.scoring import describe
from ssltk.evaluators.knn import Knn
from ssltk.evaluators.linear import Linear

COSTS = (1e-3, 1e-2, 1e-1, 1.0)


def tuned_logistic_regression(train: Features, val: Features) -> float:
    """The same protocol as ours: choose on a tenth of the training set, and fit again on all of it."""
    from sklearn.linear_model import LogisticRegression  # Imported here, to keep it out of knn's memory.
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    def score(fitting: Features, scored: Features, cost: float) -> float:
        model = make_pipeline(StandardScaler(), LogisticRegression(C=cost))
        with warnings.catch_warnings(action="ignore"):
            model.fit(fitting.vectors.numpy(), fitting.labels.numpy())
        return model.score(scored.vectors.numpy(), scored.labels.numpy())

    return score(train, val, max(COSTS, key=lambda cost: score(*train.split(), cost)))


def linear(arguments: argparse.Namespace) -> None:
    model, sets = open_model("resnet18.a1_in1k", [f"views.size={arguments.size}"]), []
    for images in (arguments.train, arguments.val):
        source = open_source(images)
        found = embed_records(model, source.records(), "features", Skipped(), None)
        blank = describe(found.records, source.classes, ())
        sets.append(Features(found.plain(Tap()), blank.labels, blank.domains, blank.class_names))
    jobs = {"ssltk": lambda *pair: Linear(Context()).score(*pair)["top1"], "scikit-learn": tuned_logistic_regression}
    measured = {}
    for name, job in jobs.items():
        started = time.perf_counter()
        measured[name] = job(*sets), time.perf_counter() - started
    theirs = measured["scikit-learn"][1]
    rows = [
        [name, f"{100 * top1:.2f}", f"{took:.1f}", f"{took / theirs:.2f}"] for name, (top1, took) in measured.items()
    ]
    print(table([" x ".join(map(str, sets[0].vectors.shape)), "top-1", "seconds", "ratio"], rows))


def knn(arguments: argparse.Namespace) -> None:
    def made_up(count: int) -> Features:
        return Features(torch.rand(count, 512), torch.arange(count) % 10, torch.full((count,), -1), tuple("0123456789"))

    def peak() -> int:
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024

    hardware.use_cores(None)
    before, bank, queries = peak(), made_up(arguments.bank), made_up(10_000)
    started, size = time.perf_counter(), bank.vectors.nbytes
    Knn(Context()).score(bank, queries)
    print(f"{time.perf_counter() - started:.0f} s; the bank is {size / 1e9:.2f} GB")
    print(
        f"peak memory over the bank's: {peak() / size:.2f} in all, {(peak() - before) / size:.2f} without the libraries"
    )
    print(machine())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)
    first, second = commands.add_parser("linear"), commands.add_parser("knn")
    first.add_argument("train")
    first.add_argument("val")
    first.add_argument("--size", type=int, default=32)
    first.set_defaults(job=linear)
    second.add_argument("--bank", type=int, default=1_000_000)
    second.set_defaults(job=knn)
    arguments = parser.parse_args()
    arguments.job(arguments)


if __name__ == "__main__":
    main()
