"""Turns a caller's group into entries, and keeps the record of them that checkpoints carry."""

import glob
import json
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from muon_dist import layouts
from muon_dist.entry import SCALES, Entry
from muon_dist.polar import Method
from muon_dist.routing import Route, route_by_shape, route_model

FORMAT = 1
LARGEST_BIAS = 1 << 16
Group = dict[str, Any]
Routes = Mapping[Tensor, tuple[Route, tuple[int, ...]]]


def routes_of(model: nn.Module) -> Routes:
    shapes = layouts.full_shapes(model)
    return {param: (route, shapes[param]) for param, route in route_model(model).items()}


def dtype_of(group: Group) -> Any:
    """`ns_dtype`, which checkpoints hold by name."""
    dtype = group["ns_dtype"]
    return getattr(torch, dtype.removeprefix("torch."), dtype) if isinstance(dtype, str) else dtype


def method_of(group: Group, device: torch.device) -> Method:
    return Method.of(group["ns_coefficients"], group["ns_steps"], dtype_of(group), device)


def check_options(group: Group) -> None:
    for key in ("lr", "weight_decay", "eps"):
        if not group[key] >= 0:
            raise ValueError(f"{key} must be 0 or more, not {group[key]}")
    if not 0 <= group["momentum"] < 1:
        raise ValueError(f"momentum must be in [0, 1), not {group['momentum']}")
    if len(group["betas"]) != 2 or not all(0 <= beta < 1 for beta in group["betas"]):
        raise ValueError(f"betas must be two numbers in [0, 1), not {group['betas']}")
    if group["adjust_lr_fn"] not in SCALES:
        raise ValueError(f"adjust_lr_fn must be in {list(SCALES)}, not {group['adjust_lr_fn']!r}")
    if group["use_muon"] not in (None, True, False, "by_shape"):
        raise ValueError(
            f'use_muon must be None, True, False or "by_shape", not {group["use_muon"]!r}'
        )
    method_of(group, torch.device("cpu"))


def entries_of(group: Group, index: int, routes: Routes | None) -> list[Entry]:
    """Route a group's parameters: by its own keys first, then by the model, then by shape."""
    if len(set(group["params"])) != len(group["params"]):
        raise ValueError(f"group {index} lists a parameter twice")
    entries = []
    for position, param in enumerate(group["params"]):
        name = f"group {index}, parameter {position}"
        name = group["param_names"][position] if "param_names" in group else name
        if routes is not None and param in routes:
            route, shape = routes[param]
        else:
            shape = layouts.full_shape(param, name)
            route = Route(name, len(shape) == 2)
            if group["use_muon"] is None and routes is None and len(shape) != 2:
                raise ValueError(
                    f"{name} has the shape {shape}, and in a bare list Muon can't tell an "
                    "embedding from a weight. Pass the model: Muon(model, ...), or model=model "
                    'beside your groups. Or say use_muon="by_shape" to give every matrix Muon'
                )
            if group["use_muon"] is None and routes is not None and len(shape) > 1:
                raise ValueError(f"{name} is not in the model, so its group must set use_muon")
        layouts.deepspeed.refuse_unsupported(param, route.name)
        entries.append(_entry(param, shape, route, group))
    return entries


def refuse_flat_copies(groups: Sequence[Group], routes: Routes | None) -> None:
    """A trainer's flat master copy looks like a bias, and would get AdamW unnoticed."""
    params = [param for group in groups for param in group["params"]]
    if not params or any(group["use_muon"] is False for group in groups):
        return
    if routes is None:
        suspect = len(params) == 1 and params[0].numel() > LARGEST_BIAS
    else:
        suspect = not any(param in routes for param in params)
    if suspect and all(len(layouts.full_shape(param)) == 1 for param in params):
        raise ValueError(
            "these tensors look like a flat copy of the weights, which hides their matrices. Give "
            "Muon the model's own parameters, and train with autocast instead of a master copy. "
            "For AdamW on them, say use_muon=False"
        )


