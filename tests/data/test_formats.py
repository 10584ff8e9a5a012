"""HEIC, JPEG 2000, DICOM and the TIFFs of microscopes."""

import shutil
import sys
import warnings
from pathlib import Path

import imagecodecs
import numpy as np
import pillow_heif
import pydicom
import pytest
import tifffile
from collection import photo, write_tar
from PIL import Image
from pydicom.data import get_testdata_file

from ssltk import UserError
from ssltk.data import decoder
from ssltk.data.bands import choose_bands
from ssltk.data.packer import pack
from ssltk.data.sources import open_source
from ssltk.recipe.settings import Data

PLANES = np.random.default_rng(0).integers(1, 3000, (6, 8, 10), dtype=np.uint16)


@pytest.fixture(autouse=True)
def _folder(_isolated):
    Path("set").mkdir()


def stored(spec="set"):
    """Each image's bands, by its key, as a run would choose and read them."""
    source = open_source(spec)
    bands = choose_bands(source, Data(range=(0, 4096)))
    return {x.key: np.moveaxis(4096 * bands.load(x.content), -1, 0).round().tolist() for x in source.records()}


def test_heic_is_read_upright():
    upright, exif = photo(), Image.Exif()
    exif[0x0112] = 6
    pillow_heif.from_pillow(upright.rotate(90, expand=True)).save("set/IMG.HEIC", quality=90, exif=exif.tobytes())
    [record] = open_source("set").records()
    assert np.abs(np.asarray(decoder.decode(record.content), int) - np.asarray(upright)).mean() < 5


@pytest.mark.parametrize(("name", "module"), [("a.heic", "pillow_heif"), ("a.dcm", "pydicom"), ("IM01", "pydicom")])
def test_a_missing_extra_is_named(name, module, monkeypatch):
    Path("set", name).write_bytes(bytes(128) + b"DICM")
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(UserError, match=r"ssltk\[(heic|dicom)\]"):
        open_source("set")


@pytest.mark.parametrize("kind", ["jp2", "j2k"])
@pytest.mark.parametrize("count", [1, 3, 4, 6])
def test_jpeg_2000_keeps_its_values_and_bands(kind, count):
    values = np.moveaxis(PLANES[:count], 0, -1).squeeze()
    content = imagecodecs.jpeg2k_encode(values, codecformat=kind, bitspersample=12, planar=False)
    Path(f"set/a.{kind}").write_bytes(content)
    assert stored() == {f"a.{kind}": PLANES[:count].tolist()}


def dicom(file, values, colours="MONOCHROME2", **tags):
    scan = pydicom.Dataset()
    scan.SOPClassUID, scan.SOPInstanceUID = "1.2.840.10008.5.1.4.1.1.7", "2.25.1"
    scan.set_pixel_data(values, colours, 12 if values.itemsize > 1 else 8, generate_instance_uid=False)
    scan.update(tags)
    scan.save_as(file, enforce_file_format=True)
    return Path(file)


@pytest.mark.parametrize(
    ("values", "colours", "expected"),
    [
        (np.uint16([[0, 100]]), "MONOCHROME2", [-1000, -800]),
        (np.uint16([[4095, 3995]]), "MONOCHROME1", [-1000, -800]),
        (np.int16([[-5, 100]]), "MONOCHROME2", [-1010, -800]),
        (np.int16([[4, -101]]), "MONOCHROME1", [-1010, -800]),
    ],
)
def test_dicom_is_rescaled_and_inverted(values, colours, expected):
    file = dicom("a.dcm", values, colours, RescaleSlope=2, RescaleIntercept=-1000)
    assert decoder.read(file).values.ravel().tolist() == expected


def test_an_enhanced_dicom_file_is_rescaled_and_its_padding_is_nodata():
    rescaling, group = pydicom.Dataset(), pydicom.Dataset()
    rescaling.update({"RescaleSlope": 1, "RescaleIntercept": -24})
    group.PixelValueTransformationSequence = [rescaling]
    tags = {"SharedFunctionalGroupsSequence": [group], "PixelPaddingValue": 0}
    raster = decoder.read(dicom("a.dcm", np.uint16([[[0, 30]], [[1, 1]]]), **tags))
    assert (raster.values.ravel().tolist(), raster.missing().ravel().tolist()) == ([-24, 6], [True, False])


@pytest.mark.parametrize(
    ("name", "plain"),
    [
        *((f"MR_small_{kind}", "MR_small") for kind in ("RLE", "bigendian", "jp2klossless", "jpeg_ls_lossless")),
        ("SC_rgb_jpeg_gdcm", "SC_rgb_rle"),
    ],
)
def test_compressed_dicom_has_the_pixels_of_pydicoms_plain_sample(name, plain):
    file, other = (Path(get_testdata_file(f"{x}.dcm", download=False)) for x in (name, plain))
    assert (decoder.read(file).values.squeeze() == pydicom.dcmread(other).pixel_array).all()


