"""A comparison as JSON, as tables and as a plot."""

import platform
from dataclasses import asdict
from importlib import metadata
from pathlib import Path

import torch
from matplotlib.figure import Figure

from measuring import markdown, processor
from ssltk import files
from suites.setting import Section, Setting

PACKAGES = ("ssltk", "lightly", "stable-pretraining", "torch", "torchvision", "timm", "lightning", "kornia", "pillow")


def describe(setting: Setting) -> dict[str, str]:
    facts = {"hardware": processor() + (f"; {torch.cuda.get_device_name()}" if setting.device == "cuda" else "")}
    versions = [f"{x} {found.version}" for x in PACKAGES for found in metadata.distributions(name=x)]
    facts["versions"] = ", ".join([f"Python {platform.python_version()}", *dict.fromkeys(versions)])
    if absent := sorted(setting.inputs.stood_in_for):
        facts["stand-ins"] = f"the bundled sample takes the place of {' and '.join(absent)}"
    return facts | ({"smoke test": "these figures say nothing about speed"} if setting.smoke else {})


def as_markdown(section: Section) -> str:
    columns = list(next(iter(section.rows.values())))
    rows = [[name, *(_shown(row[column]) for column in columns)] for name, row in section.rows.items()]
    return "\n\n".join([f"## {section.title}", markdown(["", *columns], rows), *section.notes])


def write(sections: list[Section], facts: dict[str, str], folder: Path) -> None:
    files.write_json(folder / "comparison.json", {"format": 1, **facts, "sections": [asdict(x) for x in sections]})
    about = "\n".join(f"- {name}: {fact}" for name, fact in facts.items())
    files.write_text(folder / "comparison.md", "\n\n".join(["# Comparison", about, *map(as_markdown, sections)]) + "\n")
    _plot(sections, "\n".join(facts.values())).savefig(folder / "comparison.png", dpi=100)


def _plot(sections: list[Section], caption: str) -> Figure:
    heights = [len(section.rows) + 1 for section in sections]
    figure = Figure(figsize=(10, 0.2 * sum(heights) + 0.8 * len(sections) + 0.6), layout="constrained")
    figure.supxlabel(caption, fontsize=8)
    for axes, section in zip(
        figure.subplots(len(sections), squeeze=False, height_ratios=heights)[:, 0], sections, strict=True
    ):
        column = next(iter(next(iter(section.rows.values()))))
        values = [row[column] for row in section.rows.values()]
        colours = ["tab:blue" if name == "ssltk" else "darkgrey" for name in section.rows]
        scores = [f", kNN {row['kNN']:.1f}" if "kNN" in row else "" for row in section.rows.values()]
        labels = [_shown(value) + score for value, score in zip(values, scores, strict=True)]
        axes.bar_label(axes.barh(list(section.rows), values, color=colours), labels, padding=3)
        axes.set_title(f"{section.title}: {column}", loc="left", fontsize=10)
        axes.invert_yaxis()
        axes.margins(x=0.18)
        axes.spines[["top", "right"]].set_visible(False)
    return figure


def _shown(value: float) -> str:
    return f"{value:,.{0 if isinstance(value, int) or value >= 100 else 1 if value >= 10 else 2}f}"
