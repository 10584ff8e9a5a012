"""Read DICOM with pydicom: rescaled, and with bright for high. No tag gets out, not even in a warning or an error."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

import imagecodecs
import numpy as np

from ssltk.data import extras
from ssltk.data.leniency import lenient_decoders
from ssltk.data.raster import Header, Raster, Unreadable
from ssltk.data.records import opaque
from ssltk.errors import UserError

START = 132
"""How many bytes tell a DICOM file."""
_STUDY = 0x0020000D
# pydicom leaves these transfer syntaxes to plugins, of which one is under the GPL and one may abort the process.
_CODECS = {
    f"1.2.840.10008.1.2.4.{number}": codec
    for codec, numbers in {"jpeg8": (51, 57, 70), "jpegls": (80, 81), "jpeg2k": (201, 202, 203)}.items()
    for number in numbers
}


def is_dicom(start: bytes) -> bool:
    """Older files have no preamble, and begin with one of the first tags."""
    return start[128:START] == b"DICM" or bool(re.match(rb"\x08\0[\0\x05\x08\x16]\0(UL|CS|UI|.\0\0\0)", start, re.S))


def patient_of(stream: IO[bytes]) -> str | None:
    """A number for the patient or, where the file names none, for the study."""
    with _discreetly() as pydicom:
        tags = pydicom.filereader.read_partial(stream, lambda tag, *_: tag > _STUDY, force=True)
        return opaque(str(tags.get("PatientID") or tags.get("StudyInstanceUID") or "").strip() or None)


class Dicom:
    suffix = "dcm"

    def __init__(self, stream: IO[bytes], pages: bool = False) -> None:
        """With `pages`, the frames are read as bands. Otherwise only the first is read."""
        with _discreetly() as pydicom:
            self.tags = tags = pydicom.dcmread(stream, defer_size=1 << 16, force=True)
            if "Rows" not in tags:
                raise Unreadable("a DICOM file that holds no image")
            if "TransferSyntaxUID" not in tags.file_meta:
                implicit, little = tags.original_encoding
                tags.file_meta.TransferSyntaxUID = "1.2.840.10008.1.2" + ("" if implicit else ".1" if little else ".2")
            self.frames, self.colours = int(tags.get("NumberOfFrames") or 1), str(tags.PhotometricInterpretation)
            bands = 1 if self.colours.startswith("MONOCHROME") else 3
            rescaling = self._rescaling(0)
            identity = rescaling.get("RescaleSlope") in (None, 1) and not rescaling.get("RescaleIntercept")
            plain = tags.BitsAllocated <= 8 and not tags.PixelRepresentation and "ModalityLUTSequence" not in tags
            self.dtype = "uint8" if (plain and identity) or self.colours == "PALETTE COLOR" else "float32"
            self.stacked = self.frames if pages else 1
            self.header = Header(
                tags.Columns, tags.Rows, bands * self.stacked, self.dtype, pages=self.frames // self.stacked
            )
            self.memory = tags.Rows * tags.Columns * bands * (12 + 2 * self.stacked * np.dtype(self.dtype).itemsize)

    def read(self) -> Raster:
        frames = [self.frame(index) for index in range(self.stacked)]
        return Raster(np.dstack([frame.values for frame in frames]), nodata=frames[0].nodata)

    def frame(self, index: int) -> Raster:
        with _discreetly() as pydicom:
            stored, nodata = self._stored(pydicom, index), None
            if self.colours == "PALETTE COLOR":
                spare_bits = self.tags.RedPaletteColorLookupTableDescriptor[2] - 8
                stored = pydicom.pixels.apply_color_lut(stored, self.tags)[..., :3] >> spare_bits
            elif stored.ndim == 2:
                padding = self.tags.get("PixelPaddingValue")
                if self.dtype != "uint8" and isinstance(padding, int):
                    nodata = self._measured(pydicom, np.array([padding]), index).astype(self.dtype).item()
                stored = self._measured(pydicom, stored, index)
            return Raster(np.atleast_3d(stored).astype(self.dtype), nodata=nodata)

    def _stored(self, pydicom: Any, index: int) -> np.ndarray:
        tags = self.tags
        codec = _CODECS.get(tags.file_meta.TransferSyntaxUID)
        if not codec:
            return pydicom.pixels.pixel_array(tags, index=index)
        frame = pydicom.encaps.get_frame(tags.PixelData, index, number_of_frames=self.frames)
        values = getattr(imagecodecs, f"{codec}_decode")(frame)
        if values.shape[:2] != (tags.Rows, tags.Columns):
            raise Unreadable("a DICOM file whose pixels do not have the size that it states")
        if tags.PixelRepresentation and values.dtype.kind == "u":  # These codecs know no sign.
            spare_bits = 8 * values.itemsize - tags.BitsStored
            values = (values << spare_bits).view(f"i{values.itemsize}") >> spare_bits
        is_converted = codec == "jpeg8" or not self.colours.startswith("YBR_FULL")
        return values if is_converted else pydicom.pixels.convert_color_space(values, "YBR_FULL", "RGB")

    def _measured(self, pydicom: Any, stored: np.ndarray, index: int) -> np.ndarray:
        """In the modality's units, such as Hounsfield's. An inverted image is mirrored within its possible values."""
        rescaling = self._rescaling(index)
        values = pydicom.pixels.apply_modality_lut(stored, rescaling)
        if self.colours != "MONOCHROME1":
            return values
        levels = 1 << self.tags.BitsStored
        ends = np.array([0, levels - 1]) - (levels // 2 if self.tags.PixelRepresentation else 0)
        return pydicom.pixels.apply_modality_lut(ends, rescaling).sum(dtype=np.float64) - values

    def _rescaling(self, index: int) -> Any:
        """The tags that hold it. An enhanced file has them for each frame, or once for all."""
        for keyword, at in (("PerFrameFunctionalGroupsSequence", index), ("SharedFunctionalGroupsSequence", 0)):
            if (groups := self.tags.get(keyword)) and (found := groups[at].get("PixelValueTransformationSequence")):
                return found[0]
        return self.tags


@contextmanager
def _discreetly() -> Iterator[Any]:
    """pydicom quotes the values that it cannot make sense of."""
    pydicom = extras.library("dicom")
    try:
        with lenient_decoders:
            yield pydicom
    except (Unreadable, UserError, MemoryError):
        raise
    except Exception as error:
        problem = "a DICOM file that is damaged, or compressed in a way that ssltk does not read"
        raise Unreadable(f"{problem}: {type(error).__name__}") from None
