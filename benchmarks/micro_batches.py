"""Each head and constraint in four micro-batches, against the whole batch: gradients, activation memory and time."""

import argparse
import time
from collections.abc import Iterator
from functools import partial
from statistics import median

import torch
from torch.profiler import ProfilerActivity, profile

from measuring import table, use_cores
from ssltk import Context
from ssltk.contracts.synthetic import synthetic_batch
from ssltk.recipe.reader import MergedRecipe, find_recipe, read_recipe
from ssltk.recipe.resolved import Recipe
from ssltk.registry import Registry
from ssltk.testing.trial import CPU, NAMES, tiny_teacher
from ssltk.training.assembly import Method, assemble
from ssltk.training.micro_batches import in_micro_batches
from ssltk.training.rehearsal import rehearse

PARTS = 4


def methods(model: str, size: int, only: list[str]) -> Iterator[tuple[str, Method]]:
    """Each term has its default options. A head has its recipe's kind of views, and a constraint is added to BYOL."""
    registry, encoder = Registry(), {"name": "timm", "model": model}
    for kind in ("head", "constraint"):
        for name in registry.names(kind):
            if only and name not in only:
                continue
            views = read_recipe(find_recipe(name)).table["views"] if kind == "head" else {"rotated": True}
            views = {key: views[key] for key in views.keys() & {"name", "count", "rotated"}} | {"size": size}
            head, constraints = (name, {}) if kind == "head" else ("byol", {name: {}})
            table = {"views": views, "encoder": encoder, "head": {"name": head}, "constraints": constraints}
            method = assemble(Recipe(MergedRecipe(table), registry), Context(NAMES, load_encoder=tiny_teacher))
            method.place(CPU, torch.float32)
            rehearse(method, size, CPU)
            yield f"{kind} {name}", method


def both_passes(method: Method, inputs: tuple, size: int | None) -> None:
    """The gradients are added to those that exist, so that they do not count as activations."""
    torch.manual_seed(0)
    method.objective.zero_grad(set_to_none=False)
    with in_micro_batches(method.objective, size, len(inputs[1])):
        loss = method.objective(*inputs).loss
    loss.backward()


def gradient(method: Method) -> torch.Tensor:
    return torch.cat([x.grad.flatten() for x in method.objective.parameters() if x.grad is not None]).double()


def peak_bytes(job: partial) -> int:
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as trace:
        job()
    events = sorted(trace.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    return int(torch.tensor([event.nbytes() for event in events if event.name() == "[memory]"]).cumsum(0).max())


def seconds(job: partial) -> float:
    started = time.process_time()
    job()
    return time.process_time() - started


def compare(method: Method, images: int, rounds: int) -> list[str]:
    batch = synthetic_batch(images, method.context.size, 2, 3)
    inputs = method.views(batch, torch.Generator().manual_seed(0)), batch.labels, batch.domains, torch.tensor(0.5)
    whole, split = (partial(both_passes, method, inputs, size) for size in (None, images // PARTS))
    whole()
    most, expected = peak_bytes(whole), gradient(method)
    memory, gap = peak_bytes(split) / most, (gradient(method) - expected).norm() / expected.norm()
    slowing = median(seconds(split) / seconds(whole) for _ in range(rounds))
    return [f"{gap:.0e}", f"{most / 1e6:.0f}", f"{memory:.2f}", f"{slowing:.2f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help="names of terms; by default all")
    parser.add_argument("--model", default="vit_tiny_patch16_224")
    parser.add_argument("--size", type=int, default=96)
    parser.add_argument("--batch", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=2)
    arguments, rows = parser.parse_args(), []
    use_cores(1)
    for name, method in methods(arguments.model, arguments.size, arguments.only):
        rows.append([name, *compare(method, arguments.batch, arguments.rounds)])
        print(*rows[-1], flush=True)
    print(table(["term", "gradients' gap", "whole batch, MB", "share of the memory", "times the CPU seconds"], rows))


if __name__ == "__main__":
    main()
