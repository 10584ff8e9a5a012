import csv
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import ssltk
from ssltk import UserError
from ssltk.commands.spreadsheets import as_text


def table(file):
    with open(file, encoding="utf-8", newline="") as stream:
        return list(csv.DictReader(stream))


def patterns(labels, seed=0):
    """Noisy images of 8 px, each with its class's pattern."""
    looks = np.random.default_rng(99).uniform(64, 192, (max(labels) + 1, 4, 4, 3)).repeat(2, 1).repeat(2, 2)
    noise = np.random.default_rng(seed).normal(0, 40, (len(labels), 8, 8, 3))
    return (looks[labels] + noise).clip(0, 255).astype(np.uint8)


def write_classes(names, each=3):
    for index, image in enumerate(patterns(np.arange(each * len(names)) % len(names))):
        folder = Path("photos", names[index % len(names)])
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(folder / f"{index}.png")


def test_predict_labels_every_image_and_says_what_to_expect(pixels, capsys):
    write_classes(["oak", "elm", "ash"], each=5)
    truth = np.arange(30) % 3
    for index, image in enumerate(patterns(truth, seed=1)):
        Image.fromarray(image).save(f"photos/new{index}.png")
    prediction = ssltk.predict(pixels, "photos", "photos", "labels.csv")
    assert Path("labels.csv").read_text().startswith("key,label,confidence\n")
    rows = {row["key"]: row for row in table("labels.csv")}
    assert list(rows) == prediction.keys.tolist()
    assert [rows[f"new{index}.png"]["label"] for index in range(30)] == [("oak", "elm", "ash")[x] for x in truth]
    assert [float(row["confidence"]) for row in rows.values()] == pytest.approx(prediction.confidences, abs=1e-4)
    assert "expect 100.0% (95% interval 80% to 100%), by cross-validation on 15 labels" in capsys.readouterr().out
    assert [row["key"] for row in table("labels.next.csv")] == prediction.to_label
    assert sorted(prediction.to_label) == sorted(f"new{index}.png" for index in range(30))


def test_planted_wrong_labels_are_doubted_first(pixels):
    truth = np.arange(200) % 4
    given, planted = truth.copy(), np.arange(0, 200, 19)
    given[planted] = (given[planted] + 1) % 4
    array = patterns(truth)
    prediction = ssltk.predict(pixels, (array, given), array, "out.csv")
    assert sorted(int(doubt.key) for doubt in prediction.doubted) == planted.tolist()
    for row in table("out.doubted.csv"):
        assert (int(row["label"]), int(row["suggested"])) == (given[int(row["key"])], truth[int(row["key"])])
    assert prediction.to_label == []


def test_the_images_to_label_next_come_from_each_class_that_has_no_label(pixels):
    truth, known = np.arange(200) % 5, np.arange(15) % 3
    prediction = ssltk.predict(pixels, (patterns(np.r_[known, 4])[:-1], known), patterns(truth, seed=1))
    assert {truth[int(key)] for key in prediction.to_label[:3]} >= {3, 4}


def test_names_stay_text_in_a_spreadsheet_and_on_the_console(pixels, capsys):
    write_classes(["=1+1", "@home", 'Müller, "B"', "x\nverdict better"])
    ssltk.predict(pixels, "photos", "photos", "out.csv")
    rows = table("out.csv")
    assert {row["label"] for row in rows} == {"'=1+1", "'@home", 'Müller, "B"', "x\nverdict better"}
    assert not any(row["key"].startswith(("=", "@")) for row in rows)
    assert not any(line.startswith("verdict") for line in capsys.readouterr().out.splitlines())
    cells = ["-1", "-1+1", " =x", "\t=x", "+x", "a=b"]
    assert list(map(as_text, cells)) == ["-1", "'-1+1", "' =x", "'\t=x", "'+x", "a=b"]


def test_predict_replaces_its_own_tables_unless_they_were_edited(pixels):
    write_classes(["oak", "elm"])
    for _ in range(2):
        ssltk.predict(pixels, "photos", "photos", "out.csv")
    corrected = Path("out.csv").read_bytes().replace(b",elm,", b",oak,", 1)
    Path("out.csv").write_bytes(corrected)
    with pytest.raises(UserError, match="has been edited"):
        ssltk.predict(pixels, "photos", "photos", "out.csv")
    assert Path("out.csv").read_bytes() == corrected


@pytest.mark.parametrize("name", ["out.csv", "out.next.csv", "out.doubted.csv"])
@pytest.mark.parametrize("text", ["path,label\na.png,oak\n", "key,label,confidence\na.png,oak,sure\n", ""])
def test_somebody_elses_table_is_refused_before_anything_is_written(pixels, name, text):
    Path(name).write_text(text)
    with pytest.raises(UserError, match="did not write it"):
        ssltk.predict(pixels, "photos", "photos", "out.csv")
    assert [(file.name, file.read_text()) for file in Path().iterdir()] == [(name, text)]


def test_too_few_classes_and_several_labels_an_image_are_refused(pixels):
    write_classes(["oak"])
    with pytest.raises(UserError, match="only the class 'oak', and a classifier needs two"):
        ssltk.predict(pixels, "photos", "photos")
    with pytest.raises(UserError, match="has no labels"):
        ssltk.predict(pixels, "photos/oak", "photos")
    Path("table.csv").write_text("path,labels\nphotos/oak/0.png,oak|old\nphotos/oak/1.png,elm\n")
    with pytest.raises(UserError, match="several labels"):
        ssltk.predict(pixels, "table.csv", "photos")


def test_single_labels_are_used_and_said_to_be_untested(pixels, capsys):
    write_classes(["oak", "elm", "ash"], each=1)
    prediction = ssltk.predict(pixels, "photos", "photos")
    assert prediction.labels.tolist() == ["ash", "elm", "oak"]
    assert prediction.accuracy is None
    assert "not calibrated" in capsys.readouterr().out
    for index, image in enumerate(patterns([0, 1, 0, 1, 2], seed=1)[:4]):
        Image.fromarray(image).save(f"photos/{('oak', 'elm')[index % 2]}/more{index}.png")
    shutil.copy("photos/ash/2.png", "photos/ash/copy.png")
    assert ssltk.predict(pixels, "photos", "photos").doubted == []
    printed = capsys.readouterr().out
    assert "on 6 labels" in printed
    assert "only one label for ash" in printed


def test_aligning_carries_labels_from_one_domain_to_another(pixels):
    truth = np.arange(60) % 3
    day, night = patterns(truth) // 4, patterns(truth, seed=1) // 4 + patterns([0], seed=2) // 2
    labelled, source = {"day": (day, truth)}, {"night": night}
    accuracies = [
        (
            ssltk.predict(pixels, labelled, source, overrides={"data.align_domains": on}).labels == truth.astype(str)
        ).mean()
        for on in (False, True)
    ]
    assert accuracies[0] < 0.6 < 0.9 < accuracies[1]


def test_labels_that_the_encoder_trained_on_do_not_count_towards_the_accuracy(train, images, capsys):
    train("head.name=supervised", "views.count=1", "train.steps=1")
    assert ssltk.predict("run", images / "train", images / "val").accuracy is None
    assert ssltk.predict("run", [images / "train", images / "val"], images / "val").accuracy is not None
    printed = capsys.readouterr().out
    assert "trained on 96 of the labels" in printed, printed
    assert "cross-validation on 36 labels" in printed
