import itertools
import re

import torch
from torch import nn

from muon_dist.routing import route_model


def module(kind="Module", **members):
    """A module of a class called `kind`, where a tuple stands for a bare parameter's shape."""
    made = type(kind, (nn.Module,), {})()
    for name, member in members.items():
        is_shape = isinstance(member, tuple)
        setattr(made, name, nn.Parameter(torch.empty(member)) if is_shape else member)
    return made


def mlp(*widths):
    layers = [m for a, b in itertools.pairwise(widths) for m in (nn.Linear(a, b), nn.SiLU())]
    return nn.Sequential(*layers[:-1])


def routes(model):
    return {route.name: route for route in route_model(model).values()}


def on_muon(model):
    return {name.removesuffix(".weight") for name, r in routes(model).items() if r.use_muon}


def check(model, adamw, splits=None):
    """Muon has every linear, convolution and expert weight but those that `adamw` finds."""
    found, splits = routes(model), splits or {}
    assert list(found) == [name for name, _ in model.named_parameters()]
    for pattern in [*adamw.split(), *splits]:
        assert any(re.search(pattern, name) for name in found), pattern
    for name, p in model.named_parameters():
        route = found[name]
        expected = p.ndim > 1 and not any(re.search(pattern, name) for pattern in adamw.split())
        assert route.use_muon == expected, route
        if expected:
            assert route.split == next((n for k, n in splits.items() if re.search(k, name)), 1), (
                route
            )
        if expected or p.ndim == 1:
            assert route.decay == expected, route
    return found
