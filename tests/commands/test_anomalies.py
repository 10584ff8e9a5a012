import csv
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from marked import SMALL, patch_model, save
from sklearn.metrics import roc_auc_score

import ssltk
from ssltk.tasks.anomalies import auroc, fit_detector


def part(seed, faulty=False):
    pixels = np.random.default_rng(seed).normal((150, 120, 90), 10, (32, 32, 3))
    if faulty:
        pixels[8:16, 20:28] = 40, 90, 230
    return pixels.clip(0, 255).astype(np.uint8)


def parts(seeds, faulty=False):
    return np.stack([part(seed, faulty) for seed in seeds])


def test_mvtecs_layout_gives_flags_maps_and_both_aurocs():
    mask = 255 * (part(0, True)[..., 2] == 230).astype(np.uint8)
    for seed in range(20):
        save(f"set/train/good/{seed}.png", part(seed))
    for seed in range(4):
        save(f"set/test/good/{seed}.png", part(100 + seed))
        save(f"set/test/stain/{seed}.png", part(200 + seed, True))
        save(f"set/ground_truth/stain/{seed}_mask.png", mask)
    found = ssltk.anomalies(patch_model(), "set", "set", "out.csv", overrides=SMALL)
    stained = np.char.find(found.keys, "stain") >= 0
    assert len(found.keys) == 8 and found.flagged[stained].all() and found.flagged[~stained].sum() <= 1
    assert found.auroc == 1 and found.pixel_auroc > 0.98
    row, column = np.unravel_index(found.maps[stained][0].argmax(), (8, 8))
    assert row in (2, 3) and column in (5, 6)
    rows = list(csv.DictReader(Path("out.csv").read_text().splitlines()))
    assert [x["flagged"] == "true" for x in rows] == found.flagged.tolist() and Path("out.html").exists()
    # Faulty images among the normal ones are left out by their labels, or they would find each other.
    assert ssltk.anomalies(patch_model(), "set/test", parts([7], True), overrides=SMALL).flagged.all()


def test_too_few_good_images_are_said_and_one_is_refused(capsys):
    found = ssltk.anomalies(patch_model(), parts(range(4)), parts(range(4)), overrides=SMALL)
    assert found.false_alarms == 1 / 5 and "too few good images for 5.0%" in capsys.readouterr().out
    assert found.threshold == pytest.approx(found.scores.max())  # Each is judged without itself.
    with pytest.raises(ssltk.UserError, match="too few good images"):
        ssltk.anomalies(patch_model(), parts([0, 0]), parts([1]), overrides=SMALL)


def test_the_stated_share_of_new_images_is_flagged_though_each_good_one_has_a_twin():
    def patches(count):
        return torch.nn.functional.layer_norm(torch.randn(count, 3, 3, 2, 8), [8]).flatten(-2)

    shares = []
    for _ in range(8):
        good = patches(40).repeat_interleave(2, 0)
        detector = fit_detector(list(good), np.arange(80) // 2, [8, 8], 0.2, good.device).detector
        shares.append((detector(patches(200))[0] > detector.threshold).float().mean())
    assert np.mean(shares) == pytest.approx(0.2, abs=0.05)


def test_auroc_is_scikit_learns_with_ties():
    scores, faulty = np.random.default_rng(0).integers(5, size=(2, 50))
    assert auroc(scores, faulty > 2) == pytest.approx(roc_auc_score(faulty > 2, scores))


def test_the_onnx_file_gives_the_commands_scores():
    good, new = parts(range(5)), np.concatenate([parts([8]), parts([9], True)])
    found = ssltk.anomalies(patch_model(), good, new, overrides=SMALL)
    session = onnxruntime.InferenceSession(ssltk.export(patch_model(), "model.onnx", normal=good, overrides=SMALL))
    scores, flagged = session.run(["score", "flagged"], {"pixels": new.transpose(0, 3, 1, 2) / np.float32(255)})
    np.testing.assert_allclose(scores, found.scores, rtol=0.01)
    assert flagged.tolist() == found.flagged.tolist()
