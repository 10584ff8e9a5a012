from html.parser import HTMLParser
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
from collection import PRELAX, write_collection
from sklearn.metrics import confusion_matrix

from ssltk import Features
from ssltk.report import page, plots, tables

HOSTILE = "<img src=x onerror=alert(1)>$\\frac{$ 猫"


class Page(HTMLParser):
    def __init__(self, file):
        super().__init__()
        self.tags, self.sources, self.text = set(), [], ""
        self.feed(Path(file).read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.sources += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def test_the_report_is_whole_and_offline_and_names_stay_text(train):
    write_collection(Path("data"), 8, 0, domains=("day", f"d{HOSTILE}"), classes=("plain", f"c{HOSTILE}"))
    Path(f"data/day/plain/<script>f{HOSTILE}.png").write_text("broken")
    results = train("data.train=data", "evaluation.report=true", *PRELAX, "constraints.mutual_information.at_least=1")
    report = Page("run/report.html")
    assert all(source.startswith("data:image/") for source in report.sources)
    assert not report.tags & {"script", "link", "iframe"}
    expected = [f"{prefix}{HOSTILE}" for prefix in "cdf"] + [
        f"{results['knn']['top1']:.1%}",
        "r3s",
        "by class",
        "by domain",
    ]
    expected += ["by rotation", "mutual_information/multiplier", "timm.create_model", "batch_size = 8", "torch "]
    low, high = results["verdict"]["interval"]
    expected += [f"{100 * low:+.1f} to {100 * high:+.1f}", "across_domains", "Classes, by knn"]
    assert [text for text in expected if text not in report.text] == []


def test_an_unlabelled_run_has_a_report_too(train):
    train("data.layout=flat", "evaluation.report=true")
    text = Page("run/report.html").text
    assert "have not collapsed" in text and "Nearest neighbours" in text and "by class" not in text


def test_the_confusion_matrix_is_scikit_learns_for_the_classes_with_most_mistakes(monkeypatch):
    monkeypatch.setattr(tables, "MOST_CLASSES", 3)
    labels = torch.arange(200) % 5
    predictions = torch.where(labels < 2, labels, torch.randint(5, (200,)))
    images = Features(torch.empty(200, 0), labels, labels, tuple("abcde"))
    table = tables.class_table("knn", SimpleNamespace(images=images, predictions=predictions), {"c": {"top1": 0.25}})
    matrix = confusion_matrix(labels, predictions)
    assert [[count for count, _ in row["cells"]] for row in table["rows"]] == [
        [*x[2:], x[:2].sum()] for x in matrix[2:]
    ]
    assert [table["rows"][0][key] for key in ("name", "trained", "start")] == ["c", f"{matrix[2, 2] / 40:.1%}", "25.0%"]


def test_on_a_map_no_two_classes_share_a_colour_and_the_rest_is_grey():
    names = [f"c{index}" for index in [*range(30), *range(10, 30)]] + [None] * 10
    legend = page._coloured(np.random.default_rng(0).random((60, 2)), "class", names)["legend"]
    assert [name for name, _ in legend] == [*(f"c{index}" for index in range(10, 30)), "others"]
    assert len({colour for _, colour in legend}) == 21 and legend[-1][1] == plots.UNKNOWN
