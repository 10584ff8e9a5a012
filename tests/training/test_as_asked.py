"""What a recipe asks for is what runs."""

import copy
from pathlib import Path

import pytest
import timm.layers
import torch
from torch import nn

import ssltk
from ssltk import UserError
from ssltk.recipe.reader import find_recipe, parse_overrides, read_recipe
from ssltk.recipe.resolved import Recipe
from ssltk.testing.trial import TinyEncoder, Trial, advance, batch_at, registry_with

REGISTRY = registry_with("encoder", TinyEncoder)
STANDARD = ["crop", "flip", "color_jitter", "grayscale"]


@pytest.mark.parametrize(
    ("text", "overrides", "expected"),
    [
        ("extends = 'rotnet'", ["views.augmentations.flip=false"], ["crop"]),
        ("extends = 'rotnet'", ["views.augmentations.blur={}"], ["crop", "flip", "blur"]),
        ("extends = 'rotnet'\nviews.augmentations.crop.scale = [0.5, 1]", [], ["crop", "flip"]),
        ("extends = 'rotnet'\nviews.augmentations.crop.scale = [0.5, 1]", ["views.augmentations.crop=false"], ["flip"]),
        ("", ["views.augmentations.color_jitter=false", "views.augmentations.grayscale=false"], ["crop", "flip"]),
        ("", ["views.augmentations.grayscale.p=0.5"], STANDARD),
        ("views.augmentations.flip = false", [], ["crop", "color_jitter", "grayscale"]),
        ("views.augmentations = {flip = {}, crop = {}}", [], ["flip", "crop"]),
        ("views.augmentations = {crop = {}, turn.name = 'quarter_turn'}", ["views.augmentations.turn=false"], ["crop"]),
    ],
)
def test_one_augmentations_switch_leaves_the_others(text, overrides, expected):
    Path("mine.toml").write_text(text)
    recipe = Recipe(read_recipe(find_recipe("mine.toml")).changed(parse_overrides(overrides), None), REGISTRY)
    assert list(recipe.table()["views"]["augmentations"]) == expected


def test_two_identical_views_are_refused(train):
    with pytest.raises(UserError, match="x1 and x2 are the same image"):
        train(*(f"views.augmentations.{name}=false" for name in STANDARD))


def first_update(optimizer):
    with Trial(REGISTRY, {"optimizer": optimizer}).trainer() as trainer:
        conv = trainer.objective.encoder.stages[0][0]
        before = copy.deepcopy(conv)
        advance(trainer, 1)
    return before, conv


@pytest.mark.parametrize(("name", "share"), [("lars", 0.001), ("larc", 0.001), ("lamb", 0.5)])
def test_a_layerwise_optimiser_moves_a_weight_by_a_share_of_its_norm_without_any_decay(name, share):
    """LARS moves it by rate x trust, LARC by the trust alone, and LAMB by the rate."""
    before, after = first_update({"name": name, "lr": 0.5 if name == "lamb" else 1.0, "weight_decay": 0.0})
    assert ((after.weight - before.weight).norm() / before.weight.norm()).item() == pytest.approx(share, rel=0.02)
    if name != "lamb":
        torch.testing.assert_close(before.bias - after.bias, after.bias.grad)


def decays(changes):
    with Trial(REGISTRY, changes).trainer() as trainer:
        decay = {x: group["weight_decay"] for group in trainer.optimizer.param_groups for x in group["params"]}
    return {name: decay[x] for name, x in trainer.objective.encoder.named_parameters()}


def test_decay_spares_what_timm_declares_unless_it_is_for_all():
    args = {"embed_dim": 8, "depths": [1], "num_heads": [1], "window_size": 4}
    swin = {"encoder": {"name": "timm", "model": "swin_tiny_patch4_window7_224", "args": args}}
    usual = decays(swin | {"optimizer": {"weight_decay": 0.1}})
    assert [usual[f"model.layers.0.blocks.0.attn.{x}"] for x in ("relative_position_bias_table", "qkv.weight")] == [
        0,
        0.1,
    ]
    assert set(decays({"optimizer": {"weight_decay": 0.1, "decay_all": True}}).values()) == {0.1}


