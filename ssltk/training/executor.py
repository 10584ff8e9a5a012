"""Run the step's device part in the fastest way that works: replayed, compiled, plainly or in micro-batches."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import nn

from ssltk import console
from ssltk.contracts.views import on_device
from ssltk.errors import OptionError, UserError
from ssltk.hardware import distributed
from ssltk.recipe import settings
from ssltk.training import memory
from ssltk.training.assembly import Method
from ssltk.training.compilation import FirstSteps, compiled, repays
from ssltk.training.replay import RecordingFailed, Replay, Result
from ssltk.training.resolution import share_at


class Executor:
    """Each resolution has a way of its own. A step in micro-batches fills the device, and is launched plainly."""

    def __init__(
        self,
        method: Method,
        model: nn.Module,
        train: settings.Train,
        steps: int,
        compile: bool | None,
        replay: Replay | None,
        micro_batches: Mapping[float, int],
    ) -> None:
        self.method, self.model, self.settings, self.steps = method, model, train, steps
        self.device = next(model.parameters()).device
        self.compile, self.replay, self.micro_batches = compile, replay, dict(micro_batches)
        self.images, self._half_updated = 1, False
        self._begin(method.resolution[0])

    @property
    def micro_batch(self) -> int | None:
        return self.micro_batches.get(self.share)

    @property
    def replayed(self) -> bool:
        return self.replay is not None and self.micro_batch is None

    @contextmanager
    def stepping(self, step: int, images: int) -> Iterator[None]:
        self.images = images
        if (share := share_at(self.method.resolution, step, self.steps)) != self.share:
            self._begin(share)
        elif self._first_steps and self._first_steps.complete:
            self._consider_compiling(self._first_steps.seconds_to_shorten(self.replayed), step)
        with self._first_steps.timing() if self._first_steps else nullcontext():
            yield

    def attempt(self, function: Callable[[Any], Result], inputs: Any, zero_grad: Callable[[], None]) -> Result | None:
        """None means that the weights are as they were, and that the next attempt will take another way."""
        try:
            if self.replay and self.replayed:
                return self.replay(function, inputs)
            zero_grad()
            return function(on_device(inputs, self.device))
        except RecordingFailed as error:
            self._give_up("replay", "recorded", error.__cause__ or error)
            self.replay, self._half_updated = None, False
        except torch.OutOfMemoryError:
            if not self._split_further():
                raise
        except Exception as error:  # A compiler fails in many ways. Any other fault comes again without it.
            if not self.compiled or self._half_updated or isinstance(error, UserError):
                raise
            self._give_up("compile", "compiled", error)
            self.compile = False
            self._begin(self.share)
        zero_grad()
        memory.free_memory(self.device)
        return None

    @contextmanager
    def changing_weights(self) -> Iterator[None]:
        """A step that fails in here cannot be attempted again."""
        self._half_updated = True
        yield
        self._half_updated = False

    def release(self) -> None:
        self.replay = None
        if self.device.type == "cuda":
            torch.cuda.empty_cache()

    def _begin(self, share: float) -> None:
        self.share = share
        self._first_steps = FirstSteps() if self.compile is None and not self.micro_batch else None
        self._set_compiled(bool(self.compile) and not self.micro_batch)

    def _set_compiled(self, on: bool) -> None:
        self.compiled = on
        self.forward: Callable[..., Any] = compiled(self.model) if on else self.model
        # A CPU's views skip the images that an augmentation leaves alone, which compiled code cannot.
        self.render = compiled(self.method.render) if on and self.device.type != "cpu" else self.method.render
        if self.replay:
            self.replay.forget()

    def _consider_compiling(self, seconds: float, step: int) -> None:
        self._first_steps = None
        seconds = distributed.average(torch.tensor(seconds, device=self.device)).item()
        left = sum(share_at(self.method.resolution, x, self.steps) == self.share for x in range(step, self.steps))
        if repays(seconds * left, "cuda", self.method.context.size):
            console.say("compiling", f"{left:,} more steps of {1000 * seconds:.0f} ms will repay it")
            self._set_compiled(True)

    def _split_further(self) -> bool:
        """Memory that was free for the trial may have gone to another program since."""
        sizes = [x for x in memory.smaller_sizes(self.images) if self.micro_batch is None or x < self.micro_batch]
        if self.settings.micro_batch != "auto" or self._half_updated or distributed.processes() > 1 or not sizes:
            return False
        self.micro_batches[self.share] = sizes[0]
        memory.announce(self.method, self.share, sizes[0], self.images)
        self._begin(self.share)
        return True

    def _give_up(self, option: str, verb: str, error: BaseException) -> None:
        reason = str(error).strip().partition("\n")[0][:200]
        if not isinstance(error, RecordingFailed):
            reason = f"{type(error).__name__}: {reason}"
        problem = f"the step cannot be {verb} ({reason})"
        if getattr(self.settings, option) is True and not isinstance(error, torch.OutOfMemoryError):
            raise OptionError(f"train.{option}", f'{problem}. Set it to "auto" or false.') from error
        console.say("note", f"{problem}, so training goes on without that")
