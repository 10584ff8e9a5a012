"""One optimiser step. Its randomness and rates are functions of the seed and the step. It never waits for a GPU."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from accelerate import Accelerator
from torch import Tensor

from ssltk import distributed
from ssltk.contracts.batch import Batch
from ssltk.contracts.step import Step
from ssltk.layers import spread
from ssltk.recipe.resolved import Recipe
from ssltk.seeds import derive
from ssltk.training.assembly import Method
from ssltk.training.optimizer import Schedule, build_optimizer
from ssltk.training.placement import synchronise_batch_norm
from ssltk.training.resolution import reduced, share_at
from ssltk.training.stopwatch import Stopwatch


class Trainer:
    def __init__(self, method: Method, recipe: Recipe, accelerator: Accelerator, steps: int, compiled: bool) -> None:
        self.views, self.objective, self.accelerator = method.views, method.objective, accelerator
        self.seed, self.clip_norm, self.steps, self.done = recipe.train.seed, recipe.optimizer.clip_norm, steps, 0
        self.resolution = method.resolution
        self.objective.generator = torch.Generator(accelerator.device)
        if accelerator.num_processes > 1 and accelerator.device.type == "cuda":
            synchronise_batch_norm(self.objective)
        optimizer = build_optimizer(self.objective, recipe.optimizer_name, recipe.optimizer)
        pretrained = self.objective.encoder.pretrained
        self.schedule = Schedule(recipe.schedule_name, recipe.schedule, recipe.optimizer.lr, steps, pretrained)
        self.stopwatch = Stopwatch(accelerator.device) if recipe.train.profile else None
        if self.stopwatch:
            self.objective.timed = self.stopwatch
        # A small model's kernels take a GPU less time than launching them does, and a CUDA graph launches all at once.
        self.graphed = compiled and accelerator.device.type == "cuda" and accelerator.num_processes == 1
        if compiled:
            self.objective.compile(dynamic=False, mode="reduce-overhead" if self.graphed else None)
        self.model, self.optimizer = accelerator.prepare(self.objective, optimizer)

    def step(self, batch: Batch) -> dict[str, Tensor]:
        """Train on one batch, and return what there is to log, which the next step may overwrite."""
        device, timed = self.accelerator.device, self.objective.timed
        _seed_globally(derive(self.seed, "step", self.done, self.accelerator.process_index), device)
        self.objective.generator.manual_seed(derive(self.seed, "shared", self.done))
        with timed("views"):
            batch = batch.to(device)
            views = self.views(batch, torch.Generator().manual_seed(derive(self.seed, "views", self.done)))
            views = reduced(views, share_at(self.resolution, self.done, self.steps))
        progress = torch.tensor(self.done / self.steps)
        progress_there = progress.to(device, non_blocking=True)
        if self.graphed:
            torch.compiler.cudagraph_mark_step_begin()
        outcome = self.model(views, batch.labels, batch.domains, progress_there, batch.indices)
        if self.stopwatch:
            self.stopwatch.follow_backward(outcome.loss)
        with timed("other"):
            self.accelerator.backward(outcome.loss)
        with timed("optimiser"):
            for term in self.objective.terms:
                term.unweight_gradients(progress_there)
            if self.clip_norm:
                self.accelerator.clip_grad_norm_(self.objective.parameters(), self.clip_norm)
            self.lr = self.schedule.apply(self.optimizer, self.done)
            self.optimizer.step()
            self.optimizer.zero_grad()
        # This progress stays on the CPU, where a momentum can be read from it at no cost.
        step = Step(
            self.objective,
            views | outcome.added_views,
            batch.labels,
            batch.domains,
            progress,
            batch.indices,
            outcome.cache,
        )
        self.objective.after_step(step, outcome.measures)
        self.done += 1
        embedding = next((value for key, value in outcome.cache.items() if key.startswith("layer:features")), None)
        return outcome.readings | ({} if embedding is None else {"spread": spread(embedding)})

    def validation_loss(self, batches: Iterable[Batch]) -> float:
        """The head's loss alone, since an adversary's is not meant to fall. Each call sees the same views."""
        with self.inspecting(batches) as steps:
            losses = [self.objective.terms[0](step).loss.sum() for step in steps]
        return distributed.average(torch.stack(losses).mean()).item()

    @contextmanager
    def inspecting(self, batches: Iterable[Batch]) -> Iterator[Iterator[Step]]:
        """Steps that change nothing: no gradients, and no update of BatchNorm's statistics."""
        device, generator = self.accelerator.device, torch.Generator().manual_seed(0)
        progress, moved = torch.ones((), device=device), (batch.to(device) for batch in batches)
        self.objective.eval()
        try:
            with torch.no_grad():
                wiring = self.objective
                yield (Step(wiring, self.views(x, generator), x.labels, x.domains, progress) for x in moved)
        finally:
            self.objective.train()


def _seed_globally(seed: int, device: torch.device) -> None:
    """For dropout, and for whatever a plugin draws."""
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)
