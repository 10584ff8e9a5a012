"""One optimiser step, in two parts. The host draws and schedules. The device does the rest, and is never waited for.

Randomness and rates are functions of the seed and the step.
"""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any, NamedTuple

import torch
from accelerate import Accelerator
from torch import Tensor

from ssltk import patches
from ssltk.contracts.batch import Batch, View
from ssltk.contracts.step import Step
from ssltk.contracts.views import Draws
from ssltk.layers import keeping_modes, spread
from ssltk.recipe.resolved import Recipe
from ssltk.seeds import derive
from ssltk.training import optimizers
from ssltk.training.assembly import Method
from ssltk.training.executor import Executor
from ssltk.training.micro_batches import in_micro_batches
from ssltk.training.objective import Outcome
from ssltk.training.replay import Replay, Witness
from ssltk.training.resolution import reduced
from ssltk.training.schedule import Plateau, Schedule
from ssltk.training.snapshot import Snapshot, global_generators
from ssltk.training.stopwatch import Stopwatch


class Inputs(NamedTuple):
    """Everything that differs from one step to the next, as tensors."""

    pixels: Tensor
    labels: Tensor
    domains: Tensor
    indices: Tensor | None
    draws: Draws
    progress: Tensor
    rates: Tensor


class Result(NamedTuple):
    inputs: Inputs
    views: dict[str, View]
    outcome: Outcome


