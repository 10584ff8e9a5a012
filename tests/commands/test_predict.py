import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from collection import fill_in, patterns, read_csv, write_patterns
from PIL import Image

import ssltk
from ssltk import UserError
from ssltk.commands.spreadsheets import as_text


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
    assert Path("labels.csv").read_text().startswith("key,label,confidence,unfamiliar\n")
    rows = {row["key"]: row for row in read_csv("labels.csv")}
    assert list(rows) == prediction.keys.tolist()
    assert [rows[f"new{index}.png"]["label"] for index in range(30)] == [("oak", "elm", "ash")[x] for x in truth]
    assert [float(row["confidence"]) for row in rows.values()] == pytest.approx(prediction.confidences, abs=1e-4)
    assert f"expect {prediction.accuracy:.1%} of the 30 unlabelled images (95% interval" in capsys.readouterr().out
    assert 0.5 < prediction.interval[0] < 0.9 < prediction.accuracy <= prediction.interval[1]
    assert prediction.classes == ("ash", "elm", "oak") == tuple(prediction.recall)
    assert np.array(prediction.classes)[prediction.probabilities.argmax(1)].tolist() == prediction.labels.tolist()
    keys, _, _, _, _, to_label = pickle.loads(pickle.dumps(prediction))
    assert (len(keys), len(to_label)) == (45, 30) and len(repr(prediction)) < 120
    assert [row["key"] for row in read_csv("labels.next.csv")] == prediction.to_label
    assert sorted(prediction.to_label) == sorted(f"new{index}.png" for index in range(30))


def test_planted_wrong_labels_are_doubted_first(pixels):
    truth = np.arange(200) % 4
    given, planted = truth.copy(), np.arange(0, 200, 19)
    given[planted] = (given[planted] + 1) % 4
    array = patterns(truth)
    prediction = ssltk.predict(pixels, (array, given), array, "out.csv")
    assert sorted(int(doubt.key) for doubt in prediction.doubted) == planted.tolist()
    for row in read_csv("out.doubted.csv"):
        assert (int(row["label"]), int(row["suggested"])) == (given[int(row["key"])], truth[int(row["key"])])
    assert prediction.to_label == []
    assert [row["label"] for row in read_csv("out.csv")] == given.astype(str).tolist()


def test_the_images_to_label_next_come_from_each_class_that_has_no_label(pixels):
    truth, known = np.arange(200) % 5, np.arange(15) % 3
    prediction = ssltk.predict(pixels, (patterns(np.r_[known, 4])[:-1], known), patterns(truth, seed=1))
    assert {truth[int(key)] for key in prediction.to_label[:3]} >= {3, 4}


def test_names_stay_text_in_a_spreadsheet_and_on_the_console(pixels, capsys):
    write_classes(["=1+1", "@home", 'Müller, "B"', "x\nverdict better"])
    ssltk.predict(pixels, "photos", "photos", "out.csv")
    rows = read_csv("out.csv")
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


def test_too_few_classes_or_labels_are_refused(pixels):
    write_classes(["oak"])
    with pytest.raises(UserError, match="only the class 'oak', and a classifier needs two"):
        ssltk.predict(pixels, "photos", "photos")
    with pytest.raises(UserError, match="has no labels"):
        ssltk.predict(pixels, "photos/oak", "photos")
    Path("table.csv").write_text("path,labels\nphotos/oak/0.png,oak|old\nphotos/oak/1.png,elm\n")
    with pytest.raises(UserError, match="it takes 3 to test"):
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
    assert "only one label, or one group, for ash" in printed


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


def test_an_image_of_source_has_its_key_in_every_output(pixels):
    truth = np.arange(60) % 3
    write_patterns("set/images", truth)
    rows = [f"set/images/{label}_{index}.png,{(label + (index == 7)) % 3}" for index, label in enumerate(truth)]
    Path("mine.csv").write_text("\n".join(["path,label", *rows]))
    assert [doubt.key for doubt in ssltk.predict(pixels, "mine.csv", "set/images").doubted] == ["1_7.png"]


def test_a_class_without_labels_and_images_of_another_kind_are_unfamiliar(pixels):
    truth, known = np.arange(120) % 4, np.arange(30) % 3
    labelled = patterns(np.r_[known, 3])[:-1], known
    found = ssltk.predict(pixels, labelled, patterns(truth, seed=1))
    assert found.unfamiliar[truth == 3].mean() > 0.9 > 0.1 > found.unfamiliar[truth < 3].mean()
    assert found.confidences[truth == 3].max() < 0.9
    assert found.accuracy == pytest.approx(0.75, abs=0.06)
    noise = np.random.default_rng(0).integers(0, 2, (40, 4, 4, 3), np.uint8).repeat(2, 1).repeat(2, 2) * 255
    assert ssltk.predict(pixels, labelled, noise).accuracy < 0.1


def test_images_of_one_group_are_held_out_together(pixels):
    patients = np.arange(120) % 12
    write_patterns("scans", patients)
    rows = [f"scans/{x}_{index}.png,kind{x % 3},p{x}" for index, x in enumerate(patients)]
    Path("scans.csv").write_text("\n".join(["path,label,group", *rows]))
    assert ssltk.predict(pixels, "scans.csv", "scans.csv").accuracy < 0.65


