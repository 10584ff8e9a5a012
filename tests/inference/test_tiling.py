import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from ssltk.inference.tiling import Tiling

SIZES = st.tuples(st.integers(1, 300), st.integers(1, 300))


@given(st.lists(st.tuples(st.integers(4, 90), st.integers(4, 90)), min_size=1, max_size=3), SIZES)
def test_the_cores_cover_each_pixel_once_and_lie_in_their_tiles(labelled, size):
    covered = np.zeros(size[::-1], int)
    for box, core in Tiling.of(labelled, 3).places(size):
        assert 0 <= box[0] <= core[0] < core[2] <= box[2] <= size[0]
        assert 0 <= box[1] <= core[1] < core[3] <= box[3] <= size[1]
        covered[core[1] : core[3], core[0] : core[2]] += 1
    assert (covered == 1).all()


def test_large_labelled_images_are_seen_whole_unless_a_class_is_thin():
    whole, tiled = (Tiling.of([(4000, 3000)], thickness) for thickness in (100, 3))
    assert [place.box for place in whole.places((4000, 3000))] == [(0, 0, 4000, 3000)]
    assert next(tiled.places((4000, 3000))).box == (0, 0, 512, 512)
