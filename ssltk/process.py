"""What only the command line may do to its process: tune its memory, and turn errors into a message and a status."""

import gc
import os
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr
from typing import Any, TextIO

from ssltk.errors import Interrupted, UserError
from ssltk.urls import cleaned


@contextmanager
def importing() -> Iterator[None]:
    """What is imported here lives as long as the process, so the collector need not search it, not even at the exit."""
    if "torch" in sys.modules:  # Another program has called `main`, and the process is its own.
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
    from ssltk.hardware.cores import keep_freed_memory

    keep_freed_memory()


class _WithoutSecrets:
    """Usage errors, warnings and tracebacks quote URLs too."""

    def __init__(self, stream: TextIO) -> None:
        self.stream = stream

    def write(self, text: str) -> int:
        return self.stream.write(cleaned(text))

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)


@contextmanager
def reporting_errors() -> Iterator[None]:
    try:
        with redirect_stderr(_WithoutSecrets(sys.stderr)):
            yield
    except UserError as error:
        from ssltk.console import printable

        # The bar keeps a name with a newline in it from passing for a line of its own.
        lines = cleaned(str(error)).split("\n")
        print("error: " + "\n     | ".join(map(printable, lines)), file=sys.stderr)
        sys.exit(1)
    except Interrupted as stop:
        if os.environ.get("RANK", "0") == "0":
            print("stopped      the training is saved, and the same command resumes it", flush=True)
        sys.exit(128 + stop.signal)
    except Exception:
        sys.excepthook = lambda *error: print(cleaned("".join(traceback.format_exception(*error))), file=sys.stderr)
        raise
