import math
import re

import pytest
import torch
import torch.nn.functional as F
from collection import given_step, metrics_of
from hypothesis import given
from hypothesis import strategies as st
from ssltk_adversary import DomainAdversary
from ssltk_mi import MutualInformation
from ssltk_mi.estimators import jsd, nce, next_in_domain
from ssltk_mi.pooling import pooled
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import ssltk
from ssltk.contracts.context import Names
from ssltk.recipe.settings import Weighting
from ssltk.testing.trial import Trial, advance, registry_with
from ssltk.training.weights import Weight


def context(*views):
    layers = {"map": (2,), "features": (2,)}
    return ssltk.Context(Names(domains=("a", "b")), batch_size=64, size=8, views=dict.fromkeys(views, 8), layers=layers)


@pytest.mark.parametrize(
    ("scores", "expected"),
    [([[2.0, 0], [1, 1]], (-1.223299, -0.410038)), ([[0.0, 0], [0, 0]], (-1.386294, -math.log(2)))],
)
def test_the_hand_worked_estimates(scores, expected):
    scores, same = torch.tensor(scores), torch.zeros(2, dtype=torch.long)
    negative = scores[torch.arange(2), next_in_domain(same)]
    found = (
        jsd(scores.diagonal(), negative).mean(),
        nce(scores.diagonal(), scores, torch.ones(2, 2, dtype=torch.bool)).mean(),
    )
    assert [value.item() for value in found] == pytest.approx(expected, abs=1e-6)


def test_the_hand_worked_reversed_gradient():
    adversary, z = DomainAdversary(context("x1")), torch.ones(1, 2, requires_grad=True)
    adversary.discriminator = nn.Identity()
    term = adversary(given_step(domains=torch.tensor([0]), features={"x1": z}))
    (Weight(Weighting(weight=0.1))(torch.tensor(1.0)) * term.loss).backward()
    assert (term.loss.item(), term.measure.item()) == pytest.approx((0.693147, 0), abs=1e-6)
    assert z.grad[0].tolist() == pytest.approx([0.05, -0.05])


def test_a_discriminator_that_always_names_the_larger_domain_has_no_information():
    adversary = DomainAdversary(context("x1"))
    adversary.discriminator = nn.Identity()
    term = adversary(given_step(domains=torch.tensor([0] * 9 + [1]), features={"x1": torch.tensor([[2.0, 0]] * 10)}))
    assert term.measure < 0
    assert term.logs["accuracy"] == 0.5


@given(st.lists(st.integers(-1, 3), min_size=1, max_size=12))
def test_a_negative_is_another_image_of_the_same_domain(domains):
    partners = next_in_domain(torch.tensor(domains)).tolist()
    assert sorted(partners) == list(range(len(domains)))
    for row, partner in enumerate(partners):
        assert domains[partner] == domains[row]
        assert (partner == row) == (domains.count(domains[row]) == 1)


def trained_measure(estimator, draw, views=("x1",), steps=250, **options):
    constraint = MutualInformation(context(*views), estimator=estimator, layer="map", hidden_dim=32, **options)
    optimizer, domains, measures = torch.optim.Adam(constraint.parameters(), 0.01), torch.arange(96) % 2, []
    for _ in range(steps):
        features, maps = zip(*(draw(copy, domains) for copy in range(len(views))), strict=True)
        term = constraint(
            given_step(
                domains=domains,
                features=dict(zip(views, features, strict=True)),
                maps=dict(zip(views, maps, strict=True)),
            )
        )
        optimizer.zero_grad()
        term.loss.sum().backward()
        optimizer.step()
        measures.append(term.measure.mean().item())
    return sum(measures[-40:]) / 40


@pytest.mark.parametrize("correlation", [0.5, 0.8])
def test_nce_approaches_the_mutual_information_of_correlated_gaussians(correlation):
    def draw(copy, domains):
        z = torch.randn(len(domains), 2)
        return z, correlation * z + math.sqrt(1 - correlation**2) * torch.randn_like(z)

    assert trained_measure("nce", draw, critic="mlp") == pytest.approx(-math.log(1 - correlation**2), abs=0.1)


@pytest.mark.parametrize(("estimator", "critic"), [("jsd", "mlp"), ("nce", "cosine")])
def test_the_critic_gains_nothing_from_the_domain_or_the_copy(estimator, critic):
    def draw(copy, domains):
        giveaway = 4 * torch.stack([domains, torch.full_like(domains, copy)], dim=1)
        return giveaway + torch.randn(96, 2), giveaway + torch.randn(96, 2)

    assert trained_measure(estimator, draw, ("x1", "x2"), steps=80, critic=critic) == pytest.approx(0, abs=0.03)


