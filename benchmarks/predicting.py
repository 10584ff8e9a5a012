"""`ssltk.predict` from five labels a class against scikit-learn on the same features, and on planted wrong labels.

Each folder holds images in class folders, at any depth. Their features are computed once, and then come from the cache.
"""

import argparse
import contextlib
import csv
import io
import tempfile
from pathlib import Path

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import ssltk
from measuring import table

LABELS_A_CLASS, PLANTED = 5, 50


def predict(model: str, folder: Path, keys: np.ndarray, labels: np.ndarray):
    with tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch, "labels.csv")
        with file.open("w", newline="", encoding="utf-8") as stream:
            csv.writer(stream).writerows([("path", "label"), *zip((folder / key for key in keys), labels, strict=True)])
        return ssltk.predict(model, file, folder)


def measure(model: str, folder: Path, draws: int) -> list[str]:
    keys, features = ssltk.embed(model, folder)
    truth = np.array([key.split("/")[-2] for key in keys])
    classes, shares, found = np.unique(truth), [], []
    for draw in range(draws):
        random = np.random.default_rng(draw)
        given = np.concatenate([random.permutation(np.flatnonzero(truth == x))[:LABELS_A_CLASS] for x in classes])
        rest = np.setdiff1d(np.arange(len(keys)), given)
        prediction = predict(model, folder, keys[given], truth[given])
        peers = LogisticRegression(max_iter=1000), make_pipeline(StandardScaler(), LogisticRegression(max_iter=1000))
        theirs = [peer.fit(features[given], truth[given]).score(features[rest], truth[rest]) for peer in peers]
        ours = (prediction.labels == truth)[rest].mean()
        shares.append([ours, *theirs, prediction.accuracy, prediction.confidences[rest].mean()])

        wrong, labels = random.choice(len(keys), PLANTED, replace=False), truth.copy()
        labels[wrong] = [random.choice(classes[classes != label]) for label in truth[wrong]]
        first = [doubt.key for doubt in predict(model, folder, keys, labels).doubted[:PLANTED]]
        found.append(sum(any(name.endswith(key) for name in first) for key in keys[wrong]))
    percents = [f"{100 * share:.1f}" for share in np.mean(shares, axis=0)]
    return [f"{folder.parent.name}/{folder.name}", *percents, f"{np.mean(found):.1f} (at least {min(found)})"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="+", type=Path)
    parser.add_argument("--model", default="vit_small_patch14_dinov2.lvd142m")
    parser.add_argument("--draws", type=int, default=10)
    arguments = parser.parse_args()
    with contextlib.redirect_stdout(io.StringIO()):
        rows = [measure(arguments.model, folder.resolve(), arguments.draws) for folder in arguments.folders]
    header = ["set", "predict", "logistic regression", "on standardised features", "expected", "mean confidence"]
    print(table([*header, f"planted among the first {PLANTED}"], rows))


if __name__ == "__main__":
    main()
