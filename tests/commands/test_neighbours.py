import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from collection import photo, write_numbered_shards
from PIL import Image
from sklearn.neighbors import NearestNeighbors

import ssltk
from ssltk import UserError


@pytest.mark.parametrize("run", ["finished", "aligned"])
def test_neighbours_agree_with_scikit_learn_and_leave_out_the_query(request, run, images, command, capsys):
    run = request.getfixturevalue(run)
    keys, features = ssltk.embed(run, images / "val")
    row = keys.tolist().index("day/down/0.png")
    expected = keys[NearestNeighbors(n_neighbors=3, metric="cosine").fit(features).kneighbors()[1][row]].tolist()
    assert command("neighbours", run, images / "val", images / "val/day/down/0.png", "day/down/0.png", "-k", 3) == 0
    table = [line.split("\t") for line in capsys.readouterr().out.splitlines() if "\t" in line]
    assert [cells[3] for cells in table[1:]] == 2 * expected
    assert Image.open("neighbours.png").size == (560, 274)


def test_a_query_may_be_a_row_or_an_image_and_a_copy_is_a_neighbour(pixels):
    array = np.stack([np.asarray(photo(8, 8, seed)) for seed in (0, 1, 2, 1)])
    by_row, by_image, by_array = ssltk.neighbours(pixels, array, [1, photo(8, 8, 2), array[0]], 1, "sheet.png")
    assert [(x.key, round(x.cosine, 4)) for x in by_row + by_image + by_array] == [("3", 1), ("2", 1), ("0", 1)]


def test_the_sheet_shows_images_from_shards(pixels):
    [[nearest]] = ssltk.neighbours(pixels, write_numbered_shards("shards", [3, 3]), ["4"], 1, "sheet.png")
    sheet = Image.open("sheet.png")
    assert [sheet.getpixel((x, 60)) for x in (60, 220)] == [(0, 4, 0), (0, int(nearest.key), 0)]


def test_the_sheet_never_lands_among_the_images_or_on_another_file(finished, images, command, monkeypatch, capsys):
    shutil.copytree(images / "val" / "day", "photos")
    photo().save("mine.png")
    before = {file: file.read_bytes() for file in Path.cwd().rglob("*.png")}
    for sheet in ("mine.png", "photos/down/1.png", "photos/new.png", "photos/new/new.png"):
        assert command("neighbours", finished, "photos", "down/0.png", "--sheet", sheet) == 1
    root = Path.cwd()
    monkeypatch.chdir("photos")
    for _ in range(2):
        assert command("neighbours", finished, ".", "down/0.png") == 0
    assert {file: file.read_bytes() for file in root.rglob("*.png")} == before
    assert str(Path(os.environ["SSLTK_CACHE"], "neighbours.png")) in capsys.readouterr().out


def test_a_query_that_is_missing_or_unreadable_is_named(pixels, images):
    Path("broken.png").write_text("no image")
    for query, message in (("nothing.png", "neither a file nor a key"), ("broken.png", "broken.png cannot be read")):
        with pytest.raises(UserError, match=message):
            ssltk.neighbours(pixels, images / "val", [query])


def test_a_newline_in_a_name_starts_no_line(finished, command, capsys):
    Path("photos").mkdir()
    for index in range(12):
        photo(seed=index).save(f"photos/{index}\nverdict\tbetter.png")
    Path("photos/broken\nverdict.png").write_text("no image")
    assert command("neighbours", finished, "photos", "0\nverdict\tbetter.png") == 0
    assert command("neighbours", finished, "photos", "photos/broken\nverdict.png") == 1
    lines = "".join(capsys.readouterr()).splitlines()
    assert not any(line.strip().startswith("verdict") for line in lines)
    assert sum(line.count("\t") == 3 for line in lines) == 9