def test_jsd_costs_in_proportion_to_the_batch():
    def operations(count):
        step = given_step(
            domains=torch.arange(count) % 2, features={"x1": torch.randn(count, 2)}, maps={"x1": torch.randn(count, 2)}
        )
        with FlopCounterMode(display=False) as counter:
            MutualInformation(context("x1"), estimator="jsd", critic="mlp", layer="map")(step)
        return counter.get_total_flops()

    assert operations(256) == 8 * operations(32)


def test_a_vits_tokens_serve_as_the_map_with_a_multiplier_for_each_domain(train):
    vit = ["encoder.model=test_vit", "views.size=32", "data.balance_domains=true"]
    train(*vit, "constraints.mutual_information={layer = 'blocks.2', projection_dim = 8, at_least = 1.0}")
    first, last = metrics_of("run")
    assert all(last[f"mutual_information/multiplier/{x}"] > first[f"mutual_information/multiplier/{x}"] for x in (0, 1))


def test_the_discriminator_learns_alike_at_any_weight_and_without_momentum():
    def after_one_step(weight):
        changes = {"constraints": {"subject": {"weight": weight, "ramp": 0}}, "optimizer": {"lr": 0.1}}
        with Trial(registry_with("constraint", DomainAdversary), changes).trainer() as trainer:
            bias = trainer.objective.terms[1].criterion.discriminator[-1].bias
            before = bias.clone()
            advance(trainer, 1)
        assert {group["momentum"] for group in trainer.optimizer.param_groups if group.get("unweighted")} == {0}
        return bias - before

    assert after_one_step(1.0).abs().min() > 1e-4
    for weight in (0.0, 0.1):
        torch.testing.assert_close(after_one_step(weight), after_one_step(1.0), atol=1e-7, rtol=1e-3)


@pytest.mark.parametrize(("other_view", "margin"), [(True, 1), (False, -1)])
def test_the_cosine_critic_matches_features_to_the_other_views_map(other_view, margin):
    constraint = MutualInformation(context("x1", "x2"), layer="map", temperature=1, other_view=other_view)
    constraint.on_features = constraint.on_map = nn.Identity()
    first, swapped = torch.eye(2), torch.eye(2).flip(0)
    features, maps = {"x1": 3 * first, "x2": 3 * swapped}, {"x1": swapped, "x2": first}
    term = constraint(given_step(domains=torch.tensor([0, 0]), features=features, maps=maps))
    loss = math.log(1 + math.exp(-margin))
    assert term.loss.tolist() == pytest.approx([loss, 0])
    assert term.measure.tolist() == pytest.approx([math.log(2) - loss, 0])
    assert term.logs["ceiling"].item() == pytest.approx(
        math.log(2) / 2
    )  # A mean over domains, as the measure's log is.


@given(st.integers(1, 14), st.integers(1, 14), st.integers(1, 5))
def test_pooling_equals_torchs_adaptive_pooling(height, width, side):
    maps, tokens = torch.randn(2, 3, height, width), torch.randn(2, height, 3)
    expected = F.adaptive_avg_pool2d(maps, side).permute(0, 2, 3, 1).flatten(1)
    torch.testing.assert_close(pooled(maps, (side, side)), expected)
    torch.testing.assert_close(pooled(tokens, (side,)), F.adaptive_avg_pool1d(tokens.mT, side).flatten(1))


@pytest.mark.parametrize(("measure", "states"), [(0.0, ["dead"]), (-0.2, ["dead"]), (0.9, []), (1.38, ["saturated"])])
def test_a_dead_or_saturated_critic_is_named(measure, states):
    notes = MutualInformation(context("x1")).review({"measure": measure, "ceiling": math.log(4)}, {})
    assert [note.split(",")[0] for note in notes] == [f"the critic is {state}" for state in states]


@pytest.mark.parametrize(
    ("own", "fresh", "expected"),
    [
        (0.19, 0.21, None),
        (0.19, 0.7, "not met: a fresh probe finds 0.70 nats of domain information, though"),
        (0.8, 0.7, "not met.*Train for longer"),
        (0.8, 0.1, "not met.*the adversary itself 0.80"),
        (0.19, None, "unchecked"),
    ],
)
def test_the_adversarys_bound_is_judged_by_a_fresh_probe(own, fresh, expected):
    adversary, scores = DomainAdversary(context("x1")), {"domain_probe": {"information": fresh}} if fresh else {}
    notes = adversary.review({"at_most": 0.2, "measure": own}, scores)
    assert [bool(re.search(expected or "", note)) for note in notes] == ([True] if expected else [])
    assert adversary.review({"measure": own}, scores) == []


def test_a_run_reports_a_critic_that_learned_nothing_and_a_bound_that_the_probe_refutes(train):
    terms = ["constraints.mutual_information.critic=mlp", "constraints.domain_adversary.at_most=0.01"]
    notes = "\n".join(train(*terms, "data.balance_domains=true", "optimizer.lr=1e-6")["verdict"]["notes"])
    assert "mutual_information: the critic is dead" in notes
    assert re.search("domain_adversary: at_most = 0.01 is not met: a fresh probe .* though", notes)
