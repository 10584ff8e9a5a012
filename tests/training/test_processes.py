"""Whole runs in two real processes. test_conformance.py compares each head's and constraint's gradients."""

import json
import os
import signal
import time
from datetime import timedelta
from functools import partial
from itertools import islice
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from accelerate import debug_launcher
from collection import PRELAX, metrics_of, numbers_in, same_weights, write_numbered_shards
from safetensors.torch import load_file

from ssltk import UserError
from ssltk.data.sources import open_source
from ssltk.data.streamed import StreamedFeed
from ssltk.data.unreadable import Skipped
from ssltk.errors import Interrupted
from ssltk.hardware import distributed
from ssltk.hardware.devices import moved
from ssltk.testing.processes import in_two_processes
from ssltk.training.accelerator import accelerating
from ssltk.training.trainer import Trainer

NO_BATCH_NORM = [
    "encoder.model=test_convnext",
    "views.size=32",
    "optimizer={name = 'momentum', lr = 0.01}",
]


def test_two_processes_train_the_weights_of_one_and_score_each_image_once(train):
    options = [
        *NO_BATCH_NORM,
        *PRELAX,
        "data.balance_domains=true",
        "constraints.mutual_information.at_least=1",
        "evaluation.every=2",
    ]
    main, other = in_two_processes(partial(train, *options, "output=two"))
    train(*options)
    assert other == {}
    assert (main["knn"]["settings"]["train_images"], main["knn"]["settings"]["val_images"]) == (96, 36)
    one, two, start = (
        load_file(f"{folder}/model.safetensors") for folder in ("run/encoder", "two/encoder", "run/start")
    )
    gap, moved = (torch.cat([(one[name] - x[name]).flatten() for name in one]).norm() for x in (two, start))
    assert gap < 0.01 * moved
    assert [x["loss"] for x in metrics_of("two")] == pytest.approx([x["loss"] for x in metrics_of("run")], rel=1e-3)


def test_one_shard_serves_two_processes_with_two_workers_each():
    def one_pass():
        feed = StreamedFeed(open_source("s"), 4, False, 0, Skipped(), workers=2, shuffle=5)
        return [number for batch in islice(feed.batches(8, 0), 6) for number in numbers_in(batch)]

    write_numbered_shards("s", [48])
    first, second = in_two_processes(one_pass)
    assert sorted(first + second) == list(range(48))


def test_a_signal_to_one_process_stops_both_and_the_stream_resumes(train):
    def interrupted():
        step = Trainer.step

        def signalling(trainer, batch):
            if trainer.done == 2 and os.environ["RANK"] == "1":
                signal.raise_signal(signal.SIGTERM)
            return step(trainer, batch)

        Trainer.step = signalling
        with pytest.raises(Interrupted):
            train(*options)

    options = ["train.steps=8", "data.cache=false"]
    in_two_processes(interrupted)
    assert json.loads(Path("run/checkpoints/step-000000003/counters.json").read_text())["step"] == 3
    in_two_processes(partial(train, *options))
    in_two_processes(partial(train, *options, "output=unbroken"))
    assert same_weights("run", "unbroken")


def test_both_processes_hear_of_a_mistake_that_only_the_main_one_meets(train):
    def refused():
        with pytest.raises(UserError) as error:
            train("output=file/run")
        return str(error.value)

    Path("file").touch()
    assert in_two_processes(refused) == ["cannot write to file/run: Not a directory."] * 2


def test_cpu_processes_that_accelerate_itself_joins_have_one_main_process(monkeypatch):
    def join():
        with accelerating("fp32") as (accelerator, _):
            facts = accelerator.num_processes, accelerator.is_main_process, os.environ["LOCAL_WORLD_SIZE"]
            Path(f"rank-{accelerator.process_index}").write_text(repr(facts))

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    debug_launcher(join)
    assert [Path(f"rank-{rank}").read_text() for rank in (0, 1)] == ["(2, True, '2')", "(2, False, '2')"]


def test_the_others_wait_for_the_main_process_beyond_the_usual_timeout():
    def slowly():
        torch.distributed.barrier()
        torch.distributed.distributed_c10d._set_pg_timeout(timedelta(seconds=0.05))
        return distributed.on_main(lambda: time.sleep(0.3) or "counted")

    assert in_two_processes(slowly) == ["counted"] * 2


@pytest.mark.parametrize(("device", "waits"), [("cuda", False), ("mps", True)])
def test_only_a_copy_to_cuda_is_not_waited_for(device, waits):
    tensor = Mock()
    moved(tensor, torch.device(device))
    assert tensor.to.call_args.kwargs == {"non_blocking": not waits}
