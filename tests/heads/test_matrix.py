"""docs/heads.md covers every shipped head and constraint, and what it says of each pair is true."""

import re

from collection import ROOT

from ssltk.errors import OptionError
from ssltk.recipe.reader import find_recipe, read_recipe
from ssltk.testing.trial import TinyEncoder, Trial, advance, narrow_head, registry_with

REGISTRY = registry_with("encoder", TinyEncoder)


def shipped(kind):
    entries = [entry for entry in REGISTRY.entries if re.fullmatch(r"ssltk(_\w+)?", entry.package)]
    return {entry.name for entry in entries if entry.kind == kind}


def table_under(heading):
    section = (ROOT / "docs" / "heads.md").read_text(encoding="utf-8").split(f"\n## {heading}")[1].split("\n#")[0]
    lines = [line for line in section.splitlines() if line.startswith("| ") and "---" not in line]
    return [[cell.strip(" `") for cell in line.strip("|").split("|")] for line in lines]


def matrix():
    """For each head, what the page says of each constraint. One that has no column goes with every head."""
    (_, *columns), *rows = table_under("Which constraints")
    for heads, *cells in rows:
        said = {name: cell for names, cell in zip(columns, cells, strict=True) for name in names.split("`, `")}
        for head in heads.split("`, `"):
            yield head, dict.fromkeys(sorted(shipped("constraint")), "yes") | said


def outcome(head, constraints):
    views = read_recipe(find_recipe(head)).table["views"] | {"size": 16}
    if views.get("name", "multi_view") == "multi_view":
        views = {"size": 16, "count": views.get("count", 2), "rotated": True}
    terms = {f"its_{name}": {"name": name} for name in constraints}
    trial = Trial(REGISTRY, {"views": views, "head": narrow_head(REGISTRY, head), "constraints": terms})
    try:
        with trial.trainer() as trainer:
            return "yes" if advance(trainer, 2)[-1]["loss"].isfinite() else "fails"
    except OptionError as error:
        assert error.key.removeprefix("constraints.") in terms
        return "no " + re.search(r"head's (\w+)|view '(\w+)'", error.problem).expand(r"\1\2")


def test_the_page_has_every_head_and_constraint():
    assert {row[0] for row in table_under("The heads")[1:]} == shipped("head")
    assert {row[0] for row in table_under("The constraints")[1:]} == shipped("constraint")
    assert sorted(head for head, _ in matrix()) == sorted(shipped("head"))


def test_each_head_trains_with_its_constraints_together_and_refuses_the_others_as_the_matrix_says():
    for head, said in matrix():
        assert outcome(head, [name for name in said if said[name] == "yes"]) == "yes", head
        refused = {name: cell for name, cell in said.items() if cell != "yes"}
        assert {name: outcome(head, [name]) for name in refused} == refused, head
