"""What the tests of the losses share."""

import torch


def assert_same(ours, theirs, inputs):
    """Two losses agree, and so do their gradients."""
    ours = getattr(ours, "loss", ours)
    torch.testing.assert_close(ours, theirs.reshape(()), atol=1e-5, rtol=1e-6)
    gradients = (torch.autograd.grad(loss, list(inputs), retain_graph=True) for loss in (ours, theirs))
    torch.testing.assert_close(*gradients, atol=1e-5, rtol=0)
