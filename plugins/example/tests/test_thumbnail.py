from ssltk_thumbnail import Thumbnail

import ssltk.testing
from ssltk.registry import Registry


def test_it_conforms_under_every_head():
    heads = ssltk.testing.check_constraint(Thumbnail, same_gradients=True, at_most=0.01)
    assert {"byol", "rotnet", "dino", "supervised"} <= set(heads)


def test_installing_it_registers_it():
    assert Registry().find("constraint", "thumbnail") is Thumbnail
