from pathlib import Path

import pytest

from ssltk import UserError
from ssltk.recipe.reader import find_recipe, parse_overrides, read_recipe


def read(text, name="recipe.toml"):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return read_recipe(find_recipe(name))


def test_a_path_is_relative_to_the_file_that_names_it_or_to_the_working_directory(tmp_path):
    read('output = "out"\n[data]\ntrain = "images"', "base/parent.toml")
    merged = read('extends = "../base/parent.toml"\nplugins = ["idea.py"]', "mine/child.toml")
    assert merged.changed(parse_overrides(["data.val=held"]), None).table == {
        "data": {"train": str(tmp_path / "base/images"), "val": str(tmp_path / "held")},
        "plugins": [str(tmp_path / "mine/idea.py")],
    }


def test_a_recipe_may_extend_the_shipped_one_of_its_own_name():
    assert read('extends = "byol.toml"', "byol.toml").table["head"]["name"] == "byol"


def test_a_recipe_saved_on_windows_equals_the_clean_one():
    clean = read('[data]\ntrain = "my data/train"\n').table
    assert read(b"\xef\xbb\xbf[data]\r\ntrain = 'my data\\train'\r\n").table == clean


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('[data]\ntrain = "data\\train"', "data.train: TOML read a backslash"),
        ('[data]\ntrain = "C:\\Users"', "forward slashes"),
        ("[data]".encode("utf-16"), "not UTF-8"),
        ("[data\n", "not valid TOML"),
        ('extends = "byoll"', "Did you mean 'byol'"),
        ("#" * (2 << 20), "over 1 MiB"),
    ],
    ids=range(6),
)
def test_an_unreadable_recipe_is_refused_with_the_cause(text, message):
    with pytest.raises(UserError, match=rf"recipe\.toml.*{message}"):
        read(text)


def test_a_circle_of_recipes_is_refused():
    Path("a.toml").write_text('extends = "b.toml"')
    with pytest.raises(UserError, match="circle"):
        read('extends = "a.toml"', "b.toml")