def _entry(param: Tensor, shape: tuple[int, ...], route: Route, group: Group) -> Entry:
    name, wanted = route.name, group["use_muon"]
    if wanted == "by_shape":
        stack = len(shape) > 2 and group.get("stacked", route.stacked)
        wanted = stack or route_by_shape(name, shape).use_muon
    use_muon = route.use_muon if wanted is None else bool(wanted)
    reason = route.reason if use_muon == route.use_muon else "set by use_muon"
    if not use_muon:
        return Entry(param, name, shape, False, reason=reason)
    stacked = bool(group.get("stacked", route.stacked))
    transposed = bool(group.get("transposed", route.transposed))
    if len(shape) < 2 + stacked:
        needs = "stacked=True needs 3" if stacked else "Muon needs 2"
        raise ValueError(f"{name} has the shape {shape}, but {needs} dimensions or more")
    outputs, split = shape[stacked + transposed], group.get("split", route.split)
    sizes = 1 if split is None else split
    if isinstance(sizes, int):
        sizes = [outputs // sizes] * sizes if sizes > 0 else []
    whole_numbers = all(isinstance(size, int) and (size > 0 or not outputs) for size in sizes)
    if not whole_numbers or sum(sizes) != outputs:
        raise ValueError(f"split={split} does not divide the {outputs} outputs of {name}")
    return Entry(param, name, shape, True, tuple(sizes), stacked, transposed, reason)


def record(entries: Sequence[Entry], index: int) -> str:
    """A group's `routing` key: one string, since every engine's checkpoint passes that through."""
    rows = [
        [e.name, e.shape, [e.split, e.stacked, e.transposed] if e.use_muon else None]
        for e in entries
    ]
    return json.dumps({"format": FORMAT, "group": index, "parameters": rows}, separators=(",", ":"))


def check_records(saved: Sequence[Group], ours: Sequence[str]) -> None:
    """Refuse groups that were saved for other parameters, or for the same ones routed otherwise."""
    if not all("routing" in group for group in saved):
        raise ValueError(
            "this state has no routing record, so it is another optimizer's (AdamW's?), and its "
            "moments mean something else. Load the weights alone and start Muon afresh"
        )
    theirs = [json.loads(group["routing"]) for group in saved]
    if (newest := max((r["format"] for r in theirs), default=FORMAT)) > FORMAT:
        raise ValueError(f"this state has format {newest}, from a later muon_dist: upgrade")
    old, new = [r["parameters"] for r in theirs], [json.loads(r)["parameters"] for r in ours]
    old_rows, new_rows = ([row for rows in groups for row in rows] for groups in (old, new))
    by_name = {name: (shape, rule) for name, shape, rule in new_rows}
    same_model = sorted(row[:2] for row in old_rows) == sorted(row[:2] for row in new_rows)
    if same_model and (moved := [row for row in old_rows if row[2] != by_name[row[0]][1]]):
        raise ValueError(
            f"this state routes {len(moved)} parameters otherwise, {moved[0][0]} among them. "
            f"To match it, {_override(moved, by_name)}"
        )
    for was, now in zip(old_rows, new_rows, strict=False):
        if was[1:] != now[1:] or (same_model and was[0] != now[0]):
            raise ValueError(
                f"this state is for other parameters or groups: it has {_describe(was)} where "
                f"this optimizer has {_describe(now)}"
            )
    if (sizes := [len(rows) for rows in old]) != (own_sizes := [len(rows) for rows in new]):
        raise ValueError(f"this state has groups of {sizes} parameters, not {own_sizes}")


def matching_record(saved: Group, ours: Sequence[str]) -> str:
    """Our record for a group whose keys an engine has overwritten with a checkpoint's."""
    index = json.loads(saved["routing"])["group"] if "routing" in saved else 0
    own = ours[min(index, len(ours) - 1)]
    check_records([saved], [own])
    return own


def _describe(row: list[Any]) -> str:
    name, shape, rule = row
    how = "Muon with split={}, stacked={}, transposed={}".format(*rule) if rule else "AdamW"
    return f"{name} {tuple(shape)} ({how})"


def _override(moved: list[list[Any]], current: Mapping[str, Any]) -> str:
    keywords: dict[str, Any] = {"muon": [], "adamw": [], "split": {}}
    for row in moved:
        name, _, rule = row
        pattern, now = glob.escape(name), current[name][1]
        if rule and now and rule[1:] != now[1:]:
            return f"make a group for {_describe(row)}"
        if not (rule and now):
            keywords["muon" if rule else "adamw"].append(pattern)
        if rule and (now or len(rule[0]) > 1):
            keywords["split"][pattern] = len(rule[0]) if len(set(rule[0])) == 1 else rule[0]
    given = ", ".join(f"{key}={value!r}" for key, value in keywords.items() if value)
    return f"build the optimizer from param_groups(model, {given})"
