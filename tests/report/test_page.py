from html.parser import HTMLParser
from pathlib import Path

from collection import PRELAX, write_collection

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
    page = Page("run/report.html")
    assert all(source.startswith("data:image/") for source in page.sources)
    assert not page.tags & {"script", "link", "iframe"}
    expected = [f"{prefix}{HOSTILE}" for prefix in "cdf"] + [
        f"{results['knn']['top1']:.1%}",
        "r3s",
        "by class",
        "by domain",
    ]
    expected += ["by rotation", "mutual_information/multiplier", "timm.create_model", "batch_size = 8", "torch "]
    assert [text for text in expected if text not in page.text] == []


def test_an_unlabelled_run_has_a_report_too(train):
    train("data.layout=flat", "evaluation.report=true")
    text = Page("run/report.html").text
    assert "have not collapsed" in text and "Nearest neighbours" in text and "by class" not in text
