"""Which parameter is which matrices, and which is AdamW's.

Only module types, names and unsharded shapes are read, never values or `requires_grad`, so every
rank under every engine reaches the same answer, and unfreezing a layer does not change it.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import Any

from torch import Tensor, nn

from muon_dist.layouts import full_shapes
from muon_dist.routing.matrices import orient, split_of
from muon_dist.routing.roles import Roles
from muon_dist.routing.tree import WRAPPED, Param, read_model

__all__ = ["Route", "param_groups", "route_by_shape", "route_model"]


@dataclass(frozen=True)
class Route:
    """One parameter's rule, and the matrices it holds should it get Muon."""

    name: str  # without any wrapper's part, so equal under every engine
    use_muon: bool
    decay: bool = True
    split: int | tuple[int, ...] = 1  # blocks along the outputs: a count or sizes
    stacked: bool = False  # dim 0 counts matrices
    transposed: bool = False  # stored as (in, out, ...)
    reason: str = ""


def route_by_shape(name: str, shape: Sequence[int]) -> Route:
    """Muon for matrices and convolution kernels; not for a (1, n, d) table or a (c, 1, 1) gain."""
    is_kernel = len(shape) > 2 and shape[0] > 1 and max(shape[1:]) > 1
    return Route(name, use_muon=len(shape) == 2 or is_kernel, reason="by shape")


def route_model(model: nn.Module) -> dict[Tensor, Route]:
    """The route of every parameter, frozen or not, in the order of `model.parameters()`."""
    return _route(*_read(model))


def param_groups(
    model: nn.Module,
    *,
    muon: str | Iterable[str] = (),
    adamw: str | Iterable[str] = (),
    split: Mapping[str, int | Sequence[int]] | None = None,
) -> list[dict[str, Any]]:
    """Ordinary parameter groups that carry the routing, so that they need no model beside them.

    `muon` and `adamw` are globs over parameter names that override the rule. `split` maps a glob
    to a fused weight's blocks along its outputs: a count (1 for whole) or a list of sizes.
    """
    if not isinstance(split, Mapping | None):
        raise ValueError(
            'split takes a dict from name globs to blocks, such as {"*.qkv.weight": 3}'
        )
    roles, uses = _read(model)
    routes = _route(roles, uses)
    for option, globs in (("muon", muon), ("adamw", adamw)):
        for glob in [globs] if isinstance(globs, str) else globs:
            for p in _matches(uses, option, glob):
                routes[p.tensor] = _force(routes[p.tensor], p, option, glob)
    splits: dict[Tensor, int | tuple[int, ...]] = {}
    for glob, blocks in (split or {}).items():
        matrices = [p for p in _matches(uses, "split", glob) if len(p.shape) > 1]  # not its bias
        if not matrices:
            raise ValueError(f"split={glob!r} matches no matrix")
        for p in matrices:
            fitted = _fit(blocks, p, glob)
            if splits.setdefault(p.tensor, fitted) != fitted:
                raise ValueError(f"split={glob!r} and another glob split {p.name} differently")
            routes[p.tensor] = replace(routes[p.tensor], split=fitted)

    groups: dict[tuple[Any, ...], dict[str, Any]] = {}
    for tensor, route in routes.items():
        options: dict[str, Any] = {"use_muon": route.use_muon}
        if route.use_muon:
            options.update(split=route.split, stacked=route.stacked, transposed=route.transposed)
        if not route.decay:
            options["weight_decay"] = 0.0
        new = {"params": [], "param_names": [], **options}
        group = groups.setdefault(tuple(options.items()), new)
        group["params"].append(tensor)
        group["param_names"].append(route.name)
    return sorted(groups.values(), key=lambda g: (not g["use_muon"], "weight_decay" in g))


def _read(model: nn.Module) -> tuple[Roles, dict[Tensor, list[Param]]]:
    if not isinstance(model, nn.Module):
        raise ValueError(f"routing needs the model, an nn.Module, not a {type(model).__name__}")
    root, params = read_model(model, full_shapes(model))
    orient(params)
    uses: dict[Tensor, list[Param]] = {}
    for p in params:
        uses.setdefault(p.tensor, []).append(p)
    return Roles(root, params), {
        tensor: uses[tensor] for tensor in model.parameters() if tensor in uses
    }


def _route(roles: Roles, uses: Mapping[Tensor, list[Param]]) -> dict[Tensor, Route]:
    routes = {}
    for tensor, tied in uses.items():
        p = tied[0]
        non_map = next((q.non_map for q in tied if q.non_map), "")
        role = non_map or next(filter(None, map(roles.of, tied)), "")
        split, fused = (1, "") if non_map else split_of(p)
        reason = role or fused or ("stacked matrices" if p.stacked else "hidden")
        routes[tensor] = Route(
            p.name, not role, not non_map, split, p.stacked, p.transposed, reason
        )
    if any(route.use_muon for route in routes.values()):
        return routes
    return {
        tensor: replace(route, use_muon=True, reason="no hidden layer") if route.decay else route
        for tensor, route in routes.items()
    }


def _matches(uses: Mapping[Tensor, list[Param]], option: str, glob: str) -> list[Param]:
    if not isinstance(glob, str):
        raise ValueError(f"{option} takes name globs, not a {type(glob).__name__}")
    bare = ".".join(part for part in glob.split(".") if part not in WRAPPED)
    for pattern in (bare, bare.removeprefix("module.")):
        found = [
            tied[0] for tied in uses.values() if any(fnmatchcase(p.name, pattern) for p in tied)
        ]
        if found:
            return found
    example = next((f" such as {tied[0].name!r}" for tied in uses.values()), "")
    raise ValueError(f"{option}={glob!r} matches no parameter; it must match a whole name{example}")


def _force(route: Route, p: Param, option: str, glob: str) -> Route:
    if option == "muon" and len(p.shape) < 2:
        raise ValueError(
            f"muon={glob!r} matches {p.name} of shape {p.shape}, which is no matrix; "
            "narrow the glob to the weights"
        )
    if option == "adamw" and route.reason == "muon override":
        raise ValueError(f"{p.name} is matched by both muon and adamw={glob!r}")
    return replace(route, use_muon=option == "muon", reason=f"{option} override")


def _fit(blocks: int | Sequence[int], p: Param, glob: str) -> int | tuple[int, ...]:
    outputs = p.shape[p.stacked + p.transposed]
    if isinstance(blocks, Sequence):
        if all(type(size) is int and size > 0 for size in blocks) and sum(blocks) == outputs:
            return tuple(blocks)
    elif type(blocks) is int and blocks > 0 and outputs % blocks == 0:
        return blocks
    raise ValueError(
        f"split {blocks!r} for {glob!r} does not fit {p.name}: give a count that divides its "
        f"{outputs} outputs, or sizes that sum to that"
    )
