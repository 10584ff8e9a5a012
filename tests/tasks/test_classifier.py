from itertools import islice

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binomtest
from sklearn.linear_model import LogisticRegression
from threadpoolctl import threadpool_limits

from ssltk.data.decoder import decode
from ssltk.data.sources import open_source
from ssltk.tasks.classifier import fit_calibrated, fit_classifier
from ssltk.tasks.promise import interval_of, promise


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
    assert abs(promise(fitted, *fitted.classifier.judge(queries)).accuracy - right.mean()) < 0.06
    for rows in confidences.argsort().chunk(4):
        assert abs(confidences[rows].mean() - right[rows].mean()) < 0.08


def test_a_group_does_not_inflate_the_accuracy_of_labels_that_mean_nothing():
    features, labels = torch.randn(60, 128).repeat(4, 1) + 0.01 * torch.randn(240, 128), torch.arange(240) % 2
    fitted = fit_calibrated(features, labels, 2, groups=torch.arange(240) % 60)
    assert (fitted.guesses == labels).float().mean() < 0.7
    assert fitted.classifier(torch.randn(100, 128)).softmax(1).amax(1).mean() < 0.65


def test_a_few_labels_that_are_all_right_do_not_give_certainty():
    features, labels = blobs(6, 0, classes=2, distance=20)
    assert fit_calibrated(features, labels, 2).confidences.mean().item() == pytest.approx(1 - 0.5 / 8, abs=0.02)


def test_unlabelled_images_remove_errors_and_those_of_one_class_add_none():
    features, labels = blobs(800, 0, distance=0.8)
    errors = torch.zeros(2, 2)
    for rows in torch.arange(32).chunk(4):
        for case, rest in enumerate([torch.arange(32, 800), torch.arange(32, 800, 4)]):
            for way, others in enumerate([None, features[rest]]):
                guesses = fit_classifier(features[rows], labels[rows], 4, others)(features[rest]).argmax(1)
                errors[case, way] += (guesses != labels[rest]).float().mean() / 4
    assert errors[0, 1] < 0.5 * errors[0, 0]
    assert errors[1, 1] < errors[1, 0] + 0.01


def test_labels_chosen_for_being_hard_lower_neither_the_promise_nor_the_trust_in_them():
    features, labels = blobs(3000, 0, distance=0.45)
    margins = fit_classifier(features[:40], labels[:40], 4)(features).topk(2).values.diff()[:, 0]
    given = torch.cat([torch.arange(40), margins.argsort(descending=True)[:160]]).unique()
    fitted = fit_calibrated(features[given], labels[given], 4)
    real = (fitted.classifier(features).argmax(1) == labels).float().mean()
    assert (fitted.guesses == labels[given]).float().mean() < real - 0.08
    assert abs(promise(fitted, *fitted.classifier.judge(features)).accuracy - real) < 0.05
    assert (fitted.wrong > 0.5).sum() <= 4


def test_a_rare_class_that_is_often_missed_has_a_low_recall():
    features, labels = blobs(6000, 0, classes=2, distance=0.3)
    kept = (labels == 0) | (torch.arange(6000) % 10 == 1)
    features, labels = features[kept], labels[kept]
    fitted = fit_calibrated(features[:600], labels[:600], 2)
    found = fitted.classifier(features[600:]).argmax(1)
    real = [(found[labels[600:] == label] == label).float().mean().item() for label in (0, 1)]
    assert real[1] < real[0] - 0.2
    assert promise(fitted, *fitted.classifier.judge(features[600:])).recall == pytest.approx(real, abs=0.12)


def test_the_interval_is_clopper_and_pearsons():
    assert interval_of(0.8, 20) == pytest.approx(tuple(binomtest(16, 20).proportion_ci()))


def test_a_class_with_one_label_can_be_predicted_and_is_not_judged():
    features, labels = blobs(200, 0, distance=2)
    given = torch.cat([(labels != 3).nonzero()[:60, 0], torch.tensor([3])])
    fitted = fit_calibrated(features[given], labels[given], 4)
    assert fitted.tested.tolist() == [True] * 60 + [False]
    assert (fitted.classifier(features[labels == 3]).argmax(1) == 3).float().mean() > 0.9


@given(st.lists(st.integers(1, 7), min_size=2, max_size=4), st.booleans(), st.sampled_from([0, 1, 60]))
def test_any_numbers_of_labels_give_probabilities(counts, collapsed, unlabelled):
    labels = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))
    features = torch.ones(len(labels), 6) if collapsed else torch.randn(len(labels), 6)
    fitted = fit_calibrated(features, labels, len(counts), features[:1] + (not collapsed) * torch.randn(unlabelled, 6))
    assert fitted.confidences.isfinite().all() and fitted.wrong.isfinite().all()
    assert fitted.classifier(torch.randn(5, 6)).isfinite().all()


def test_classes_that_differ_far_less_than_their_domains_do_are_told_apart():
    labels, domains = torch.arange(400) % 4, torch.arange(400) // 4 % 3
    spread = torch.randn(3, 32)[domains] + 0.5 * torch.randn(400, 6) @ torch.randn(6, 32)
    features = 3 + spread + 0.03 * torch.randn(4, 32)[labels] + 0.01 * torch.randn(400, 32)
    guesses = fit_calibrated(features[:60], labels[:60], 4).classifier(features[60:]).argmax(1)
    assert (guesses == labels[60:]).float().mean() > 0.9
