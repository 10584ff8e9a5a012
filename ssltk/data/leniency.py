"""Settings that decoders keep for the whole process. They are changed only while ssltk is decoding."""

import os
import threading
import warnings
from contextlib import ExitStack

from PIL import Image, PngImagePlugin

from ssltk import console
from ssltk.data.raster import MAX_PIXELS


class _Leniency:
    """Any number of threads may be inside. The first changes the settings, and the last restores them."""

    def __init__(self) -> None:
        self._inside, self._changes = 0, ExitStack()
        self._renew_lock()
        if hasattr(os, "register_at_fork"):  # Another thread may hold the lock as a worker is forked.
            os.register_at_fork(after_in_child=self._renew_lock)

    def __enter__(self) -> None:
        with self._lock:
            self._inside += 1
            if self._inside == 1:
                self._change()

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._inside -= 1
            if not self._inside:
                self._changes.close()

    def _change(self) -> None:
        """Pillow's own limits lie below what cameras and slide scanners produce, and odd metadata is no news."""
        limit = Image.MAX_IMAGE_PIXELS
        self._changes.callback(setattr, Image, "MAX_IMAGE_PIXELS", limit)
        Image.MAX_IMAGE_PIXELS = limit and max(limit, MAX_PIXELS)
        self._changes.callback(setattr, PngImagePlugin, "MAX_TEXT_CHUNK", PngImagePlugin.MAX_TEXT_CHUNK)
        PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY  # It holds for a colour profile too.
        self._changes.enter_context(warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning))
        warnings.filterwarnings("ignore", module=r"PIL\.TiffImagePlugin|pydicom")
        for library in ("imagecodecs", "pydicom"):
            self._changes.enter_context(console.quiet(library))

    def _renew_lock(self) -> None:
        self._lock = threading.Lock()


lenient_decoders = _Leniency()
