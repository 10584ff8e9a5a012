"""A pipeline's shortcuts on a CPU change no view."""

import numpy as np
import pytest
import torch
import torchvision.transforms.v2.functional as TF
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from ssltk import Batch, Context
from ssltk.data.resize import resized
from ssltk.views import geometric, photometric
from ssltk.views.pipeline import Pipeline

STAGES = {
    "crop": geometric.Crop,
    "flip": geometric.Flip,
    "color_jitter": photometric.ColorJitter,
    "grayscale": photometric.Grayscale,
    "blur": photometric.Blur,
}


def pipeline(size, names=STAGES):
    context = Context(build_augmentation=lambda name, table, context: STAGES[name](context))
    return Pipeline(context, {name: {} for name in names}, size)


def noise(count, side):
    return Batch.of(torch.randint(256, (count, side, side, 3), dtype=torch.uint8).permute(0, 3, 1, 2))


@given(count=st.integers(1, 9), at_once=st.integers(1, 10), seed=st.integers(0, 99))
def test_a_batch_augmented_in_parts_equals_each_stage_applied_to_all_of_it(count, at_once, seed):
    batch, chain, generator = noise(count, 20), pipeline(12), torch.Generator().manual_seed(seed)
    expected = batch.pixels / 255
    for stage in chain.stages:
        expected, _ = stage(expected, batch, generator)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("ssltk.views.pipeline.CACHED_VALUES", 3 * at_once * 12**2)
        view = chain(batch, torch.Generator().manual_seed(seed))
    torch.testing.assert_close(view.pixels, expected, atol=1e-5, rtol=0)


def test_a_large_canvas_is_cropped_as_pillow_crops_it():
    batch = noise(12, 100)
    view = pipeline(48, ["crop"])(batch, torch.Generator().manual_seed(0))
    for image, made, box in zip(batch.pixels, view.pixels, 100 * view.parameters["crop.box"], strict=True):
        x, y, width, height = box.tolist()
        corner_and_sides = [round(value) for value in (y - height / 2, x - width / 2, height, width)]
        expected = TF.pil_to_tensor(TF.resized_crop(TF.to_pil_image(image), *corner_and_sides, [48, 48]))
        assert (255 * made - expected).abs().max() < 1.01


@given(
    before=st.tuples(st.integers(1, 300), st.integers(1, 300)),
    after=st.tuples(st.integers(1, 200), st.integers(1, 200)),
    mode=st.sampled_from(["bilinear", "bicubic", "lanczos", "nearest"]),
)
def test_an_image_of_any_shape_is_resized_as_pillow_resizes_it(before, after, mode):
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (*before, 3), dtype=np.uint8))
    expected = np.asarray(image.resize(after, Image.Resampling[mode.upper()]), dtype=int)
    assert np.abs(resized(image, *after, mode).numpy() - expected).max() <= 2
