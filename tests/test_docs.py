"""The docs' tables are current, and their examples run."""

import re
import shutil
from pathlib import Path

import pytest
from collection import ROOT, metrics_of

import ssltk
from ssltk import testing
from ssltk.commands import plugins
from ssltk.recipe import settings
from ssltk.recipe.options import options_of
from ssltk.recipe.reader import find_recipe, read_recipe
from ssltk.recipe.resolved import Recipe
from ssltk.registry import Registry

VIT = {"encoder": {"name": "timm", "model": "test_vit"}}
USES = {
    "decorrelate": ["constraints.decorrelate.at_most=0.01"],
    "gamma": ["views.augmentations.gamma={}", "constraints.augmentation_pl={}"],
    "weak_strong": ["views.name=weak_strong"],
    "patches": ["encoder.name=patches"],
    "small_mae": ["head.name=small_mae", "views.count=1", "views.size=32", "encoder.model=test_vit"],
    "centroid": ["evaluators.centroid={}"],
}


def page(name):
    return (ROOT / "docs" / name).read_text(encoding="utf-8")


def blocks(name, language):
    return re.findall(rf"```{language}\n(.*?)```", page(name), flags=re.DOTALL)


@pytest.mark.parametrize(
    ("name", "code"),
    list(zip(USES, blocks("plugins.md", "python") + blocks("hooks.md", "python"), strict=True)),
    ids=USES,
)
def test_an_example_plugin_conforms_and_trains(train, name, code):
    Path("idea.py").write_text(code)
    [entry] = [entry for entry in Registry(["idea.py"]).entries if entry.name == name]
    getattr(testing, f"check_{entry.kind}")(entry.cls, **({"recipe": VIT} if name == "small_mae" else {}))
    results = train("plugins=idea.py", *USES[name])
    assert name in Path("run/recipe.toml").read_text()
    assert ssltk.evaluate("run", ["plugins=idea.py"])["knn"] == results["knn"]
    if name == "gamma":
        assert "augmentation_pl/gamma.offset" in metrics_of("run")[0]


def test_the_reference_page_is_current():
    ours = [entry for entry in Registry().entries if entry.package.replace("_", " ").split()[0] == "ssltk"]
    assert page("components.md").strip() == plugins.reference_page(ours), "run: ssltk plugins --markdown"


def test_the_recipe_page_has_every_core_key_and_a_valid_example():
    text = page("recipes.md")
    for cls in (settings.Data, settings.Optimizer, settings.Schedule, settings.Train, settings.Evaluation):
        assert [name for name in options_of(cls) if f"`{cls.__name__.lower()}.{name}`" not in text] == []
    assert [
        name for name in [*options_of(settings.Weighting), *options_of(settings.Readout)] if f"`{name}`" not in text
    ] == []
    Path("example.toml").write_text(blocks("recipes.md", "toml")[0])
    assert Recipe(read_recipe(find_recipe("example.toml"))).constraints["turn"].name == "rotation_pl"


def test_the_readmes_recipe_trains_with_its_plugin(images):
    Path("mine.toml").write_text(blocks("../README.md", "toml")[0])
    Path("my_idea.py").write_text(blocks("../README.md", "python")[0])
    shutil.copytree(images / "val/day", "studio")
    shutil.copytree(images / "val/night", "phone")
    results = ssltk.train("mine.toml", ["train.steps=2", "evaluation.report=false", "evaluators.linear=false"])
    assert results["knn"]["domains"].keys() == {"studio", "phone"} and "decorrelate" in results["run"]["bounds"]
    kinds = [entry.kind for entry in Registry().entries if not entry.third_party]
    assert f"{kinds.count('head')} heads and {kinds.count('constraint')} constraints" in page("../README.md")


@pytest.mark.parametrize(
    "file", [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))], ids=lambda file: file.name
)
def test_links_lead_somewhere(file):
    text = re.sub(r"```.*?```", "", file.read_text(encoding="utf-8"), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        target = file.parent / path if path else file
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text(encoding="utf-8"))
            assert anchor in [re.sub(r"[^\w -]", "", x).lower().replace(" ", "-") for x in headings], f"{path}#{anchor}"
