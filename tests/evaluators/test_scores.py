"""Each evaluator against scikit-learn, a naive reference or a hand calculation."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import average_precision_score, log_loss
from sklearn.metrics.pairwise import cosine_similarity
from sklearn.neighbors import KNeighborsClassifier
from sklearn.preprocessing import StandardScaler
from sklearn.svm import LinearSVC

from ssltk import Context, Features
from ssltk.evaluators import (
    domain_probe,
    geometry,
    knn,
    linear,
    multilabel,
    probes,
    rankme,
    retrieval,
    svm,
)
from ssltk.inference import neighbours
from ssltk.inference.forward import Tap
from ssltk.tasks import preconditioner


def clusters(count, seed):
    """Overlapping classes and domains, in correlated dimensions of very different scales."""
    fixed, own = torch.Generator().manual_seed(0), torch.Generator().manual_seed(seed)
    labels, domains = torch.randint(6, (count,), generator=own), (torch.rand(count, generator=own) < 0.3).long()
    centres, shifts = 0.45 * torch.randn(6, 16, generator=fixed), 0.3 * torch.randn(2, 16, generator=fixed)
    mixing = torch.randn(16, 16, generator=fixed) * torch.logspace(0, -1, 16)[:, None]
    vectors = (centres[labels] + shifts[domains] + torch.randn(count, 16, generator=own)) @ mixing + 1
    return Features(vectors, labels, domains, tuple("abcdef"), ("large", "small"))


TRAIN, VAL = clusters(1500, 1), clusters(1000, 2)


def converged(cost):
    return LogisticRegression(C=cost, solver="newton-cholesky")


def standardised(train=TRAIN, val=VAL):
    scaler = StandardScaler().fit(train.vectors.numpy())
    return [scaler.transform(part.vectors.double().numpy()) for part in (train, val)]


def test_knn_equals_scikit_learns_however_the_bank_is_cut(monkeypatch):
    monkeypatch.setattr(neighbours, "ROWS_AT_ONCE", 299)
    theirs = KNeighborsClassifier(20, metric="cosine", weights=lambda distance: np.exp((1 - distance) / 0.1))
    right = theirs.fit(TRAIN.vectors, TRAIN.labels).predict(VAL.vectors) == VAL.labels.numpy()
    scores = knn.Knn(Context()).score(TRAIN, VAL)
    assert scores["top1"] == pytest.approx(right.mean())
    assert scores["domains"]["small"]["top1"] == pytest.approx(right[VAL.domains == 1].mean())


def test_across_domains_only_the_other_domains_vote():
    expected = []
    for domain in (0, 1):
        train, val = TRAIN.take(TRAIN.domains != domain), VAL.take(VAL.domains == domain)
        theirs = KNeighborsClassifier(20, metric="cosine", weights=lambda distance: np.exp((1 - distance) / 0.1))
        expected.append(theirs.fit(train.vectors, train.labels).score(val.vectors, val.labels.numpy()))
    assert knn.Knn(Context()).score(TRAIN, VAL)["across_domains"] == pytest.approx(np.mean(expected))
    alone = [part.take(part.domains == 0) for part in (TRAIN, VAL)]
    assert "across_domains" not in knn.Knn(Context()).score(*alone)


@pytest.mark.parametrize("evaluator", [svm.Svm(None, costs=(0.1,)), retrieval.Retrieval(Context(), queries=50)])
def test_the_headline_is_the_mean_of_the_images_own_values(evaluator):
    scores = evaluator.score(TRAIN, VAL)
    assert np.nanmean(scores["per_image"]) == pytest.approx(next(iter(scores.values())))


def test_a_penalty_tuned_on_some_classes_serves_them_all(monkeypatch):
    whole = linear.Linear(None).score(TRAIN, VAL)["top1"]
    monkeypatch.setattr(probes, "MOST_CLASSES_TO_TUNE", 3)
    scores = linear.Linear(None).score(TRAIN, VAL)
    assert scores["settings"]["penalty"] not in probes.PENALTIES
    assert scores["top1"] == pytest.approx(whole, abs=0.02)


def test_fewer_images_than_dimensions_reach_the_same_optima():
    few = TRAIN.take(torch.arange(14))
    (train, val), classes = standardised(few), few.labels.unique(return_inverse=True)[1]
    theirs = LogisticRegression(C=1 / (0.1 * len(few)), tol=1e-8).fit(train, classes)
    ours = probes._fit(few, classes, len(theirs.classes_), [0.1], 10)(VAL.vectors)[0].softmax(1)
    np.testing.assert_allclose(ours, theirs.predict_proba(val), atol=0.01)
    theirs = LinearSVC(C=0.1, tol=1e-6).fit(train, few.labels).predict(val)
    assert (svm._fit(few, 0.1)(VAL.vectors).numpy() == theirs).mean() > 0.995


def test_linear_is_within_a_point_of_tuned_logistic_regression():
    train, val = standardised()
    theirs = max(converged(cost).fit(train, TRAIN.labels).score(val, VAL.labels.numpy()) for cost in (1, 100, 1e4))
    scores = linear.Linear(None).score(TRAIN, VAL)
    assert scores["top1"] == pytest.approx(theirs, abs=0.01)
    assert scores["top1"] < scores["top5"] <= 1


@pytest.mark.parametrize("whitened", [True, False])
def test_a_probe_finds_logistic_regressions_optimum(monkeypatch, whitened):
    monkeypatch.setattr(preconditioner, "MOST_ROTATED", 4096 * whitened)
    train, val = standardised()
    theirs = LogisticRegression(C=1 / (0.01 * len(train)), tol=1e-8, max_iter=1000).fit(train, TRAIN.labels)
    ours = probes._fit(TRAIN, TRAIN.labels, 6, [0.01], 10)(VAL.vectors)[0].softmax(1)
    np.testing.assert_allclose(ours, theirs.predict_proba(val), atol=0.01)


def test_svm_fits_each_domain_alone_and_averages_them():
    expected = []
    for domain in (0, 1):
        train, val = TRAIN.take(TRAIN.domains == domain), VAL.take(VAL.domains == domain)
        fitting, scored = standardised(train, val)
        expected.append(LinearSVC(C=0.1).fit(fitting, train.labels).score(scored, val.labels.numpy()))
    scores = svm.Svm(None, costs=(0.1,)).score(TRAIN, VAL)
    assert [part["top1"] for part in scores["domains"].values()] == pytest.approx(expected)
    assert scores["top1"] == pytest.approx(np.mean(expected))


def test_the_domain_probe_is_a_fresh_classifier_beside_chance():
    train, val = standardised()
    scores = domain_probe.DomainProbe(None).score(TRAIN, VAL)
    assert scores["top1"] == pytest.approx(
        converged(1e4).fit(train, TRAIN.domains).score(val, VAL.domains.numpy()), abs=0.01
    )
    assert scores["chance"] == pytest.approx((VAL.domains == 0).double().mean())


def test_the_domain_information_is_that_of_a_balanced_logistic_regression():
    train, val = standardised()
    theirs = converged(1e4).set_params(class_weight="balanced").fit(train, TRAIN.domains).predict_proba(val)
    entropy = log_loss(VAL.domains.numpy(), theirs, sample_weight=(1 / VAL.domains.bincount()[VAL.domains]).numpy())
    information = domain_probe.DomainProbe(None).score(TRAIN, VAL)["information"]
    assert information == pytest.approx(math.log(2) - entropy, abs=0.01) and information > 0.05


def test_the_hand_worked_average_precision_ignores_what_is_difficult():
    scores, truth = torch.tensor([4.0, 3, 2, 1]), torch.tensor([1, -1, 0, 1])
    assert multilabel.average_precision(scores, truth, eleven_point=True) == pytest.approx(28 / 33)
    assert multilabel.average_precision(scores, truth) == pytest.approx((1 + 2 / 3) / 2)


def test_multilabel_agrees_with_a_logistic_regression_for_each_label():
    def with_sets(part):
        sets = torch.stack([part.labels < 2, part.labels % 2, part.domains], dim=1).to(torch.int8)
        sets[::7, 0] = -1
        return replace(part, label_sets=sets, class_names=("low", "odd", "small"))

    (train, val), (fitting, scored), precisions = map(with_sets, (TRAIN, VAL)), standardised(), []
    for known, truth in zip(train.label_sets.T.numpy(), val.label_sets.T.numpy(), strict=True):
        model = converged(1e4).fit(fitting[known >= 0], known[known >= 0])
        precisions.append(average_precision_score(truth[truth >= 0], model.decision_function(scored[truth >= 0])))
    assert multilabel.Multilabel(None).score(train, val)["map"] == pytest.approx(np.mean(precisions), abs=0.01)


def test_retrieval_equals_a_naive_ranking():
    val = VAL.take(torch.arange(60))
    cosines = cosine_similarity(val.vectors.double(), TRAIN.vectors.double())
    top, relevant = np.argsort(-cosines)[:, :10], (val.labels[:, None] == TRAIN.labels).numpy()
    expected = {
        "precision": np.take_along_axis(relevant, top, 1).mean(),
        "map": np.mean([average_precision_score(*pair) for pair in zip(relevant, cosines, strict=True)]),
        "own_domain": (TRAIN.domains.numpy()[top] == val.domains.numpy()[:, None]).mean(),
    }
    scores = retrieval.Retrieval(Context()).score(TRAIN, val)
    assert {name: scores[name] for name in expected} == pytest.approx(expected, abs=1e-5)


def test_the_hand_worked_rankme():
    assert rankme.effective_rank(torch.tensor([[3.0, 0], [0, 1]])) == pytest.approx(1.754765, abs=1e-6)


def test_the_geometry_of_four_points_on_a_circle():
    vectors = 3 * torch.tensor([[1.0, 0], [0, 1], [-1, 0], [0, -1]])
    points = Features(
        vectors, torch.zeros(4), torch.zeros(4), augmented=torch.stack([vectors, vectors.roll(1, 0)], dim=1)
    )
    uniformity = math.log((4 * math.exp(-4) + 2 * math.exp(-8)) / 6)
    expected = {"uniformity": uniformity, "alignment": 2, "collapse": 2**-0.5, "healthy": 2**-0.5}
    assert geometry.Geometry().score(points, points) == pytest.approx(expected)


def test_maps_are_pooled_as_the_paper_pools_them():
    layers = {"conv5": torch.rand(2, 256, 13, 13), "tokens": torch.rand(2, 5, 8)}
    torch.testing.assert_close(Tap("conv5").vectors(layers), layers["conv5"].mean((2, 3)))
    torch.testing.assert_close(Tap("tokens").vectors(layers), layers["tokens"].mean(1))
    assert Tap("conv5", "max", 9000).vectors(layers).shape == (2, 256 * 6 * 6)
