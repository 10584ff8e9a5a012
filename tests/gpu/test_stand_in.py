"""The stand-in refuses what CUDA refuses, allows what it allows, and leaves no trace."""

import copy

import numpy as np
import pytest
import torch

from ssltk.testing import stand_in_gpu


def captured(function):
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = function()
    return graph, result


def keeping_an_old_loss(there, here):
    weight = there.clone().requires_grad_()
    old = weight.sum()
    old.backward()
    captured(lambda: (2 * weight).sum().backward())


REFUSED = {
    "a sum of two devices": (lambda there, here: there + here, "same device"),
    "a product": (lambda there, here: there @ here, "same device"),
    "a module left behind": (lambda there, here: torch.nn.Linear(3, 3)(there), "same device"),
    "a stack of scalars": (lambda there, here: torch.stack([there.sum(), here.sum()]), "same device"),
    "writing to the host": (lambda there, here: here.sum().add_(there.sum()), "same device"),
    "selecting by host indices": (lambda there, here: there.index_select(0, torch.arange(2)), "same device"),
    "indexing the host": (lambda there, here: here[there[0].long()], "indices should be"),
    "numpy": (lambda there, here: there.numpy(), "numpy"),
    "asarray": (lambda there, here: np.asarray(there), "numpy"),
    "integers in a product": (lambda there, here: there.long() @ there.long(), "not implemented"),
    "the host's generator": (lambda *_: torch.rand(2, device="cuda", generator=torch.Generator()), "generator"),
    "the card's generator": (lambda *_: torch.rand(2, generator=torch.Generator("cuda")), "generator"),
    "too much memory": (lambda *_: torch.empty(10**6, device="cuda"), "out of memory"),
    "capturing item": (lambda there, here: captured(there.sum().item), "capturing"),
    "capturing an upload": (lambda there, here: captured(lambda: here.to("cuda", non_blocking=True)), "pinned"),
    "capturing new_tensor": (lambda there, here: captured(lambda: there.new_tensor([1.0])), "pinned"),
    "capturing a list index": (lambda there, here: captured(lambda: there[[0, 1]]), "pinned"),
    "capturing a mask": (lambda there, here: captured(lambda: there[there > 0]), "mask"),
    "capturing an inverse": (lambda there, here: captured(there.inverse), "capturing"),
    "capturing beside an old loss": (keeping_an_old_loss, "legacy stream"),
}
ALLOWED = {
    "a host scalar": lambda there, here: there * here.max(),
    "host indices": lambda there, here: there[torch.arange(3)],
    "there and back": lambda there, here: torch.from_numpy(there.cpu().numpy()).cuda(),
    "a copied module": lambda there, here: copy.deepcopy(torch.nn.PReLU().cuda())(there),
    "a capture": lambda there, here: captured(lambda: torch.where(there > 0, 1.0, there))[1],
}


@pytest.mark.parametrize(("fault", "message"), REFUSED.values(), ids=REFUSED)
def test_it_refuses(fault, message):
    with stand_in_gpu(memory=1e6), pytest.raises((RuntimeError, TypeError), match=message):
        fault(torch.eye(3, device="cuda"), torch.eye(3))


@pytest.mark.parametrize("use", ALLOWED.values(), ids=ALLOWED)
def test_it_allows(card, use):
    result = use(torch.eye(3, device="cuda"), torch.eye(3))
    assert result.is_cuda and result.tolist() == torch.eye(3).tolist()


def test_a_capture_runs_nothing_and_a_replay_keeps_pythons_numbers(card):
    total, addend, factor = torch.zeros((), device="cuda"), torch.ones((), device="cuda"), 2
    graph, _ = captured(lambda: total.add_(addend * factor))
    assert total.item() == 0
    factor = 100
    addend.fill_(3)
    graph.replay()
    assert total.item() == 6


def test_it_counts_live_bytes_and_then_leaves_torch_as_it_was():
    with stand_in_gpu() as card:
        kept = torch.zeros(100, device="cuda") + 1
        assert (card.used, card.peak) == (400, 800)
    assert not torch.cuda.is_available() and kept.is_cpu and (kept + torch.ones(100)).numpy().sum() == 200