class Trainer:
    def __init__(
        self,
        method: Method,
        recipe: Recipe,
        accelerator: Accelerator,
        steps: int,
        *,
        compile: bool | None = False,
        replay: bool = False,
        micro_batches: Mapping[float, int] | None = None,
    ) -> None:
        """`compile` and `micro_batches` are as `should_compile` and `choose_micro_batches` give them."""
        self._method, self.views, self.objective = method, method.views, method.objective
        self.accelerator, self.device, several = accelerator, accelerator.device, accelerator.num_processes > 1
        self.settings, self.clip_norm, self.steps, self.done = recipe.train, recipe.optimizer.clip_norm, steps, 0
        if several and self.device.type == "cuda" and recipe.train.sync_batch_norm:
            with keeping_modes(self.objective):
                patches.synchronise_batch_norm(self.objective)
        # A replay reads a new seed only from the GPU's global generator.
        own_generator = several or self.device.type != "cuda"
        self.objective.generator = torch.Generator(self.device) if own_generator else global_generators(self.device)[-1]
        optimizer = optimizers.build_optimizer(self.objective, recipe.optimizer_name, recipe.optimizer)
        pretrained = self.objective.encoder.pretrained
        self.schedule = Schedule(recipe.schedule_name, recipe.schedule, recipe.optimizer.lr, steps, pretrained)
        self.stopwatch = Stopwatch(self.device) if recipe.train.profile else None
        if self.stopwatch:
            self.objective.timed = self.stopwatch
        if several:
            patches.broadcast_only_saved_buffers(self.objective)
        self.model = accelerator.prepare_model(self.objective, evaluation_mode=not several)  # Which leaves out DDP.
        self.optimizer = accelerator.prepare(optimizer)

        self.updates_inside = not replay or optimizers.make_recordable(optimizer, self.device)
        self._has_updated = False
        witness = Witness(self._snapshot, self._evidence, self.objective.dtype)
        replayer = Replay(self.device, self.optimizer.zero_grad, witness) if replay else None
        self.executor = Executor(method, self.model, recipe.train, steps, compile, replayer, micro_batches or {})

    def step(self, batch: Batch) -> dict[str, Tensor]:
        """Train on one batch, and return what there is to log, which the next step may overwrite."""
        with self.executor.stepping(self.done, len(batch)):
            result = None
            while result is None:
                with self.objective.timed("views"):
                    inputs = self.host_part(batch)
                result = self.executor.attempt(self.device_part, inputs, self.optimizer.zero_grad)
            if not self.updates_inside:
                self._update(result)
        # fp16 skips updates until its scale is low enough, and a recording needs the state that the first one makes.
        self._has_updated |= not self.optimizer.step_was_skipped
        if not self._has_updated and self.executor.replay:
            self.executor.replay.forget()
        self.done += 1
        return result.outcome.readings

    def host_part(self, batch: Batch) -> Inputs:
        seed = self.settings.seed
        assert self.objective.generator is not None
        seed_globally(derive(seed, "step", self.done, self.accelerator.process_index), self.device)
        self.objective.generator.manual_seed(derive(seed, "shared", self.done))  # Last, as it may be the global one.
        draws = self._method.draw(batch, torch.Generator().manual_seed(derive(seed, "views", self.done)), self.device)
        self.lr = self.schedule.apply(self.optimizer, self.done)
        rates = torch.tensor([group["lr"] for group in self.optimizer.param_groups])
        progress = torch.tensor(self.done / self.steps)
        return Inputs(batch.pixels, batch.labels, batch.domains, batch.indices, draws, progress, rates)

    def device_part(self, inputs: Inputs) -> Result:
        """The same function whether it is called, compiled or recorded."""
        executor = self.executor
        with self.objective.timed("views"):
            views = reduced(executor.render(inputs.pixels, inputs.draws), executor.share)
        with in_micro_batches(self.objective, executor.micro_batch, len(inputs.labels)):
            outcome = executor.forward(views, inputs.labels, inputs.domains, inputs.progress, inputs.indices)
        if self.stopwatch:
            self.stopwatch.follow_backward(outcome.loss)
        with self.objective.timed("other"):
            self.accelerator.backward(outcome.loss)
        for term in self.objective.terms:
            term.unweight_gradients(inputs.progress)
        features = [value for key, value in outcome.cache.items() if key.startswith("layer:features")]
        if features:
            outcome.readings["spread"] = spread(features[0])
        result = Result(inputs, views | outcome.added_views, outcome._replace(loss=outcome.loss.detach()))
        if self.updates_inside:
            if executor.replay:  # A recording would keep a Python number for ever.
                for group, rate in zip(self.optimizer.param_groups, inputs.rates, strict=True):
                    group["lr"] = rate
            self._update(result)
        return result

    def _update(self, result: Result) -> None:
        inputs, views, outcome = result
        scaler = self.accelerator.scaler
        with self.executor.changing_weights():
            with self.objective.timed("optimiser"):
                self.accelerator.unscale_gradients()
                if self.clip_norm:
                    torch.nn.utils.clip_grad_norm_(self.objective.parameters(), self.clip_norm)
                if scaler and torch.cuda.is_current_stream_capturing():
                    optimizers.step_unless_overflowed(self.optimizer.optimizer)
                    scaler.update()
                else:
                    self.optimizer.step()
            cache = dict(outcome.cache)  # What after_step adds to it must not be there after the next replay.
            step = Step(self.objective, views, inputs.labels, inputs.domains, inputs.progress, inputs.indices, cache)
            self.objective.after_step(step, outcome.measures)

    def _snapshot(self) -> Snapshot:
        updating = self.optimizer.optimizer if self.updates_inside else None
        return Snapshot(self.device, self.views, self.objective, updating, self.accelerator.scaler)

    def _evidence(self, result: Result) -> dict[str, Tensor]:
        """The loss comes first, but another batch may well have the same one, and not the same features."""
        norms = torch.stack([x.grad.norm() for x in self.objective.parameters() if x.grad is not None])
        gradient = {"gradient": norms.where(norms.isfinite().all(), 0)}
        return result.outcome.readings | result.outcome.cache | gradient | dict(self.objective.named_buffers())

    def state_dict(self) -> dict[str, Any]:
        state = {"step": self.done, "plateau": asdict(self.schedule.plateau), "model": self.objective.state_dict()}
        state["optimizer"] = optimizers.portable_state(self.optimizer)
        if self.accelerator.scaler:
            state["scaler"] = self.accelerator.scaler.state_dict()
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """The state may come from another device or precision, or from a recipe with other fixed weights."""
        self.done, self.schedule.plateau = state["step"], Plateau(**state["plateau"])
        self.objective.load_state_dict(state["model"])
        for term in self.objective.terms:
            term.weight.reset_if_fixed()
        optimizers.load_state(self.optimizer, state["optimizer"])
        if self.accelerator.scaler and "scaler" in state:
            self.accelerator.scaler.load_state_dict(state["scaler"])

    def release(self) -> None:
        """Free the recording and the gradients."""
        self.optimizer.zero_grad()
        self.executor.release()

    @contextmanager
    def inspecting(self, batches: Iterable[Batch]) -> Iterator[Iterator[Step]]:
        """Steps that change nothing: no gradients, and no update of BatchNorm's statistics. Each call draws alike."""
        assert self.objective.generator is not None
        self.objective.generator.manual_seed(0)
        generator, progress = torch.Generator().manual_seed(0), torch.ones((), device=self.device)
        there = (batch.to(self.device) for batch in batches)
        split = in_micro_batches(self.objective, self.executor.micro_batches.get(1.0), self.executor.images)
        with keeping_modes(self.objective), torch.no_grad(), split:
            self.objective.eval()
            yield (Step(self.objective, self.views(x, generator), x.labels, x.domains, progress) for x in there)


def seed_globally(seed: int, device: torch.device) -> None:
    """For dropout, and for whatever a plugin draws."""
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)