@pytest.mark.parametrize("in_memory", [False, True])
def test_a_filled_in_table_of_suggestions_gives_labels_and_only_grows(pixels, in_memory, capsys):
    truth = np.arange(120) % 3
    write_classes(["0", "1", "2"])
    write_patterns("new", truth, seed=1)
    source = patterns(truth, seed=1) if in_memory else "new"
    ssltk.predict(pixels, "photos", source, "out.csv")
    fill_in(
        "out.next.csv", lambda key: "other" if key in ("0", "0_0.png") else truth[int(key)] if in_memory else key[0]
    )
    filled = Path("out.next.csv").read_bytes()
    found = ssltk.predict(pixels, ["photos", "out.next.csv"], source, "out.csv")
    assert "from 59 labels" in capsys.readouterr().out
    assert Path("out.next.csv").read_bytes().startswith(filled)
    assert [row["key"] for row in read_csv("out.next.csv")[50:]] == found.to_label
    if in_memory:
        with pytest.raises(UserError, match=r"out\.next\.csv"):  # The same keys, and other images.
            ssltk.predict(pixels, "out.next.csv", patterns(truth, seed=2))


@pytest.mark.libraries
def test_data_frames_go_in_and_come_out(pixels):
    import pandas

    truth = np.arange(30) % 3
    given = pandas.DataFrame({"key": range(9), "label": truth[:9]}).iloc[::-1]
    frame = ssltk.predict(pixels, given, patterns(truth)).to_frame()
    assert list(frame) == ["key", "label", "confidence", "unfamiliar"]
    assert frame.label.tolist() == truth.astype(str).tolist()


def test_domains_are_aligned_unasked_but_a_batch_of_one_class_keeps_it(pixels):
    truth, shift = np.arange(90) % 3, patterns([0], seed=2) // 2
    labelled = {"day": (patterns(truth) // 4, truth)}
    night = ssltk.predict(pixels, labelled, {"night": patterns(truth, seed=1) // 4 + shift})
    assert (night.labels == truth.astype(str)).mean() > 0.9
    for overrides in ({}, {"data.align_domains": True}):
        batch = {"today": patterns(truth, seed=3)[truth == 2] // 4}
        assert set(ssltk.predict(pixels, labelled, batch, overrides=overrides).labels) == {"2"}


def test_several_classes_an_image_each_get_a_threshold_and_reach_onnx(pixels):
    marks = np.random.default_rng(0).random((120, 3)) < 0.5
    array = (60 + 90 * marks[:, None, None] + np.random.default_rng(1).normal(0, 15, (120, 8, 8, 3))).clip(0, 255)
    array[:, :2] = 128
    names = ["|".join(np.array(["a", "b", "c"])[row]) or "none" for row in marks]
    Path("set").mkdir()
    for index, image in enumerate(array.astype(np.uint8)):
        Image.fromarray(image).save(f"set/{index:03}.png")
    Path("tags.csv").write_text("\n".join(["path,labels", *(f"set/{i:03}.png,{x}" for i, x in enumerate(names[:70]))]))
    found = ssltk.predict(pixels, "tags.csv", "set", "out.csv")
    assert np.mean([row["labels"] == name for row, name in zip(read_csv("out.csv"), names, strict=True)]) > 0.9
    assert min(found.average_precisions[name] for name in "abc") > 0.95
    [probabilities], metadata = run_onnx(ssltk.export(pixels, "model.onnx", "tags.csv"), array[70:], "probabilities")
    np.testing.assert_allclose(probabilities, found.probabilities[70:], atol=1e-3)
    assert json.loads(metadata["thresholds"]) == list(found.thresholds.values())


def test_a_number_gets_an_interval_and_reaches_onnx(pixels):
    random = np.random.default_rng(0)
    values = random.uniform(60, 190, 500)
    array = (values[:, None, None, None] + random.normal(0, 30, (500, 8, 8, 3))).clip(0, 255).astype(np.uint8)
    found = ssltk.predict(pixels, (array[:150], values[:150]), array, "out.csv")
    low, high = found.intervals[150:].T
    assert ((low <= values[150:]) & (values[150:] <= high)).mean() > 0.8
    assert (high - low).max() < 12  # The mean of 192 pixels has a deviation of 2.2.
    assert [float(row["value"]) for row in read_csv("out.csv")[:150]] == pytest.approx(values[:150], rel=1e-12)
    file = ssltk.export(pixels, "model.onnx", (array[:150], values[:150]))
    np.testing.assert_allclose(run_onnx(file, array[150:], "interval")[0][0], found.intervals[150:], atol=0.01)


def run_onnx(file, array, *names):
    session = onnxruntime.InferenceSession(file)
    pixels = array.astype(np.uint8).astype(np.float32).transpose(0, 3, 1, 2) / 255
    return session.run(list(names), {"pixels": pixels}), session.get_modelmeta().custom_metadata_map
