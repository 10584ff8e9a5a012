import json
from pathlib import Path

import imagecodecs
import numpy as np
import pytest
import tifffile
import torch
from collection import encoded, photo, write_tar
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from ssltk import UserError
from ssltk.data import survey
from ssltk.data.bands import RGB, Bands, bands_for, choose_bands
from ssltk.data.decoder import Unreadable
from ssltk.data.ranges import estimate_ranges
from ssltk.data.sources import open_source
from ssltk.recipe.settings import Data

RNG = np.random.default_rng


def write_tiff(file, values, nodata=None, **options):
    """[height, width, bands] as GDAL writes it."""
    Path(file).parent.mkdir(parents=True, exist_ok=True)
    options = {"photometric": "minisblack", "planarconfig": "contig", "metadata": None, **options}
    if options["planarconfig"] == "separate":
        values = values.transpose(2, 0, 1)
    tags = [] if nodata is None else [(42113, "s", 0, str(nodata), True)]
    tifffile.imwrite(file, values.squeeze(), extratags=tags, **options)
    return Path(file)


def chosen(spec="set", **data):
    return choose_bands(open_source(spec), Data(**data))


@pytest.mark.parametrize("dtype", ["uint16", "int16", "uint32", "int32", "float32", "float64"])
@pytest.mark.parametrize("count", [1, 2, 3, 13])
@pytest.mark.parametrize("planarconfig", ["contig", "separate"])
def test_pixels_are_the_stored_values_after_the_recorded_scaling(dtype, count, planarconfig):
    start = {"uint32": 4e9, "int16": -900, "int32": -2e9, "float64": 1e10}.get(dtype, 300)
    values = (start + RNG(0).integers(0, 100, (9, 7, count)) * np.arange(1, count + 1)).astype(dtype)
    file = write_tiff("set/a.tif", values, planarconfig=planarconfig if count > 1 else None, compression="lzw")
    bands = Bands.from_json(json.loads(json.dumps(chosen().as_json())))
    low, high = values.min((0, 1)).astype(float), values.max((0, 1)).astype(float)
    assert bands.ranges == tuple(zip(low, high, strict=True))
    assert bands.count == (3 if count == 1 else count)
    np.testing.assert_allclose(bands.load(file), (values - low) / (high - low), atol=1e-6)


def test_images_keep_their_exposure_and_every_level():
    ramp = np.arange(1000, dtype=np.uint16).reshape(20, 50, 1)
    dim, bright = write_tiff("set/dim.tif", ramp), write_tiff("set/bright.tif", 4 * ramp)
    bands = chosen()
    np.testing.assert_allclose(4 * bands.load(dim), bands.load(bright), atol=1e-6)
    assert len(np.unique(bands.load(dim))) == 1000


@pytest.mark.parametrize(
    ("fill", "declared", "dtype"),
    [
        (-3.4e38, -3.4e38, "float32"),
        (-3.4e38, None, "float32"),
        (np.nan, "nan", "float32"),
        (np.inf, None, "float32"),
        (-9999.9, -9999.9, "float32"),
        (-9999, None, "int16"),
        (0, 0, "uint16"),
        (65535, 65535, "uint16"),
    ],
)
def test_nodata_is_black_and_no_part_of_the_range(fill, declared, dtype):
    values = np.linspace(500, 900, 100).reshape(10, 10, 1).astype(dtype)
    values[3:7] = fill
    file = write_tiff("set/a.tif", values, declared)
    assert chosen().ranges == ((500, 900),)
    pixels = chosen().load(file)
    assert not pixels[3:7].any() and pixels[-1, -1] == 1


@given(st.integers(0, 99), st.floats(-1e6, 1e6), st.floats(1e-3, 1e6), st.lists(st.floats(-1e20, 1e20), max_size=20))
def test_a_few_wild_values_move_a_range_by_little(seed, offset, scale, wild):
    values = offset + scale * RNG(seed).random(50_000)
    [(low, high)] = estimate_ranges([np.concatenate([values, wild])], picture=False)
    assert -0.51 < (low - offset) / scale < 0.01 and 0.99 < (high - offset) / scale < 1.51


