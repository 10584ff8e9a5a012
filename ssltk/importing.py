"""Most of a short command's time goes into importing torch and timm. This shortens it."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from types import ModuleType
from typing import Any

_DYNAMO_UTILS = "torch._dynamo.utils"


@contextmanager
def quick_imports() -> Iterator[None]:
    """Around the first import of anything that needs timm, which makes very many objects and little garbage."""
    collecting = gc.isenabled()
    gc.disable()
    try:
        _import_timm_without_compiler()
        yield
    finally:
        if collecting:
            gc.enable()


def _import_timm_without_compiler() -> None:
    """Importing torch's compiler takes as long as importing torch, and timm does it in two places without using it.

    torchvision.ops.roi_align takes one function from it, although pytorch/vision pull request 8436 set out not to.
    timm's NaFlexViT marks methods with `torch.compiler.disable`. Each gets a version that waits until it is called.
    """
    if "timm" in sys.modules or "torch._dynamo" in sys.modules:
        return
    torch: Any = import_module("torch")
    disable, stand_in = torch.compiler.disable, _StandIn(_DYNAMO_UTILS)

    def disable_when_called(*arguments: Any, **options: Any) -> Any:
        lazy = getattr(torch, "_disable_dynamo", None)
        return lazy(*arguments) if lazy and not options else disable(*arguments, **options)

    torch.compiler.disable, sys.modules[_DYNAMO_UTILS] = disable_when_called, stand_in
    try:
        import_module("timm")
    finally:
        torch.compiler.disable = disable
        stand_in.withdraw()


class _StandIn(ModuleType):
    def is_compile_supported(self, *arguments: Any, **options: Any) -> Any:
        return self.__getattr__("is_compile_supported")(*arguments, **options)

    def withdraw(self) -> None:
        if sys.modules.get(_DYNAMO_UTILS) is self:
            del sys.modules[_DYNAMO_UTILS]

    def __getattr__(self, name: str) -> Any:
        """Whoever wants more than that function gets the real module."""
        if name.startswith("__"):
            raise AttributeError(name)
        self.withdraw()
        return getattr(import_module(_DYNAMO_UTILS), name)
