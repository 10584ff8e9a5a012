"""An encoder that is ready for use: on its device, in its precision, with its way of reading and framing images."""

import hashlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from importlib.metadata import version

import torch
from torch import Tensor

from ssltk.contracts.context import Context
from ssltk.contracts.encoder import Encoder
from ssltk.contracts.synthetic import synthetic_batch
from ssltk.data.bands import RGB, Bands
from ssltk.data.records import Record
from ssltk.data.unreadable import Skipped, readable
from ssltk.encoders.frozen_stages import carries_on, last_equal_stage, run_after
from ssltk.encoders.fusion import fused
from ssltk.encoders.layer_shapes import checked_layers
from ssltk.hardware.devices import to_channels_last
from ssltk.hardware.precision import DTYPES, autocast, without_tf32
from ssltk.inference.framing import Framed, Framing

PIXELS_A_THREAD, PIXELS_ON_A_GPU, MOST_AT_ONCE = 2 * 224**2, 256 * 224**2, 2048
"""On a CPU a larger batch outgrows the memory that the allocator keeps, and pays to fault it in each time."""
MOST_ROUNDING = 0.1
"""Of the distance between two images' features. A precision that rounds by more is not used."""


class Model:
    """`encoder` is in eval mode, and keeps its weights from here on. `precision` is a key of `DTYPES`."""

    def __init__(
        self,
        encoder: Encoder,
        bands: Bands = RGB,
        device: torch.device | None = None,
        precision: str = "fp32",
        framing: Framing | None = None,
    ) -> None:
        self.device = device or next(encoder.parameters()).device
        self.encoder, self.bands, self.framing = encoder.to(self.device), bands, framing or Framing.of(encoder)
        to_channels_last(encoder)
        self.channels: int = getattr(encoder, "channels", bands.count)
        self._wanted = precision
        at_once = PIXELS_A_THREAD * torch.get_num_threads() if self.device.type == "cpu" else PIXELS_ON_A_GPU
        self.batch_size = min(max(at_once // (self.framing.height * self.framing.width), 1), MOST_AT_ONCE)
        """It is halved whenever the device's memory runs out."""

    def in_frame(self, framing: Framing) -> "Model":
        return Model(self.encoder, self.bands, self.device, self._wanted, framing)

    def frame(self, records: Iterable[Record], skipped: Skipped) -> Iterator[Framed]:
        """The readable ones. Beside a GPU they are decoded ahead of the model, and on a CPU in turns with it."""
        threads, ahead = torch.get_num_threads(), self.device.type != "cpu"
        images = readable(records, lambda record: self.framing.read(record, self.bands), skipped, threads, ahead)
        return (image for _, image in images)

    def __call__(self, pixels: Tensor, exactly: bool = False) -> dict[str, Tensor]:
        """The layers for pixels from 0 to 1 that are on its device. `exactly` computes in float32."""
        with self._computing(exactly) as encoder:
            return encoder(pixels)

    def shared_stage(self, other: "Model") -> str | None:
        """The last stage whose output it could take from the other, and give to `after`."""
        stage = last_equal_stage(self.encoder, other.encoder)
        if stage is None or stage not in other.example or self.precision != other.precision:
            return None
        with without_tf32(), autocast(self.device, torch.float32):
            return stage if carries_on(self.encoder, stage, self.example | {stage: other.example[stage]}) else None

    def after(self, stage: str, output: Tensor, exactly: bool = False) -> Tensor:
        """The features, from that stage's output."""
        with self._computing(exactly) as encoder:
            return run_after(encoder, stage, output)

    @property
    def precision(self) -> str:
        """The one that is really used."""
        return self._fastest[1]

    @cached_property
    def example(self) -> dict[str, Tensor]:
        """The layers for two made-up images, in float32."""
        with without_tf32(), autocast(self.device, torch.float32):
            return checked_layers(self.encoder, self._example_pixels)

    @property
    def context(self) -> Context:
        size, layers = self.encoder.size, {name: tuple(layer.shape[1:]) for name, layer in self.example.items()}
        return Context(size=size, views={"x1": size}, layers=layers, channels=self.channels, device=self.device)

    @cached_property
    def identity(self) -> bytes:
        """A digest of the weights, of how images are read, and of how it computes."""
        facts = version("ssltk"), self.framing, self.bands.as_json(), self.precision, self.device.type
        digest = hashlib.sha256(ascii(facts).encode())
        for tensor in (*self.encoder.parameters(), *self.encoder.buffers()):
            digest.update(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
        return digest.digest()

    @contextmanager
    def _computing(self, exactly: bool) -> Iterator[Encoder]:
        encoder, precision = (self.encoder, "fp32") if exactly else self._fastest
        with torch.no_grad(), without_tf32(), autocast(self.device, DTYPES[precision]):
            yield encoder

    @cached_property
    def _example_pixels(self) -> Tensor:
        height, width = self.framing.height, self.framing.width
        pixels = synthetic_batch(2, max(height, width), 0, channels=self.channels).pixels[..., :height, :width]
        return (pixels / 255).to(self.device)

    @cached_property
    @torch.no_grad()
    def _fastest(self) -> tuple[Encoder, str]:
        """An untrained or collapsed encoder gives all images so nearly the same features that bf16 would blur them."""
        expected, pixels = self.example["features"].float(), self._example_pixels
        with without_tf32():
            if self._wanted != "fp32":
                fast = fused(self.encoder, pixels, DTYPES[self._wanted])
                with autocast(self.device, DTYPES[self._wanted]):
                    rounding = (fast(pixels)["features"].float() - expected).norm(dim=1).max()
                if rounding <= MOST_ROUNDING * (expected[0] - expected[1]).norm():
                    return fast, self._wanted
            return fused(self.encoder, pixels), "fp32"