def test_each_patient_is_a_group_in_any_source_and_no_tag_is_packed():
    for number, patient in enumerate(["MRN-4711", "MRN-4711", "MRN-5"]):
        dicom(f"set/IM{number}", PLANES[number], PatientID=patient, PatientName="Doe^Jane")
    Path("t.csv").write_text("path\n" + "".join(f"set/IM{number}\n" for number in range(3)))
    shard = write_tar("s.tar", {f"{file.name}.dcm": file.read_bytes() for file in Path("set").iterdir()})
    pack("set", Path("packed"))
    for spec in ("set", "t.csv", shutil.make_archive("set", "zip", "set"), shard, "packed"):
        first, second, third = sorted(open_source(spec).records(), key=lambda x: x.path or x.key)
        assert first.group == second.group != third.group and "MRN" not in first.group
        assert sorted(stored(spec).values()) == sorted(PLANES[:3, None].tolist())
    written = b"".join(file.read_bytes() for file in Path("packed").iterdir())
    assert not any(secret in written for secret in (b"MRN", b"Doe", b"DICM"))
    assert open_source("set", data=Data(columns={"group": ""})).first[0].group is None


def test_a_sequence_gives_its_first_frame_and_is_packed_whole():
    dicom("set/a.dcm", PLANES)
    pack("set", Path("packed"))
    assert list(stored().values()) == list(stored("packed").values()) == [PLANES[:1].tolist()]
    frames = decoder.read(open_source("packed").first[0].content, pages=True).values
    assert (np.moveaxis(frames, -1, 0) == PLANES).all()


def test_no_tag_is_quoted_in_an_error_a_warning_or_the_log(caplog):
    content = dicom("a.dcm", PLANES[0], RescaleSlope=12345678, RescaleIntercept=0).read_bytes()
    with warnings.catch_warnings(record=True) as warned, pytest.raises(decoder.Unreadable, match="DICOM") as refusal:
        decoder.read(content.replace(b"12345678", b"Doe^Jane"))
    assert "Doe" not in f"{refusal.value}{caplog.text}{[str(x.message) for x in warned]}"


@pytest.mark.parametrize("dtype", ["uint8", "uint16", "float32"])
@pytest.mark.parametrize("lit", [0, 3])
def test_a_sparse_or_empty_fourth_channel_is_no_transparency(dtype, lit):
    planes = (PLANES[:4] % 200).astype(dtype)
    planes[3, lit:] = 0
    tifffile.imwrite("set/a.tif", np.moveaxis(planes, 0, -1), photometric="rgb", extrasamples=["unassalpha"])
    assert stored() == {"a.tif": planes.tolist()}


def test_a_colour_table_hides_no_channel():
    planes, green = PLANES[:4].astype(np.uint8), np.outer([0, 256, 0], np.arange(256)).astype(np.uint16)
    tifffile.imwrite("set/a.tif", planes, imagej=True, colormap=green, metadata={"axes": "CYX"})
    assert stored() == {"a.tif": planes.tolist()}


@pytest.mark.parametrize("metadata", [{}, None])
def test_appended_pages_are_bands(metadata):
    for plane in PLANES:
        tifffile.imwrite("set/a.tif", plane, append=True, metadata=metadata)
    assert stored() == {"a.tif": PLANES.tolist()}


def test_each_position_of_an_ome_tiff_is_an_image_and_the_slides_label_is_none():
    with tifffile.TiffWriter("set/a.ome.tif") as file:
        for planes in (PLANES[:2], PLANES[2:4]):
            file.write(np.stack([planes, 0 * planes]), metadata={"axes": "ZCYX"})
        file.write(PLANES[5], metadata={"Name": "label image"})
    assert stored() == {"a.ome.tif/0": PLANES[:2].tolist(), "a.ome.tif/1": PLANES[2:4].tolist()}


def ome_xml(own, body):
    return f'<OME xmlns="http://www.openmicroscopy.org/Schemas/OME/2016-06" UUID="urn:uuid:{own}">{body}</OME>'


@pytest.mark.parametrize("companion", [False, True])
def test_an_ome_set_with_a_file_for_each_channel_is_one_image_or_is_refused(companion):
    places = "".join(
        f'<TiffData FirstC="{c}" FirstT="{t}" IFD="{t}"><UUID FileName="{c}.ome.tif">urn:uuid:{c}</UUID></TiffData>'
        for c, t in np.ndindex(2, 2)
    )
    sizes = 'SizeX="10" SizeY="8" SizeC="2" SizeZ="1" SizeT="2"'
    body = f'<Image ID="Image:0"><Pixels DimensionOrder="XYZTC" Type="uint16" {sizes}>{places}</Pixels></Image>'
    if companion:
        Path("set/a.companion.ome").write_text(ome_xml("a", body))
        body = '<BinaryOnly MetadataFile="a.companion.ome" UUID="urn:uuid:a"/>'
    for c in range(2):
        tifffile.imwrite(f"set/{c}.ome.tif", PLANES[2 * c : 2 * c + 2], description=ome_xml(c, body), metadata=None)
    assert stored() == {"0.ome.tif": PLANES[[0, 2]].tolist()}
    archive = shutil.make_archive("set", "zip", "set")
    Path("set/1.ome.tif").unlink()
    for spec in (archive, "set"):
        with pytest.raises(decoder.Unreadable, match="OME-TIFF of several positions or files"):
            decoder.read(open_source(spec).first[0].content)
