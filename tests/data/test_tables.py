from pathlib import Path

import pytest

from ssltk import UserError
from ssltk.data.sources.tables import read_table

CLEAN = "path,label,domain\nimg/a.png,cat,photo\nimg/b é.png,7,sketch\n"


def read(text):
    Path("img").mkdir(exist_ok=True)
    for name in ("a.png", "b é.png"):
        Path("img", name).touch()
    Path("t.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    return read_table(Path("t.csv"))


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(",", ";"),
        "sep=;\n" + CLEAN.replace(",", ";"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", ", "),
        CLEAN.replace("path,label,domain", '"Path"," LABEL ",Domain'),
        CLEAN.replace("\n", "\n,,\n\n"),
        CLEAN.replace("\n", ",,\n"),
        "My pictures, 2027,,\n\n" + CLEAN,
        CLEAN.replace("img/", ".\\img\\"),
        CLEAN.replace("7", "7.0"),
        CLEAN + CLEAN,
        'domain,notes,path,label\nphoto,"x,\ny",img/a.png,cat\nsketch,,img/b é.png,7',
    ],
    ids=range(15),
)
def test_a_table_as_spreadsheets_save_it_equals_the_clean_one(text):
    found = [(record.key, record.label, record.domain) for record in read(text)]
    assert found == [("img/a.png", "cat", "photo"), ("img/b é.png", "7", "sketch")]


def test_several_labels_and_difficult_ones():
    [record] = read("path,labels,difficult\nimg/a.png,cat | dog,bird")
    assert (record.labels, record.difficult) == (("cat", "dog"), ("bird",))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("path", "file"), "no column named 'path'"),
        ("path,lable\nimg/a.png,cat", "Did you mean 'label'"),
        (CLEAN.replace("domain", "Label"), "two columns named 'label'"),
        (CLEAN + "img/a.png,dog,photo", "lines 2 and 4 say different things"),
        (CLEAN + ",dog,photo", "line 4: the row has no path"),
        (CLEAN + "img/c.png,dog,photo", "line 4: there is no file img/c.png"),
        (CLEAN.replace("cat", "cat,dog"), "line 2: the row does not fit"),
        (CLEAN.replace("cat", '"cat'), "close every quote"),
        (CLEAN.replace("7", "Cat"), "both 'Cat' and 'cat'"),
        (CLEAN.encode("cp1252"), "not UTF-8"),
    ],
    ids=range(10),
)
def test_an_ambiguous_table_is_refused_with_the_cause(text, message):
    with pytest.raises(UserError, match=message):
        read(text)
