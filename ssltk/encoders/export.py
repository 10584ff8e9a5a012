"""Export an encoder, prove that the export gives the same features, and load it again."""

import copy
import errno
import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError

from ssltk import files
from ssltk.contracts.context import Context
from ssltk.contracts.encoder import Encoder, FramingName
from ssltk.contracts.synthetic import synthetic_batch
from ssltk.encoders.timm_models import is_export_of_format_1
from ssltk.errors import OptionError, UserError

NOTES, TRAINED_LABELS, FORMAT = "ssltk.json", "labelled.npy", 2


@torch.no_grad()
def export(encoder: Encoder, folder: Path, context: Context, options: dict[str, Any]) -> None:
    """A model that was patched after it was built loads cleanly and gives other features, so the export is reloaded."""
    original, size = copy.deepcopy(encoder).cpu().eval(), encoder.size or context.size
    pixels = synthetic_batch(2, size, 0, channels=context.channels).pixels / 255
    with files.replacing(folder) as draft:
        draft.mkdir()
        _write(original, draft)
        notes = {"format": FORMAT, "size": size, "channels": context.channels, "framing": encoder.framing}
        written = sorted(path.relative_to(draft).as_posix() for path in draft.rglob("*"))
        files.write_json(draft / NOTES, notes | {"files": written, "extras": encoder.extras})
        expected = original(pixels)["features"]
        found = load_export(type(encoder), draft, context, options)(pixels)["features"]
        if found.shape != expected.shape or (found - expected).norm() > 1e-3 * expected.norm():
            raise OptionError(
                "encoder", "its export loads, but gives other features. Its options must rebuild it whole."
            )
        if folder.is_dir():
            _carry_over(folder, draft, {folder / name for name in _read_notes(folder).get("files", ())})


def load_export(
    cls: type[Encoder], folder: Path, context: Context, options: dict[str, Any], size: int | None = None
) -> Encoder:
    """In eval mode, with its extras, and for the size that it was exported at unless `size` is another."""
    notes = _read_notes(folder)
    size = size or notes.get("size", context.size)
    views = context.views or ({"x1": size} if size else {})
    context = replace(context, size=size, views=views, channels=notes.get("channels", context.channels))
    with torch.random.fork_rng(devices=[]):
        try:
            encoder = cls.load(folder, context, options)
        except (OSError, SafetensorError) as error:
            raise UserError(f"cannot load {folder}: {error}.") from None
    encoder.size, encoder.extras = encoder.size or size, notes.get("extras", {})
    is_earlier = bool(notes) or is_export_of_format_1(folder)  # Those were made with timm's framing for every image.
    encoder.framing = read_framing(folder) or ("centre" if is_earlier else "auto")
    return encoder.eval()


def read_framing(folder: Path) -> FramingName | None:
    return _read_notes(folder).get("framing")


def read_extras(folder: Path) -> dict[str, Any]:
    return _read_notes(folder).get("extras", {})


def write_extras(folder: Path, **entries: Any) -> None:
    """Add to an export's extras, or replace some."""
    notes = _read_notes(folder)
    files.write_json(folder / NOTES, notes | {"format": FORMAT, "extras": notes.get("extras", {}) | entries})


def write_trained_labels(folder: Path, digests: np.ndarray) -> None:
    """The images whose labels the encoder has trained on, which can never be scored."""
    with files.replacing(folder / TRAINED_LABELS) as draft, draft.open("wb") as stream:
        np.save(stream, np.unique(digests))


def _carry_over(old: Path, new: Path, own: set[Path]) -> None:
    """Whatever someone put beside the earlier export's `own` files."""
    for path in old.iterdir():
        target = new / path.name
        if path.is_dir() and not path.is_symlink() and not target.is_file():
            target.mkdir(exist_ok=True)
            _carry_over(path, target, own)
        elif path not in own and not target.exists():
            shutil.copy2(path, target, follow_symlinks=False)


def _read_notes(folder: Path) -> dict[str, Any]:
    """An export of format 1 has none, and nor has a folder that timm wrote."""
    return files.read_json(folder / NOTES, FORMAT) if (folder / NOTES).exists() else {}


def _write(encoder: Encoder, folder: Path) -> None:
    try:
        encoder.export(folder)
    except SafetensorError as error:  # Its way to report a full disk.
        raise OSError(errno.EIO, str(error)) from None
    # safetensors writes files that only their owner can read. The new folder shows what the umask allows.
    for file in folder.rglob("*"):
        if file.is_file():
            file.chmod(folder.stat().st_mode & 0o666)
