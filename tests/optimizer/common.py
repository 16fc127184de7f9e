"""The probe model's optimizer and its reference, with the same settings."""

import torch

from muon_dist import Muon
from muon_dist.selftest import probe as probes
from tests.reference import JORDAN, Reference, assert_identical

CPU = torch.device("cpu")
OPTIONS = {"lr": 0.02, "ns_coefficients": JORDAN, "ns_dtype": torch.float32}
STEPS = 3


def maker(**options):
    return lambda probe, model: Muon(probe.groups(), model=model, **{**OPTIONS, **options})


def reference(steps=range(STEPS), shapes=probes.SHAPES, without=(), **options):
    weights = {name: probes.initial(name, shape) for name, (shape, _) in shapes.items()}
    keys = {name: keys for name, (_, keys) in shapes.items()}
    expected = Reference(weights, keys, **{**OPTIONS, **options})
    for step in steps:
        names = [name for name in shapes if name not in without]
        expected.step({name: probes.gradient(name, shapes[name][0], step) for name in names})
    return expected


def trained(job, steps=range(STEPS)):
    for step in steps:
        job.train(step)
    return job.weights()


def assert_right_everywhere(by_rank, expected=None):
    (expected or reference()).assert_matches(by_rank[0])
    for weights in by_rank[1:]:
        assert_identical(weights, by_rank[0])


def snapshot(optimizer):
    """Copies of this rank's weights and state."""
    tensors = [tensor for group in optimizer.param_groups for tensor in group["params"]]
    tensors += [value for state in optimizer.state.values() for value in state.values()]
    return [getattr(t, "_local_tensor", t).detach().clone() for t in tensors]
