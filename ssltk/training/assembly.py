"""Build a recipe's components in order: views, encoder, head, constraints."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ssltk import patches
from ssltk.contracts.batch import Batch, View
from ssltk.contracts.context import Context
from ssltk.contracts.encoder import Encoder
from ssltk.contracts.views import Augmentation, Draws, ViewGenerator
from ssltk.encoders.layer_shapes import measure_layers
from ssltk.errors import OptionError
from ssltk.hardware.devices import to_channels_last
from ssltk.inference.card import load_encoder
from ssltk.layers import keeping_modes
from ssltk.recipe import objects
from ssltk.recipe.resolved import Recipe
from ssltk.seeds import derive
from ssltk.training.objective import Objective, Weighted
from ssltk.training.resolution import reduced_side

RESERVED = ("step", "loss", "lr", "spread", "images_per_second", "data_wait", "validation_loss", "monitor")


@dataclass
class Method:
    """Views, an encoder, a head and constraints."""

    views: ViewGenerator
    objective: Objective
    context: Context
    resolution: tuple[float, ...] = (1.0,)

    def place(self, device: torch.device, dtype: torch.dtype) -> None:
        self.views.to(device)
        self.objective.to(device)
        self.objective.dtype = dtype
        to_channels_last(self.objective)
        if device.type == "cpu":
            patches.avoid_onednn_faults(self.objective, dtype)
        if device.type == "cpu" and dtype == torch.bfloat16:
            patches.avoid_fused_attention(self.objective)

    def draw(self, batch: Batch, generator: torch.Generator, device: torch.device) -> Draws:
        """The host's half of the views. A generator that is written as one `forward` does all its work here."""
        if self._in_halves:
            return self.views.draw(batch, generator)
        return {name: vars(view) for name, view in self.views(batch.to(device), generator).items()}

    def render(self, pixels: Tensor, draws: Draws) -> dict[str, View]:
        """The device's half."""
        if self._in_halves:
            return self.views.render(pixels, draws)
        return {name: View(**fields) for name, fields in draws.items()}

    def not_replayable(self) -> list[str]:
        """The recipe's keys of the components that do not say that they are."""
        components: dict[str, Any] = {"views": self.views, "encoder": self.objective.encoder}
        for part in self.views.modules():
            if isinstance(part, Augmentation):
                components[f"the augmentation {type(part).__name__}"] = part
        components |= {term.key: term.criterion for term in self.objective.terms}
        return [key for key, component in components.items() if not component.replayable]

    @property
    def _in_halves(self) -> bool:
        return type(self.views).forward is ViewGenerator.forward


def assemble(recipe: Recipe, context: Context) -> Method:
    """`context` describes the images, and its size is what views.size = "auto" stands for.

    Each component has a seed of its own, so adding a constraint changes nobody else's starting weights.
    """
    seed, chosen = recipe.train.seed, {"size": context.size} if recipe.chooses_size and context.size else {}
    context = replace(
        context,
        build_augmentation=recipe.build_augmentation,
        batch_size=recipe.train.batch_size,
        load_encoder=context.load_encoder or partial(load_encoder, registry=recipe.registry),
    )
    torch.default_generator.manual_seed(derive(seed, "views"))
    views = recipe.views.build(context, **chosen)
    if not getattr(views, "sizes", None):
        raise OptionError("views", f"{type(views).__name__} must set self.sizes to each view's name and side.")
    context = replace(context, views=views.sizes, layouts=views.layouts, size=next(iter(views.sizes.values())))

    torch.default_generator.manual_seed(derive(seed, "encoder"))
    resolution = recipe.schedule.resolution
    smaller = {
        f"{name} at {x}": reduced_side(side, x) for x in resolution if x < 1 for name, side in views.sizes.items()
    }
    encoder = recipe.encoder.build(replace(context, views=views.sizes | smaller))
    encoder.size = encoder.size or context.size
    with keeping_modes(encoder):
        context = replace(context, encoder=encoder, layers=measure_layers(encoder, context.size, context.channels))
    _set_training(encoder)

    terms: list[Weighted] = []
    head_name = recipe.head.name.removeprefix(objects.PREFIX)
    for name, choice in [(head_name, recipe.head), *recipe.constraints.items()]:
        if terms and name in (*RESERVED, head_name):
            raise OptionError(choice.key, f"the logs already use '{name}'. Choose another key, and give it a name.")
        torch.default_generator.manual_seed(derive(seed, choice.key))
        terms.append(Weighted(name, choice.key, choice.build(context), choice.common))
        context = replace(context, head_projection_dim=getattr(terms[0].criterion, "projection_dim", None))
    objective = Objective(encoder, terms, views.groups, len(context.domains))
    return Method(views, objective, context, resolution)


def _set_training(encoder: Encoder) -> None:
    """Some libraries hand a model over in eval mode. Only a part that is also frozen is meant to stay so."""
    resting = [part for part in encoder.modules() if not part.training and list(part.parameters())]
    encoder.train()
    for part in resting:
        if not any(parameter.requires_grad for parameter in part.parameters()):
            part.eval()
