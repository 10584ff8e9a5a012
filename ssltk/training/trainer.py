"""One optimiser step, in two parts. The host draws and schedules. The device does the rest, and is never waited for.

Randomness and rates are functions of the seed and the step.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any, NamedTuple

import torch
from accelerate import Accelerator
from torch import Tensor

from ssltk import console, patches
from ssltk.contracts.batch import Batch, View
from ssltk.contracts.step import Step
from ssltk.contracts.views import Draws, on_device
from ssltk.errors import OptionError, UserError
from ssltk.hardware import distributed
from ssltk.layers import keeping_modes, spread
from ssltk.recipe.resolved import Recipe
from ssltk.seeds import derive
from ssltk.training import optimizers
from ssltk.training.assembly import Method
from ssltk.training.compilation import compiled
from ssltk.training.objective import Outcome
from ssltk.training.replay import Recorder, RecordingFailed, Replay
from ssltk.training.resolution import reduced, share_at
from ssltk.training.schedule import Plateau, Schedule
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
        compile: bool = False,
        recorder: Recorder | None = None,
    ) -> None:
        self.views, self.objective, self.resolution = method.views, method.objective, method.resolution
        self.accelerator, self.device = accelerator, accelerator.device
        self.settings, self.clip_norm, self.steps, self.done = recipe.train, recipe.optimizer.clip_norm, steps, 0
        if accelerator.num_processes > 1 and self.device.type == "cuda":
            with keeping_modes(self.objective):
                patches.synchronise_batch_norm(self.objective)
        self.objective.generator = _shared_generator(self.device)
        optimizer = optimizers.build_optimizer(self.objective, recipe.optimizer_name, recipe.optimizer)
        pretrained = self.objective.encoder.pretrained
        self.schedule = Schedule(recipe.schedule_name, recipe.schedule, recipe.optimizer.lr, steps, pretrained)
        self.stopwatch = Stopwatch(self.device) if recipe.train.profile else None
        if self.stopwatch:
            self.objective.timed = self.stopwatch
        self.model, self.optimizer = accelerator.prepare(self.objective, optimizer)

        self.replay = Replay(recorder, self.device, self.optimizer.zero_grad) if recorder else None
        self.updates_inside = self.replay is None
        if self.replay and accelerator.scaler is None:  # fp16's scaler reads whether to skip the update.
            self.updates_inside = optimizers.make_recordable(optimizer, self.device)
        self.compiled = compile
        self._forward: Callable[..., Outcome] = compiled(self.model) if compile else self.model
        # A CPU's views skip the images that an augmentation leaves alone, which compiled code cannot.
        self._render: Callable[..., dict[str, View]] = method.render
        if compile and self.device.type != "cpu":
            self._render = compiled(method.render)
        self._method = method

    def step(self, batch: Batch) -> dict[str, Tensor]:
        """Train on one batch, and return what there is to log, which the next step may overwrite."""
        with self.objective.timed("views"):
            inputs = self.host_part(batch)
        result = self._on_device(inputs, share_at(self.resolution, self.done, self.steps))
        if not self.updates_inside:
            self._update(result)
        self.done += 1
        return result.outcome.readings

    def host_part(self, batch: Batch) -> Inputs:
        seed = self.settings.seed
        assert self.objective.generator is not None
        self.objective.generator.manual_seed(derive(seed, "shared", self.done))
        _seed_globally(derive(seed, "step", self.done, self.accelerator.process_index), self.device)
        draws = self._method.draw(batch, torch.Generator().manual_seed(derive(seed, "views", self.done)), self.device)
        self.lr = self.schedule.apply(self.optimizer, self.done)
        rates = torch.tensor([group["lr"] for group in self.optimizer.param_groups])
        progress = torch.tensor(self.done / self.steps)
        return Inputs(batch.pixels, batch.labels, batch.domains, batch.indices, draws, progress, rates)

    def device_part(self, inputs: Inputs, share: float) -> Result:
        """The same function whether it is called, compiled or recorded. `share` is that of the full resolution."""
        with self.objective.timed("views"):
            views = reduced(self._render(inputs.pixels, inputs.draws), share)
        outcome = self._forward(views, inputs.labels, inputs.domains, inputs.progress, inputs.indices)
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
            if self.replay:  # A recording would keep a Python number for ever.
                for group, rate in zip(self.optimizer.param_groups, inputs.rates, strict=True):
                    group["lr"] = rate
            self._update(result)
        return result

    def _update(self, result: Result) -> None:
        inputs, views, outcome = result
        with self.objective.timed("optimiser"):
            if self.clip_norm:
                self.accelerator.clip_grad_norm_(self.objective.parameters(), self.clip_norm)
            self.optimizer.step()
        cache = dict(outcome.cache)  # What after_step adds to it must not be there after the next replay.
        step = Step(self.objective, views, inputs.labels, inputs.domains, inputs.progress, inputs.indices, cache)
        self.objective.after_step(step, outcome.measures)

    def _on_device(self, inputs: Inputs, share: float) -> Result:
        """Run the device part in the fastest way that works."""
        while True:
            try:
                if self.replay:
                    return self.replay(self.device_part, inputs, share)
                self.optimizer.zero_grad()
                return self.device_part(on_device(inputs, self.device), share)
            except RecordingFailed as error:
                self._give_up("replay", "recorded", error.__cause__ or error)
                self.replay = None
                self.schedule.apply(self.optimizer, self.done)
            except Exception as error:  # A compiler fails in many ways. Any other fault comes again without it.
                if not self.compiled or isinstance(error, UserError):
                    raise
                self._give_up("compile", "compiled", error)
                self.compiled, self._forward, self._render = False, self.model, self._method.render

    def _give_up(self, option: str, verb: str, error: BaseException) -> None:
        first_line = str(error).strip().partition("\n")[0]
        problem = f"the step cannot be {verb} ({type(error).__name__}: {first_line[:200]})"
        if getattr(self.settings, option) is True:
            raise OptionError(f"train.{option}", f'{problem}. Set it to "auto" or false.') from error
        console.say("note", f"{problem}, so training goes on without that")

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
        self.replay = None
        self.optimizer.zero_grad()

    @contextmanager
    def inspecting(self, batches: Iterable[Batch]) -> Iterator[Iterator[Step]]:
        """Steps that change nothing: no gradients, and no update of BatchNorm's statistics. Each call draws alike."""
        assert self.objective.generator is not None
        self.objective.generator.manual_seed(0)
        generator, progress = torch.Generator().manual_seed(0), torch.ones((), device=self.device)
        there = (batch.to(self.device) for batch in batches)
        with keeping_modes(self.objective), torch.no_grad():
            self.objective.eval()
            yield (Step(self.objective, self.views(x, generator), x.labels, x.domains, progress) for x in there)


def _shared_generator(device: torch.device) -> torch.Generator:
    if device.type == "cuda" and distributed.processes() == 1:  # A replay reads the new seed of this one alone.
        return torch.cuda.default_generators[torch.cuda.current_device()]
    return torch.Generator(device)


def _seed_globally(seed: int, device: torch.device) -> None:
    """For dropout, and for whatever a plugin draws."""
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)
