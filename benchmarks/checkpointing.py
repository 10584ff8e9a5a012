"""The memory and time of a ViT-S's forward and backward pass: plain, with checkpointing, and with patches dropped."""

import argparse
import time

import torch
from torch.profiler import ProfilerActivity, profile

import ssltk
from measuring import table, use_cores
from ssltk.encoders.adapter import TimmEncoder


def build(checkpointing: bool) -> TimmEncoder:
    torch.manual_seed(0)
    return TimmEncoder(ssltk.Context(size=224), model="vit_small_patch16_224", checkpointing=checkpointing)


def step(encoder: TimmEncoder, pixels: torch.Tensor, keep: int | None = None) -> None:
    """Every layer is held until the end, as in a training step."""
    mask = torch.rand(len(pixels), 196).argsort(1) >= (keep or 0)
    layers = encoder.forward_masked(pixels, mask, keep) if keep else encoder(pixels)
    layers["features"].sin().mean().backward()


def measure(checkpointing: bool, keep: int | None, pixels: torch.Tensor) -> list[str]:
    encoder = build(checkpointing)
    step(encoder, pixels, keep)  # This allocates the gradients, which are no activations.
    started = time.process_time()
    step(encoder, pixels, keep)
    seconds = time.process_time() - started
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as trace:
        step(encoder, pixels, keep)
    events = sorted(trace.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    changes = torch.tensor([event.nbytes() for event in events if event.name() == "[memory]"])
    return [f"{changes.cumsum(0).max() / 1e6:.0f}", f"{seconds:.1f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, default=16)
    pixels = torch.rand(parser.parse_args().batch, 3, 224, 224)
    use_cores(1)
    cases = {"plain": (False, None), "checkpointing": (True, None), "75% of the patches dropped": (False, 49)}
    rows = [[name, *measure(*case, pixels)] for name, case in cases.items()]
    print(table(["step", "peak activations, MB", "CPU seconds"], rows))


if __name__ == "__main__":
    main()