@pytest.mark.parametrize("values", [[], [7] * 9, [0] * 99_999 + [5], [0, 1, 2, 3, 15]])
def test_an_empty_flat_sparse_or_discrete_band_has_a_range_that_holds_it(values):
    [(low, high)] = estimate_ranges([np.array(values)], picture=False)
    assert low < high and all(low <= value <= high for value in set(values))


@pytest.mark.parametrize("kind", ["png", "contig", "separate", "float"])
def test_a_picture_has_the_same_pixels_at_any_depth(kind):
    picture = np.asarray(photo())
    Path("set").mkdir()
    file = Path("set/a.png" if kind == "png" else "set/a.tif")
    if kind == "png":
        file.write_bytes(imagecodecs.png_encode(picture * np.uint16(257)))
    elif kind == "float":
        write_tiff(file, picture / np.float32(255), photometric="rgb")
    else:
        write_tiff(file, picture * np.uint16(257), photometric="rgb", planarconfig=kind)
    bands = chosen()
    for content in (file, encoded(photo())):
        np.testing.assert_allclose(bands.load(content), picture / 255, atol=1e-6)


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_white_is_zero_is_inverted(dtype):
    file = write_tiff("set/a.tif", np.array([[0, 0], [0, np.iinfo(dtype).max]], dtype), photometric="miniswhite")
    pixels = np.asarray(chosen().load(file))[..., 0]
    assert (pixels / pixels.max()).tolist() == [[1, 1], [1, 0]]


def test_deep_grey_with_alpha_is_read_over_white():
    grey, alpha = [[100, 200], [300, 9]], [[65535, 65535], [65535, 0]]
    file = write_tiff("set/a.tif", np.dstack([grey, alpha]).astype(np.uint16), extrasamples=["unassalpha"])
    assert chosen().load(file)[..., 0].tolist() == [[0, 0.5], [1, 1]]


def test_a_band_that_is_tagged_as_alpha_is_told_from_transparency(capsys):
    infrared, outline = RNG(0).integers(1, 200, (48, 64, 1)), 255 * np.tri(48, 64)[..., None]
    for name, last in (("infrared", infrared), ("outline", outline)):
        values = np.dstack([photo(), last]).astype(np.uint8)
        write_tiff(f"{name}/a.tif", values, photometric="rgb", extrasamples=["unassalpha"])
    assert chosen("outline") == RGB
    assert chosen("outline", channels=(0, 1, 2, 3)).count == 4
    np.testing.assert_allclose(chosen("infrared").load(Path("infrared/a.tif"))[..., 3:], infrared / 255, atol=1e-6)
    assert "alpha" in capsys.readouterr().out
    for bands in (chosen("infrared", channels=(0, 1, 2)), bands_for(RGB, open_source("infrared"))):
        np.testing.assert_allclose(bands.load(Path("infrared/a.tif")), np.asarray(photo()) / 255, atol=1e-6)


def test_pages_are_bands_while_the_files_agree_in_their_number_and_are_otherwise_mentioned(capsys):
    Path("set").mkdir()
    pages = [Image.new("L", (6, 4), 50 * page) for page in range(5)]
    pages[0].save("set/a.tif", save_all=True, append_images=pages[1:])
    assert (255 * chosen().load(Path("set/a.tif"))[0, 0]).round().tolist() == [0, 50, 100, 150, 200]
    assert (255 * chosen(channels=(4, 1)).load(Path("set/a.tif"))[0, 0]).round().tolist() == [200, 50]
    assert not chosen(channels=(0,)).pages_are_bands
    pages[0].save("set/b.tif", save_all=True, append_images=pages[2:])
    capsys.readouterr()
    assert chosen() == RGB
    assert "5 pages" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("axes", "options"),
    [
        ("CYX", {"imagej": True, "metadata": {"axes": "CYX"}}),
        ("ZCYX", {"ome": True, "metadata": {"axes": "ZCYX"}}),
        ("CYX", {}),
        ("YXC", {}),
    ],
)
def test_pages_are_bands_where_the_file_says_so_or_is_a_saved_array(axes, options):
    values = RNG(0).integers(0, 1000, (12, 10, 5)).astype(np.uint16)
    planes = values.transpose(2, 0, 1)
    Path("set").mkdir()
    tifffile.imwrite(
        "set/a.tif", {"CYX": planes, "YXC": values, "ZCYX": np.stack([planes, 0 * planes])}[axes], **options
    )
    np.testing.assert_allclose(chosen(range=(0, 1000)).load(Path("set/a.tif")), values / 1000, atol=1e-6)


