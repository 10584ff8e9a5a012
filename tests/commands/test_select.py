import shutil
from pathlib import Path

import numpy as np
import pytest
from collection import fill_in, patterns, read_csv, write_patterns

import ssltk
from ssltk import UserError

TRUTH = np.r_[np.zeros(60, int), np.arange(40) % 4 + 1]


def test_the_first_labels_cover_every_class_and_no_copy_is_chosen(pixels):
    assert {TRUTH[int(key)] for key in ssltk.select(pixels, patterns(TRUTH), count=8)} == set(range(5))
    assert len(ssltk.select(pixels, patterns(TRUTH[:3]).repeat(4, 0), count=8)) == 3


def test_the_table_grows_and_its_labels_serve_predict(pixels):
    write_patterns("photos", TRUTH)
    first = ssltk.select(pixels, "photos", "work/table.csv", 12)
    second = ssltk.select(pixels, "photos", "work/table.csv", 3)
    fill_in("work/table.csv", lambda key: key[0])
    filled = Path("work/table.csv").read_bytes()
    third = ssltk.select(pixels, "photos", "work/table.csv", 5)
    rows = read_csv("work/table.csv")
    assert [row["key"] for row in rows] == first + second + third and len({row["key"] for row in rows}) == 20
    assert Path("work/table.csv").read_bytes().startswith(filled)
    assert [(row["guess"], row["label"]) for row in rows[15:]] == [(key[0], "") for key in third]
    assert Path("work/table.html").read_text().count("<figure>") == 5
    shutil.move("photos", "moved")
    found = ssltk.predict(pixels, "work/table.csv", "moved")
    assert np.mean([key[0] == label for key, label in zip(found.keys, found.labels, strict=True)]) > 0.95


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_table_of_somebodys_own_keeps_its_columns_separator_and_encoding(pixels, encoding):
    write_patterns("photos", TRUTH)
    text = "Class;File name;remark\r\nchêne;photos/0_0.png;vérifié\r\norme;photos/1_60.png;"
    Path("mine.csv").write_bytes(text.encode(encoding))
    keys = ssltk.select(pixels, "photos", "mine.csv", 2)
    assert Path("mine.csv").read_bytes().decode(encoding) == text + "".join(f"\r\n;photos/{x};" for x in keys) + "\r\n"


def test_other_files_and_counts_are_refused_and_nothing_is_lost(pixels):
    write_patterns("photos", TRUTH[:5])
    texts = {"notes.csv": "day,rain\n1,2\n", "list.csv": "path,size\na.png,3\n", "table.html": "mine"}
    for name, text in texts.items():
        Path(name).write_text(text)
    for name in ("notes.csv", "list.csv", "table.csv", "table.txt"):
        with pytest.raises(UserError, match=Path(name).stem):
            ssltk.select(pixels, "photos", name)
    with pytest.raises(UserError, match="cannot choose 0"):
        ssltk.select(pixels, "photos", count=0)
    assert {file.name: file.read_text() for file in Path().glob("*.*")} == texts
