"""The evaluators against scikit-learn, and their time and memory on large sets."""

import argparse
import resource
import time
import warnings
from dataclasses import replace

import torch

from measuring import processor, table, use_cores
from ssltk import Context, Features
from ssltk.data.sources import open_source
from ssltk.evaluation.splits import describe
from ssltk.evaluators.knn import Knn
from ssltk.evaluators.linear import Linear
from ssltk.evaluators.svm import Svm
from ssltk.inference.card import load_encoder
from ssltk.inference.features import features_of as table_of
from ssltk.inference.model import Model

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


def features_of(images: str, size: int, limit: int = 50_000) -> Features:
    encoder, source = load_encoder("resnet18.a1_in1k", size), open_source(images)
    found = table_of(Model(encoder), source.sample(limit))
    return replace(describe(found.records, source.classes, ()), vectors=found.vectors)


def linear(arguments: argparse.Namespace) -> None:
    sets = [features_of(images, arguments.size) for images in (arguments.train, arguments.val)]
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


def scaling(arguments: argparse.Namespace) -> None:
    """`svm` on real features of 800 and 8,000 images, and `linear` on 5,000 made-up classes of two images each."""

    def timed(name: str, evaluator: Linear | Svm, train: Features, val: Features) -> list[object]:
        started = time.perf_counter()
        top1 = evaluator.score(train, val)["top1"]
        return [name, f"{len(train):,}", f"{100 * top1:.1f}", f"{time.perf_counter() - started:.2f}"]

    def made_up(count: int) -> Features:
        labels = torch.arange(count) % len(centres)
        vectors = centres[labels] + 2 * torch.randn(count, 512)
        return Features(vectors, labels, torch.full((count,), -1), tuple(map(str, range(len(centres)))))

    use_cores()
    torch.manual_seed(0)
    real, centres = features_of(arguments.images, 32, 10_000), torch.randn(5000, 512)
    rest, val = real.split(0.2)
    rows = [timed("svm", Svm(Context()), part, val) for part in (rest.split(0.01)[1], rest.split(0.1)[1], rest)]
    rows.append(timed("linear, 5,000 classes", Linear(Context()), made_up(10_000), made_up(2000)))
    print(table(["evaluator", "images", "top-1", "seconds"], rows[1:]))  # The first fit also imports the solver.


def knn(arguments: argparse.Namespace) -> None:
    def made_up(count: int) -> Features:
        return Features(torch.rand(count, 512), torch.arange(count) % 10, torch.full((count,), -1), tuple("0123456789"))

    def peak() -> int:
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024

    use_cores()
    before, bank, queries = peak(), made_up(arguments.bank), made_up(10_000)
    started, size = time.perf_counter(), bank.vectors.nbytes
    Knn(Context()).score(bank, queries)
    print(f"{time.perf_counter() - started:.0f} s; the bank is {size / 1e9:.2f} GB")
    print(
        f"peak memory over the bank's: {peak() / size:.2f} in all, {(peak() - before) / size:.2f} without the libraries"
    )
    print(processor())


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
    third = commands.add_parser("scaling")
    third.add_argument("images", help="10,000 labelled images, such as CIFAR-10's test set")
    third.set_defaults(job=scaling)
    arguments = parser.parse_args()
    arguments.job(arguments)


if __name__ == "__main__":
    main()
