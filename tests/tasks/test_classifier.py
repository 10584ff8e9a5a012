from itertools import islice

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.linear_model import LogisticRegression
from threadpoolctl import threadpool_limits

from ssltk.data.decoder import decode
from ssltk.data.sources import open_source
from ssltk.tasks.classifier import fit_calibrated


def blobs(count, seed, classes=4, distance=0.45):
    """Overlapping classes, in noise that is strong along a few directions, as in real features."""
    fixed, generator = torch.Generator().manual_seed(0), torch.Generator().manual_seed(seed + 1)
    centres, nuisance = distance * torch.randn(classes, 32, generator=fixed), torch.randn(3, 32, generator=fixed)
    labels = torch.arange(count) % classes
    noise = torch.randn(count, 32, generator=generator) + 0.5 * torch.randn(count, 3, generator=generator) @ nuisance
    return 1 + centres[labels] + noise, labels


@threadpool_limits.wrap(1)
def test_five_labels_a_class_do_as_well_as_logistic_regression_on_real_images():
    records = list(islice(open_source("sample:fashion/val").records(), 1000))
    features = (
        torch.tensor(np.array([decode(x.content).convert("L").reduce(2) for x in records]) / 255).flatten(1).float()
    )
    labels = torch.tensor(np.unique([record.label for record in records], return_inverse=True)[1])
    ours = theirs = 0
    for draw in range(10):
        given = torch.cat([(labels == label).nonzero()[5 * draw : 5 * draw + 5, 0] for label in range(10)])
        rest = ~torch.isin(torch.arange(1000), given)
        guesses = fit_calibrated(features[given], labels[given], 10).classifier(features[rest]).argmax(1)
        ours += (guesses == labels[rest]).double().mean().item() / 10
        theirs += (
            LogisticRegression(max_iter=500)
            .fit(features[given].numpy(), labels[given].numpy())
            .score(features[rest].numpy(), labels[rest].numpy())
            / 10
        )
    assert 0.5 < theirs <= ours


@pytest.mark.parametrize("count", [200, 1000])
def test_confidences_and_the_expected_accuracy_hold_on_new_images(count):
    (features, labels), (queries, truth) = blobs(count, 0, distance=0.3), blobs(4000, 1, distance=0.3)
    fitted = fit_calibrated(features, labels, 4)
    confidences, guesses = fitted.classifier(queries).softmax(1).max(1)
    right = (guesses == truth).float()
    assert 0.55 < right.mean() < 0.85
    assert (fitted.held_out.argmax(1) == labels).float().mean().sub(right.mean()).abs() < 0.06
    for rows in confidences.argsort().chunk(4):
        assert abs(confidences[rows].mean() - right[rows].mean()) < 0.08


def test_copies_do_not_inflate_the_accuracy_of_labels_that_mean_nothing():
    features, labels = torch.randn(60, 128), torch.arange(60) % 2
    fitted = fit_calibrated(
        features.repeat(4, 1) + 1e-6 * torch.randn(240, 128), labels.repeat(4), 2, torch.arange(60).repeat(4)
    )
    assert fitted.distinct.sum() == 60
    assert (fitted.held_out.argmax(1) == labels.repeat(4)).float().mean() < 0.7
    assert fitted.classifier(torch.randn(100, 128)).softmax(1).amax(1).mean() < 0.65


def test_copies_with_two_labels_are_judged_by_the_same_fold():
    features, labels = blobs(40, 0)
    fitted = fit_calibrated(
        torch.cat([features, features[:8]]), torch.cat([labels, (labels[:8] + 1) % 4]), 4, torch.arange(48) % 40
    )
    torch.testing.assert_close(fitted.held_out[:8], fitted.held_out[40:])


def test_a_few_labels_that_are_all_right_do_not_give_certainty():
    features, labels = blobs(6, 0, classes=2, distance=20)
    confidences = fit_calibrated(features, labels, 2).held_out.amax(1)
    assert confidences.mean().item() == pytest.approx(7 / 8, abs=0.02)


def test_a_class_with_one_label_can_be_predicted_and_is_not_judged():
    features, labels = blobs(200, 0, distance=2)
    given = torch.cat([(labels != 3).nonzero()[:60, 0], torch.tensor([3])])
    fitted = fit_calibrated(features[given], labels[given], 4)
    assert fitted.judged.tolist() == [True] * 60 + [False]
    assert (fitted.classifier(features[labels == 3]).argmax(1) == 3).float().mean() > 0.9


@given(st.lists(st.integers(1, 7), min_size=2, max_size=4), st.booleans())
def test_any_numbers_of_labels_give_probabilities(counts, collapsed):
    labels = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))
    features = torch.ones(len(labels), 6) if collapsed else torch.randn(len(labels), 6)
    fitted = fit_calibrated(features, labels, len(counts))
    assert fitted.held_out.isfinite().all()
    assert fitted.classifier(torch.randn(5, 6)).isfinite().all()


def test_classes_that_differ_far_less_than_their_domains_do_are_told_apart():
    labels, domains = torch.arange(400) % 4, torch.arange(400) // 4 % 3
    spread = torch.randn(3, 32)[domains] + 0.5 * torch.randn(400, 6) @ torch.randn(6, 32)
    features = 3 + spread + 0.03 * torch.randn(4, 32)[labels] + 0.01 * torch.randn(400, 32)
    guesses = fit_calibrated(features[:60], labels[:60], 4).classifier(features[60:]).argmax(1)
    assert (guesses == labels[60:]).float().mean() > 0.9
