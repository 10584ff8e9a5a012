"""What `predict` makes of a few labels, against scikit-learn and against its own fit on the labels alone.

Each folder holds class folders, or domain folders that hold those. Features are computed once, and come from the cache
after that. The draws run the command's own code from there on.
"""

import argparse
import contextlib
import io
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean

import numpy as np
import torch
import torch.nn.functional as F
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.semi_supervised import LabelSpreading

from measuring import markdown, processor
from ssltk.commands.embedder import Embedder, embedding
from ssltk.commands.labels.fit import learn
from ssltk.commands.labels.pool import Pool
from ssltk.commands.select import worth_labelling
from ssltk.commands.settings import Settings
from ssltk.inference.features import FeatureTable
from ssltk.inference.forward import Tap
from ssltk.tasks.classifier import fit_classifier

PLANTED, ROUNDS, EACH_ROUND = 50, 5, 50


@dataclass
class Images:
    name: str
    embedder: Embedder
    table: FeatureTable
    truth: np.ndarray
    domains: np.ndarray

    @property
    def classes(self) -> np.ndarray:
        return np.unique(self.truth)

    def draw(self, each: int, seed: int, among: np.ndarray | None = None) -> np.ndarray:
        rows = np.random.default_rng(seed).permutation(len(self.truth) if among is None else among)
        return np.concatenate([rows[self.truth[rows] == name][:each] for name in self.classes])

    def rest(self, given: np.ndarray) -> np.ndarray:
        return np.setdiff1d(np.arange(len(self.truth)), given)

    def pool(
        self, given: np.ndarray, rows: np.ndarray, labels: np.ndarray | None = None, domains: bool = False
    ) -> Pool:
        """Without `domains`, the images' domains are hidden, as they are from the peers."""

        def table(some: np.ndarray, names: list[str | None]) -> FeatureTable:
            found = self.table.take(some.tolist())
            records = zip(found.records, names, strict=True)
            return replace(
                found, records=[replace(x, label=y, domain=x.domain if domains else None) for x, y in records]
            )

        names = (self.truth[given] if labels is None else labels).tolist()
        return Pool.of(self.name, table(given, names), table(rows, [None] * len(rows)))

    def predict(self, given: np.ndarray, rows: np.ndarray, **options):
        return learn(self.embedder, self.pool(given, rows, **options))[0].answer()

    def alone(self, given: np.ndarray, rows: np.ndarray) -> np.ndarray:
        names, labels = np.unique(self.truth[given], return_inverse=True)
        vectors = self.table.vectors
        return names[fit_classifier(vectors[given], torch.from_numpy(labels), len(names))(vectors[rows]).argmax(1)]

    def scores(self, guesses: np.ndarray, rows: np.ndarray) -> tuple[float, float]:
        """The accuracy, and the balanced one, in %."""
        right, truth = guesses == self.truth[rows], self.truth[rows]
        return 100 * right.mean(), 100 * fmean(right[truth == name].mean() for name in np.unique(truth))


def few(images: Images, draws: int) -> dict[str, str]:
    """Four labels a class, in % of the other images. Each peer has the best of its settings on each set."""
    features, found = images.table.vectors.numpy(), []
    units = F.normalize(images.table.vectors - images.table.vectors.mean(0)).numpy()
    numbers = np.unique(images.truth, return_inverse=True)[1]
    for seed in range(draws):
        rest = images.rest(given := images.draw(4, seed))
        linear = LogisticRegression(max_iter=1000), make_pipeline(StandardScaler(), LogisticRegression(max_iter=1000))
        guesses = [images.predict(given, rest).prediction.labels, images.alone(given, rest)]
        guesses += [peer.fit(features[given], images.truth[given]).predict(features[rest]) for peer in linear]
        partial = np.where(np.isin(np.arange(len(numbers)), given), numbers, -1)
        for neighbours, alpha in ((7, 0.2), (10, 0.9), (20, 0.8)):
            spreading = LabelSpreading("knn", n_neighbors=neighbours, alpha=alpha, max_iter=100).fit(units, partial)
            guesses.append(images.classes[spreading.transduction_[rest]])
        found.append([images.scores(x, rest)[0] for x in guesses])
    ours, alone, *peers = np.mean(found, axis=0)
    linear, spreading = max(peers[:2]), max(peers[2:])
    row = {"predict": ours, "labels alone": alone, "logistic regression": linear, "LabelSpreading": spreading}
    return {name: f"{x:.1f}" for name, x in row.items()} | {
        "errors against regression": f"{(100 - ours) / (100 - linear):.2f}"
    }