def test_fused_sgd_is_right_after_the_scaler_has_skipped_its_first_step():
    with Trial(REGISTRY, {"optimizer": {"lr": 0.1}}).trainer() as trainer:
        optimizer = trainer.optimizer.optimizer
    parameters = [x for group in optimizer.param_groups for x in group["params"]]
    before = [x.detach().clone() for x in parameters]
    for x in parameters:
        x.grad = torch.ones_like(x)
        torch.full_like(x, 1e30)  # What uninitialised memory may hold.
    optimizer.grad_scale = torch.tensor(1.0)
    for overflowed in (1.0, 0.0):
        optimizer.found_inf = torch.tensor(overflowed)
        optimizer.step()
    torch.testing.assert_close(parameters, [x - 0.1 for x in before])


class WithCritic(ssltk.Constraint):
    def __init__(self, context):
        super().__init__()
        self.critic = ssltk.mlp([context.feature_dim, 8, 1], batch_norm=False)

    def forward(self, step):
        return (step.run(self.critic, step.features("x1")) - 1).square().mean()

    def parameter_groups(self):
        return [{"params": self.parameters(), "unweighted": True}]


def test_a_critic_learns_in_fp16_at_a_weight_of_0():
    gradients = []
    for dtype in (torch.float32, torch.float16):
        trial = Trial(registry_with("constraint", WithCritic), {"constraints": {"subject": {"weight": 0.0}}}, dtype)
        with trial.trainer() as trainer:
            advance(trainer, 1)
        gradients.append(trainer.objective.terms[1].criterion.critic[0].weight.grad)
    assert gradients[0].norm() > 0.01 and (gradients[1] - gradients[0]).norm() < 0.05 * gradients[0].norm()


def test_a_checkpoint_without_a_scaler_resumes_under_fp16():
    with Trial(REGISTRY, {}).trainer() as trainer:
        advance(trainer, 1)
        state = trainer.state_dict()
    with Trial(REGISTRY, {}).trainer() as trainer:
        trainer.accelerator.scaler = torch.amp.GradScaler("cpu")
        trainer.load_state_dict(state)
        assert (trainer.done, trainer.state_dict()["scaler"]["scale"]) == (1, 2**16)


def test_a_moving_average_has_no_noise_but_the_statistics_of_the_batch():
    teacher = ssltk.MovingAverage(nn.Sequential(nn.BatchNorm1d(4), nn.Dropout(), timm.layers.DropPath(0.5)), 0.9)
    rows = 5 + torch.randn(32, 4)
    torch.testing.assert_close(teacher(rows), nn.functional.batch_norm(rows, None, None, training=True))


def test_a_frozen_teacher_stays_so_and_is_in_no_checkpoint(tiny):
    modes = []

    class Taught(ssltk.Constraint):
        def __init__(self, context):
            super().__init__()
            self.by_hand = nn.BatchNorm2d(3).eval().requires_grad_(False)
            self.wrapped = ssltk.Frozen(nn.BatchNorm2d(3))

        def forward(self, step):
            modes.extend([self.by_hand.training, self.wrapped.module.training])
            return (step.features("x1") * self.wrapped(step.views["x1"].pixels).mean()).mean()

    checks = {"schedule": {"name": "plateau", "every": 1}, "evaluation.every": 2}
    ssltk.train(tiny, {"constraints.mine": Taught, "output": "run", **checks})
    assert len(modes) == 10 and not any(modes)
    assert not [key for key in torch.load(next(Path().glob("run/checkpoints/*/pytorch_model.bin"))) if "wrapped" in key]


def test_a_term_is_prepared_on_the_images_that_its_indices_name(tiny):
    matches = []

    class Remembering(ssltk.Constraint):
        def prepare(self, batches):
            self.labels = torch.cat([batch.labels for batch in batches])

        def forward(self, step):
            if step.indices is not None:
                matches.append(self.labels[step.indices].equal(step.labels))
            return step.features("x1").mean()

        def review(self, logs, scores):
            return [f"{sorted(logs)} beside {'knn' in scores}"]

    results = ssltk.train(tiny, {"constraints.mine": Remembering})
    assert matches == [True] * 4
    assert "mine: ['loss'] beside True" in results["verdict"]["notes"]


def test_the_shared_generator_follows_the_seed_and_the_step():
    def draws(seed, step):
        with Trial(REGISTRY, {"train": {"seed": seed}}).trainer() as trainer:
            trainer.done = step
            trainer.host_part(batch_at(0))
            return tuple(torch.rand(3, generator=trainer.objective.generator).tolist())

    assert len({draws(0, 0), draws(0, 0), draws(0, 1), draws(1, 0)}) == 3
