"""Conformance checks, one for each hook point. Call one from a test with your class and its options:

    def test_decorrelate_conforms():
        ssltk.testing.check_constraint(Decorrelate, view="x1")

A failure is an AssertionError that says what to change. An exception in your own code keeps its traceback.
"""

from ssltk.testing.components import check_augmentation, check_encoder, check_evaluator, check_view_generator
from ssltk.testing.gpu.driver import stand_in_gpu
from ssltk.testing.terms import check_constraint, check_head

__all__ = [
    "check_augmentation",
    "check_constraint",
    "check_encoder",
    "check_evaluator",
    "check_head",
    "check_view_generator",
    "stand_in_gpu",
]
