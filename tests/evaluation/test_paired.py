"""The paired tests, and the verdict that rests on them."""

import numpy as np
import pytest
import torch
from scipy.stats import permutation_test

from ssltk import Context, Evaluator
from ssltk.data.records import Record
from ssltk.evaluation.measurement import Measurement
from ssltk.evaluation.paired import compare, mean_interval, sign_flip_interval
from ssltk.evaluation.splits import Splits
from ssltk.evaluation.verdict import has_lost_its_rank, is_constant, judge
from ssltk.evaluators.knn import Knn
from ssltk.inference.features import FeatureTable


class Centroid(Evaluator):
    """A third party's: it gives a number, and nothing for each image."""

    needs = "labels"

    def score(self, train, val):
        classes = train.labels.unique()
        centres = torch.stack([train.vectors[train.labels == label].mean(0) for label in classes])
        return {"top1": (classes[torch.cdist(val.vectors, centres).argmin(1)] == val.labels).float().mean().item()}


class Mistakes(Centroid):
    higher_is_better = False

    def score(self, train, val):
        return {"error": 1 - super().score(train, val)["top1"]}


def splits_of(count, boundary=None):
    records = [Record(str(row), b"", label=f"c{row % 3}") for row in range(count)]
    return Splits(records, np.arange(count), np.zeros(count, bool), boundary or count)


def measured(evaluator, splits, signal, seed):
    """Features in which the classes lie `signal` apart."""
    labels = splits.images.labels
    noise = torch.randn(len(labels), 8, generator=torch.Generator().manual_seed(seed))
    parts = (signal * torch.eye(8)[labels] + noise).tensor_split([splits.boundary])
    sets = [FeatureTable([None] * len(vectors), vectors, None, None) for vectors in parts]
    return Measurement(evaluator, splits, sets, splits.folds("labels"))


def answers(won, lost, count):
    ours, theirs = torch.zeros(count).double(), torch.zeros(count).double()
    ours[:won], theirs[won : won + lost] = 1, 1
    return ours, theirs


def test_the_hand_worked_interval_of_bonett_and_price():
    # p = 13/102 and q = 5/102: p - q = 0.078431, and 1.96 sqrt((p + q - (p - q)²) / 102) = 0.080092.
    assert mean_interval(*answers(12, 4, 100)) == pytest.approx((-0.001661, 0.158524), abs=1e-5)


@pytest.mark.parametrize(("won", "count", "proves"), [(2, 2, False), (4, 1000, False), (4, 30, False), (6, 30, True)])
def test_four_wins_and_no_loss_prove_nothing_and_six_do_as_in_mcnemars_exact_test(won, count, proves):
    assert (mean_interval(*answers(won, 0, count))[0] > 0) == proves


@pytest.mark.parametrize("seed", range(3))
def test_the_sign_flip_interval_ends_where_scipys_exact_test_begins_to_reject(seed):
    differences = np.random.default_rng(seed).normal(1, 1, 10)

    def rejects(shift):
        return permutation_test((differences - shift,), np.mean, permutation_type="samples").pvalue <= 0.05

    low, high = sign_flip_interval(torch.from_numpy(differences))
    assert [rejects(x) for x in (low - 1e-4, low + 1e-4, high - 1e-4, high + 1e-4)] == [True, False, False, True]
    assert sign_flip_interval(torch.ones(5)) is None


@pytest.mark.parametrize("evaluator", [Knn(Context()), Centroid()], ids=["knn", "a third party's"])
@pytest.mark.parametrize("boundary", [None, 45], ids=["cross-validated", "with val"])
def test_equally_good_encoders_are_seldom_told_apart(evaluator, boundary):
    splits = splits_of(90, boundary)
    pairs = [[measured(evaluator, splits, 1, 2 * seed + side) for side in (0, 1)] for seed in range(40)]
    assert sum(compare(*pair).outcome != "unclear" for pair in pairs) <= 4


@pytest.mark.parametrize(
    "evaluator", [Knn(Context()), Centroid(), Mistakes()], ids=["knn", "a third party's", "an error"]
)
def test_a_real_gain_is_found_and_lies_in_its_interval(evaluator):
    good, poor = (measured(evaluator, splits_of(600), signal, seed) for seed, signal in enumerate((2, 1)))
    gain = compare(good, poor)
    assert (gain.outcome, compare(poor, good).outcome) == ("better", "worse")
    assert gain.interval[0] < good.headline - poor.headline < gain.interval[1] < gain.interval[0] + 0.2


def test_the_first_evaluator_decides_and_another_may_disagree():
    good, poor = (measured(Knn(Context()), splits_of(600), signal, 0) for signal in (2, 1))
    up, down, same = (
        {"trained": good, "start": poor},
        {"trained": poor, "start": good},
        {"trained": good, "start": good},
    )
    features = torch.randn(100, 32)
    verdict = judge({"knn": down, "linear": up, "svm": same}, features, features, "")
    assert (verdict["outcome"], verdict["best"], verdict["images"]) == ("worse", "start", 600)
    change = f"knn top1 went from {good.headline:.1%} to {poor.headline:.1%}"
    assert verdict["summary"].startswith(f"The encoder is worse than it started: {change} on 600 images")
    assert "the evaluators disagree: linear top1" in verdict["summary"]
    assert "by svm the change is unclear" in verdict["notes"][0]


def test_the_best_may_be_a_baseline_of_a_run_that_got_better():
    scores = [measured(Knn(Context()), splits_of(600), signal, 0) for signal in (2, 1, 3, 0.5)]
    encoders = dict(zip(("trained", "start", "strong", "weak"), scores, strict=True))
    verdict = judge({"knn": encoders}, torch.randn(100, 32), torch.randn(100, 32), "")
    assert (verdict["outcome"], verdict["best"]) == ("better", "strong")
    assert [x["outcome"] for x in verdict["baselines"].values()] == ["worse", "better"]


def test_collapse_is_one_point_one_line_or_a_rank_that_fell():
    healthy = torch.randn(200, 48).relu() + 1
    flat = torch.randn(200, 3) @ torch.randn(3, 48)
    assert is_constant(torch.ones(100, 32) + 1e-4 * torch.randn(100, 32)) and not is_constant(healthy)
    assert has_lost_its_rank(torch.randn(100, 1) * torch.randn(32)) and not has_lost_its_rank(healthy, healthy)
    assert has_lost_its_rank(flat, healthy) and not has_lost_its_rank(flat)
    verdict = judge({}, flat, healthy, "With no labels")
    assert (verdict["outcome"], verdict["best"]) == ("collapsed", "start")


def test_the_rounding_of_bf16_does_not_pass_for_dimensions():
    line = (3 + torch.randn(1000, 1) * torch.randn(512)).bfloat16().float()
    assert has_lost_its_rank(line, rounding=2**-8) and not has_lost_its_rank(line)
    assert not has_lost_its_rank((3 + 0.1 * torch.randn(1000, 512)).bfloat16().float(), rounding=2**-8)


def test_few_dimensions_are_no_collapse_in_an_encoder_that_got_better():
    good, poor = (measured(Knn(Context()), splits_of(600), signal, 0) for signal in (2, 1))
    flat = torch.randn(200, 3) @ torch.randn(3, 48)
    assert judge({"knn": {"trained": good, "start": poor}}, flat, torch.randn(200, 48), "")["outcome"] == "better"