def test_chosen_channels_and_ranges_are_used_in_their_order():
    file = write_tiff("set/a.tif", np.full((2, 2, 5), [10, 20, 30, 40, 50], np.int16))
    assert chosen(channels=(4, 0), range=((0, 100), (8, 16))).load(file)[0, 0].tolist() == [0.5, 0.25]
    assert str(chosen(channels=(4, 0), range=(0, 40))) == "channels 4, 0 of 5, int16, from 0 to 40"


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"channels": (5,)}, "data.channels: there is no band 5: the images have 5"),
        ({"range": (9, 1)}, "data.range: .* low below high"),
        ({"range": ((0, 1), (0, 2))}, "data.range: .* each of 5 channels, not 2"),
    ],
)
def test_channels_and_ranges_that_do_not_fit_are_refused(data, message):
    write_tiff("set/a.tif", np.ones((2, 2, 5), np.int16))
    with pytest.raises(UserError, match=message):
        chosen(**data)


def test_an_image_with_other_bands_than_its_set_is_unreadable_and_so_is_a_set_for_a_model_of_pictures():
    write_tiff("set/a.tif", np.ones((2, 2, 5), np.int16))
    with pytest.raises(Unreadable, match="it has 3 bands, where the set has 5"):
        chosen().load(encoded(photo()))
    with pytest.raises(UserError, match="set has 5 bands, and this model takes grey or colour"):
        bands_for(RGB, open_source("set"))


def test_the_range_comes_from_all_of_a_sorted_shard(monkeypatch):
    monkeypatch.setattr(survey, "SAMPLE", 16)
    levels = [100] * 70 + [3000] * 70
    files = {level: imagecodecs.png_encode(np.array([[0, level]], np.uint16)) for level in set(levels)}
    shard = write_tar("s.tar", {f"{index}.png": files[level] for index, level in enumerate(levels)})
    assert chosen(shard).ranges == ((0, 3000),)


def test_a_stray_deep_image_leaves_a_set_of_pictures_as_it_is(capsys):
    write_tiff("set/deep.tif", np.full((4, 4, 1), 4095, np.uint16))
    for index in range(12):
        photo(4, 4, index).save(f"set/{index}.png")
    assert chosen() == RGB
    assert "1 of 13 sampled images" in capsys.readouterr().out


def test_a_model_with_no_recorded_bands_scales_each_image_by_itself():
    file = write_tiff("set/a.tif", np.array([[0, 1023], [511, 4]], np.uint16))
    bands = bands_for(Bands.from_json(None), open_source("set"))
    assert bands == chosen(range="image")
    assert np.asarray(bands.load(file))[..., 0].tolist() == [[0, 255], [127, 1]]
    assert bands_for(RGB, open_source("set")).ranges == ((0, 1023),)


def test_many_bands_are_shown_by_the_means_of_their_thirds():
    pixels = torch.tensor([0, 0.4, 0.4, 0.4, 1, 1]).view(6, 1, 1)
    assert RGB.picture(pixels).flatten().tolist() == [255, 102, 51]
    assert RGB.picture(pixels[None, :2]).flatten().tolist() == [0, 102, 102]
