"""Self-supervised image learning: views + encoder + one pretext head + any number of constraints.

Every name here is stable. They load on first use, so that `import ssltk` does not import torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ssltk.commands.anomalies import anomalies as anomalies
    from ssltk.commands.audit import audit as audit
    from ssltk.commands.embed import embed as embed
    from ssltk.commands.embed import load as load
    from ssltk.commands.eval import evaluate as evaluate
    from ssltk.commands.export import export as export
    from ssltk.commands.neighbours import neighbours as neighbours
    from ssltk.commands.predict import predict as predict
    from ssltk.commands.segment import segment as segment
    from ssltk.commands.select import select as select
    from ssltk.contracts.batch import Batch as Batch
    from ssltk.contracts.batch import Continuous as Continuous
    from ssltk.contracts.batch import Discrete as Discrete
    from ssltk.contracts.batch import View as View
    from ssltk.contracts.context import Context as Context
    from ssltk.contracts.encoder import Encoder as Encoder
    from ssltk.contracts.evaluator import Evaluator as Evaluator
    from ssltk.contracts.evaluator import Features as Features
    from ssltk.contracts.evaluator import Tile as Tile
    from ssltk.contracts.step import Step as Step
    from ssltk.contracts.terms import Constraint as Constraint
    from ssltk.contracts.terms import Head as Head
    from ssltk.contracts.terms import Scatter as Scatter
    from ssltk.contracts.terms import Term as Term
    from ssltk.contracts.views import Augmentation as Augmentation
    from ssltk.contracts.views import ViewGenerator as ViewGenerator
    from ssltk.errors import UserError as UserError
    from ssltk.hookspecs import hookimpl as hookimpl
    from ssltk.layers import Frozen as Frozen
    from ssltk.layers import MovingAverage as MovingAverage
    from ssltk.layers import cosine_distance as cosine_distance
    from ssltk.layers import mlp as mlp
    from ssltk.training.command import train as train
    from ssltk.views.pipeline import Pipeline as Pipeline

_MODULES = {
    "contracts.batch": ["Batch", "Continuous", "Discrete", "View"],
    "contracts.context": ["Context"],
    "contracts.encoder": ["Encoder"],
    "contracts.evaluator": ["Evaluator", "Features", "Tile"],
    "contracts.step": ["Step"],
    "contracts.terms": ["Constraint", "Head", "Scatter", "Term"],
    "contracts.views": ["Augmentation", "ViewGenerator"],
    "errors": ["UserError"],
    "hookspecs": ["hookimpl"],
    "commands.audit": ["audit"],
    "commands.embed": ["embed", "load"],
    "commands.export": ["export"],
    "commands.neighbours": ["neighbours"],
    "commands.predict": ["predict"],
    "commands.segment": ["segment"],
    "commands.anomalies": ["anomalies"],
    "commands.select": ["select"],
    "commands.eval": ["evaluate"],
    "training.command": ["train"],
    "layers": ["Frozen", "MovingAverage", "cosine_distance", "mlp"],
    "views.pipeline": ["Pipeline"],
}
_HOMES = {name: module for module, names in _MODULES.items() for name in names}
__all__ = sorted(_HOMES)

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'ssltk' has no attribute {name!r}")
        globals()[name] = getattr(import_module(f"ssltk.{_HOMES[name]}"), name)
        return globals()[name]

    def __dir__() -> list[str]:
        return __all__