def chosen(images: Images, draws: int) -> dict[str, str]:
    """Labels that `select` chose, in % of the other images. Each draw leaves out another tenth of the set."""
    found = {count: [] for count in (20, 40)}
    for seed in range(draws):
        rows = np.random.default_rng(seed).permutation(len(images.truth))[len(images.truth) // 10 :]
        order = rows[worth_labelling(images.pool(rows[:0], rows), torch.ones(len(rows)), max(found))]
        for count, shares in found.items():
            rest = np.setdiff1d(rows, order[:count])
            shares.append(images.scores(images.predict(order[:count], rest).prediction.labels, rest)[0])
    return {f"from {count}": f"{fmean(shares):.1f}" for count, shares in found.items()}


def hard(images: Images, draws: int) -> dict[str, str]:
    """Points gained over the labels alone, in accuracy and in balanced accuracy, where a graph may do harm."""
    found: dict[str, list[np.ndarray]] = {}
    for seed in range(draws):
        random, classes = np.random.default_rng(seed), images.classes
        rest = random.permutation(images.rest(given := images.draw(4, seed)))
        by_class = [rest[images.truth[rest] == name] for name in random.permutation(classes)]
        sizes = min(map(len, by_class)) * np.geomspace(1, 1 / 20, len(classes))
        cases = {
            "4 labels a class": (given, rest),
            "classes from 1 to 1/20": (
                given,
                np.concatenate([x[: round(n)] for x, n in zip(by_class, sizes, strict=True)]),
            ),
            "60 unlabelled": (given, rest[:60]),
            "one class": (given, rest[images.truth[rest] == classes[seed % len(classes)]]),
            "40 labels a class": (many := images.draw(40, seed), images.rest(many)),
        }
        for name, (labelled, rows) in cases.items():
            ours = images.scores(images.predict(labelled, rows).prediction.labels, rows)
            found.setdefault(name, []).append(np.subtract(ours, images.scores(images.alone(labelled, rows), rows)))
    return {name: "{:+.1f}, {:+.1f}".format(*np.mean(gains, axis=0)) for name, gains in found.items()}


def loop(images: Images, draws: int) -> dict[str, str]:
    """From five labels a class, five rounds of labelling the 50 images that it asks for. Half the draws."""
    errors, held, widths, recalls, doubted = [], [], [], [], []
    for seed in range(draws // 2):
        given = images.draw(5, seed)
        for _ in range(ROUNDS):
            learned, _ = learn(images.embedder, images.pool(given, rest := images.rest(given)))
            prediction, doubts = learned.answer()
            right = prediction.labels == images.truth[rest]
            errors.append(100 * (prediction.accuracy - right.mean()))
            held.append(prediction.interval[0] <= right.mean() <= prediction.interval[1])
            widths.append(100 * np.diff(prediction.interval)[0])
            recalls += [
                abs(prediction.recall[x] - right[images.truth[rest] == x].mean()) for x in np.unique(images.truth[rest])
            ]
            doubted.append(len(prediction.doubted) / len(given))
            given = np.concatenate([given, rest[worth_labelling(learned.pool, doubts, EACH_ROUND)]])
    row = {"last accuracy": 100 * right.mean(), "promise off by": np.abs(errors).mean(), "its bias": fmean(errors)}
    row |= {"% held by the interval": 100 * fmean(held), "its width": fmean(widths)}
    row |= {"recall off by": 100 * np.nanmean(recalls), "% of labels doubted": 100 * fmean(doubted)}
    return {name: f"{value:.1f}" for name, value in row.items()}


def unseen(images: Images, draws: int) -> dict[str, str]:
    """Each class in turn has no labels. In % of its images, and of the others'."""
    row = {}
    for each in (5, 20):
        found = []
        for seed, name in enumerate(images.classes):
            given = (drawn := images.draw(each, seed))[images.truth[drawn] != name]
            prediction = images.predict(given, rest := images.rest(given)).prediction
            new, known = images.truth[rest] == name, rest[images.truth[rest] != name]
            gain = (prediction.labels[~new] == images.truth[known]).mean() - (
                images.alone(given, known) == images.truth[known]
            ).mean()
            sure, marked = prediction.confidences > 0.9, prediction.unfamiliar
            found.append([sure[new].mean(), sure[~new].mean(), marked[new].mean(), marked[~new].mean(), gain])
        means = 100 * np.mean(found, axis=0)
        row[f"{each} labels a class: over 0.9"] = "{:.1f}, {:.1f}".format(*means[:2])
        row[f"{each}: unfamiliar"] = "{:.1f}, {:.1f}".format(*means[2:4])
        row[f"{each}: gain on the others"] = f"{means[4]:+.1f}"
    return row


def across(images: Images, draws: int) -> dict[str, str]:
    """Ten labels a class in each domain in turn, in % of the other domains' images. Half the draws."""
    found = []
    for seed in range(draws // 2 if len(set(images.domains)) > 1 else 0):
        for index, domain in enumerate(np.unique(images.domains)):
            given = images.draw(10, seed, np.flatnonzero(images.domains == domain))
            rest = images.rest(given)
            others = images.domains[rest] != domain
            ours = images.predict(given, rest, domains=True).prediction.labels[others]
            batch = rest[others & (images.truth[rest] == images.classes[(seed + index) % len(images.classes)])]
            pairs = [(ours, rest[others]), (images.alone(given, rest[others]), rest[others])]
            pairs += [
                (images.predict(given, batch, domains=True).prediction.labels, batch),
                (images.alone(given, batch), batch),
            ]
            found.append([images.scores(*pair)[0] for pair in pairs])
    names = "predict", "labels alone", "SOURCE of one class", "the same, labels alone"
    return {name: f"{x:.1f}" for name, x in zip(names, np.mean(found, axis=0), strict=True)} if found else {}


def planted(images: Images, draws: int) -> dict[str, str]:
    """Every image is labelled, and 50 labels are made wrong. Half the draws."""
    found, rows = [], np.arange(len(images.truth))
    for seed in range(draws // 2):
        random, labels = np.random.default_rng(seed), images.truth.copy()
        wrong = random.choice(rows, PLANTED, replace=False)
        labels[wrong] = [random.choice(images.classes[images.classes != name]) for name in labels[wrong]]
        doubted = [doubt.key for doubt in images.predict(rows, rows[:1], labels=labels).prediction.doubted]
        keys = {images.table.records[row].key for row in wrong}
        found.append([len(keys & set(doubted[:PLANTED])), len(keys & set(doubted)), len(doubted)])
    names = f"among the first {PLANTED} doubted", "among all", "doubted"
    return {name: f"{x:.1f}" for name, x in zip(names, np.mean(found, axis=0), strict=True)}


PARTS = {part.__name__: part for part in (few, chosen, hard, loop, unseen, across, planted)}


def opened(model: str, folder: Path, overrides: list[str]) -> Images:
    settings = Settings(model, overrides)
    source = settings.open(folder, labelled=True)
    with embedding(settings, source, Tap()) as embedder:
        table = embedder.embed_source(source)
    labels, domains = np.array([x.label for x in table.records]), np.array([x.domain or "" for x in table.records])
    return Images(f"{folder.parent.name}/{folder.name}", embedder, table, labels, domains)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="+", type=Path)
    parser.add_argument("--model", default="vit_small_patch14_dinov2.lvd142m")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--draws", type=int, default=10)
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    arguments = parser.parse_args()
    with contextlib.redirect_stdout(io.StringIO()):
        sets = [opened(arguments.model, folder.resolve(), arguments.set) for folder in arguments.folders]
    for part in map(PARTS.get, arguments.parts):
        with contextlib.redirect_stdout(io.StringIO()):
            rows = {images.name: row for images in sets if (row := part(images, arguments.draws))}
        if rows:
            header = ["set", *next(iter(rows.values()))]
            print(
                part.__doc__,
                markdown(header, [[name, *row.values()] for name, row in rows.items()]),
                "",
                sep="\n",
                flush=True,
            )
    print(processor())


if __name__ == "__main__":
    main()
