import pickle
import zipfile
from pathlib import Path

import pytest
from collection import numbered, write_tar

from ssltk import UserError
from ssltk.data.sources import open_source


def write(name, members):
    if not name.endswith(".zip"):
        return write_tar(name, members, {"tar": "w", "tgz": "w:gz", "xz": "w:xz"}[name.rpartition(".")[2]])
    with zipfile.ZipFile(name, "w", zipfile.ZIP_DEFLATED) as archive:
        for path, content in members.items():
            archive.writestr(path, content)
    return name


def read(spec):
    return sorted((record.key, record.label, record.content) for record in open_source(spec).records())


@pytest.fixture(params=["set.zip", "set.tar", "set.tgz", "set.tar.xz"])
def name(request):
    return request.param


@pytest.mark.parametrize("wrapper", ["", "pets/", "./home/me/pets/"])
def test_an_archive_reads_as_the_folder_in_it(name, wrapper):
    members = {"cat/1.png": numbered(1), "dog/2.png": numbered(2), "cat/._1.png": b"", "README": b""}
    write(name, {wrapper + path: content for path, content in members.items()})
    assert read(name) == [("cat/1.png", "cat", numbered(1)), ("dog/2.png", "dog", numbered(2))]


def test_a_split_inside_is_asked_for_and_can_be_named(name):
    write(name, {f"set/{split}/{label}/1.png": numbered(1) for split in ("train", "val") for label in "ab"})
    with pytest.raises(UserError, match="holds the splits train, val"):
        read(name)
    assert [row[:2] for row in read(f"{name}/val")] == [("a/1.png", "a"), ("b/1.png", "b")]
    assert [row[:2] for row in read(f"{name}#val")] == [("val/a/1.png", "a"), ("val/b/1.png", "b")]
    with pytest.raises(UserError, match="Did you mean 'train'"):
        read(f"{name}/trian")


def test_metadata_inside_gives_the_labels(name):
    write(name, {"set/images/1.png": numbered(1), "set/metadata.csv": b"file_name,label\nimages/1.png,cat"})
    assert read(name) == [("images/1.png", "cat", numbered(1))]


def test_an_opened_archive_can_go_to_a_worker(name):
    source = open_source(write(name, {"a/1.png": numbered(1), "b/2.png": numbered(2)}))
    assert list(pickle.loads(pickle.dumps(source.parts[0])).records()) == list(source.records())


def test_a_zip_trains_when_streamed_by_two_workers(train):
    write("set.zip", {f"{index % 2}/{index}.png": numbered(index) for index in range(40)})
    results = train("data.train=set.zip", "data.val=false", "data.cache=false", "data.workers=2")
    assert (results["run"]["steps"], results["run"]["skipped_images"]) == (4, 0)


def test_names_in_a_zip_are_utf_8_without_the_flag_or_else_code_page_437():
    content = Path(write("set.zip", {"ch~~ne/1.png": numbered(1), "h~tre/2.png": numbered(2)})).read_bytes()
    Path("set.zip").write_bytes(content.replace(b"ch~~ne", "chêne".encode()).replace(b"h~tre", "hêtre".encode("cp437")))
    assert open_source("set.zip").classes == ("chêne", "hêtre")


def test_a_cut_zip_is_named():
    write("set.zip", {"1.png": numbered(1)})
    Path("set.zip").write_bytes(Path("set.zip").read_bytes()[:-30])
    with pytest.raises(UserError, match=r"set\.zip is cut short"):
        read("set.zip")
