"""The six hook points. A hook only returns classes: nothing in a training step calls one."""

import pluggy

hookspec = pluggy.HookspecMarker("ssltk")
hookimpl = pluggy.HookimplMarker("ssltk")


@hookspec
def ssltk_augmentations() -> dict[str, type] | None:
    """Name subclasses of `ssltk.Augmentation`."""


@hookspec
def ssltk_view_generators() -> dict[str, type] | None:
    """Name subclasses of `ssltk.ViewGenerator`."""


@hookspec
def ssltk_encoders() -> dict[str, type] | None:
    """Name subclasses of `ssltk.Encoder`."""


@hookspec
def ssltk_heads() -> dict[str, type] | None:
    """Name subclasses of `ssltk.Head`."""


@hookspec
def ssltk_constraints() -> dict[str, type] | None:
    """Name subclasses of `ssltk.Constraint`."""


@hookspec
def ssltk_evaluators() -> dict[str, type] | None:
    """Name subclasses of `ssltk.Evaluator`."""
