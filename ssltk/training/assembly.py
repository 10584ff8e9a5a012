"""Build a recipe's components in order: views, encoder, head, constraints."""

from dataclasses import dataclass, replace

import torch

from ssltk.contracts.context import Context, Inventory
from ssltk.contracts.views import ViewGenerator
from ssltk.encoders.measuring import measure_layers
from ssltk.errors import OptionError
from ssltk.recipe.resolved import Recipe
from ssltk.seeds import derive
from ssltk.training.objective import Objective, Weighted
from ssltk.training.resolution import reduced_side

RESERVED = ("step", "loss", "lr", "spread", "images_per_second", "data_wait", "validation_loss", "monitor")


@dataclass
class Method:
    views: ViewGenerator
    objective: Objective
    context: Context
    resolution: tuple[float, ...] = (1.0,)


def assemble(recipe: Recipe, inventory: Inventory) -> Method:
    """Each component has a seed of its own, so adding a constraint changes nobody else's starting weights."""
    seed = recipe.train.seed
    context = Context(inventory, recipe.build_augmentation, recipe.train.batch_size)  # type: ignore[arg-type]
    torch.manual_seed(derive(seed, "views"))
    views = recipe.views.build(context)
    if not getattr(views, "sizes", None):
        raise OptionError("views", f"{type(views).__name__} must set self.sizes to each view's name and side.")
    context = replace(context, views=views.sizes, layouts=views.layouts, size=next(iter(views.sizes.values())))

    torch.manual_seed(derive(seed, "encoder"))
    resolution = recipe.schedule.resolution
    smaller = {
        f"{name} at {x}": reduced_side(side, x) for x in resolution if x < 1 for name, side in views.sizes.items()
    }
    encoder = recipe.encoder.build(replace(context, views=views.sizes | smaller))
    context = replace(context, encoder=encoder, layers=measure_layers(encoder, context.size))

    terms: list[Weighted] = []
    for name, choice in [(recipe.head.name, recipe.head), *recipe.constraints.items()]:
        if terms and name in (*RESERVED, recipe.head.name):
            raise OptionError(choice.key, f"the logs already use '{name}'. Choose another key, and give it a name.")
        torch.manual_seed(derive(seed, choice.key))
        terms.append(Weighted(name, choice.key, choice.build(context), choice.common))
        context = replace(context, head_projection_dim=getattr(terms[0].criterion, "projection_dim", None))
    return Method(views, Objective(encoder, terms, views.groups, len(inventory.domains)), context, resolution)
