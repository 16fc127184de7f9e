"""Muon for hidden matrices and AdamW for the rest, with one answer under every sharding."""

import logging
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any, Literal, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from muon_dist import catalog, layouts, report
from muon_dist.catalog import Group
from muon_dist.entry import Entry
from muon_dist.layouts import accelerate, dtensor, fsdp1
from muon_dist.layouts.placed import Placed
from muon_dist.program import Program
from muon_dist.routing import param_groups
from muon_dist.scratch import Scratch
from muon_dist.state import check_saved, conform, is_active

logger = logging.getLogger("muon_dist")

PLANNED = ("ns_coefficients", "ns_steps", "ns_dtype", "adjust_lr_fn", "routing")


class _Job(NamedTuple):
    """The surroundings, which a copy of the optimizer shares with the original."""

    model: nn.Module | None
    process_group: dist.ProcessGroup | Literal["local"] | None

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Job":
        return self._replace(model=memo.get(id(self.model), self.model))

    def __reduce__(self) -> tuple[Any, ...]:
        return _Job, (None, self.process_group)


class Muon(torch.optim.Optimizer):
    """Muon (Jordan et al., 2024) for hidden matrices, and AdamW for all other parameters.

    For each matrix W with gradient G:

        M ← momentum·M + (1 − momentum)·G
        O ← orthogonalize(momentum·M + (1 − momentum)·G)       # of M alone without Nesterov
        W ← (1 − lr·weight_decay)·W − lr·scale·O

    Only the middle line needs the whole matrix, so each is gathered on one owning rank, and the
    other two run on the fragments where the engine keeps them. docs/reference.md has the details.

    Args:
        params: a module, parameters, named parameters, or group dicts.
        lr: for both rules. With the default scale, AdamW's learning rate carries over.
        weight_decay: decoupled, for both rules.
        momentum, nesterov: Muon's.
        betas, eps: AdamW's.
        adjust_lr_fn: the scale of an r×c matrix: "match_rms_adamw" (0.2·√max(r, c)), "original"
            (√max(1, r/c)), "spectral" (√(r/c)) or "none".
        use_muon: None to decide from the model, True, False or "by_shape".
        ns_coefficients, ns_steps, ns_dtype: as for `orthogonalize`.
        max_grad_norm: clips the whole raw gradient, across shards; `.grad` is left as it is.
        bucket_bytes: bounds the scratch memory, unless one matrix for each owner takes more.
        model: gives names, module types and FSDP1 layouts to hand-made groups.
        process_group: the ranks that share these parameters: by default DDP's or DeepSpeed's
            group, else the world. "local" never communicates.
    """

    _step_supports_amp_scaling = True  # a rank that skipped a step alone would strand the others

    def __init__(
        self,
        params: nn.Module | Iterable[Tensor] | Iterable[tuple[str, Tensor]] | Iterable[Group],
        lr: float | Tensor = 1e-3,
        weight_decay: float = 0.1,
        *,
        momentum: float = 0.95,
        nesterov: bool = True,
        betas: tuple[float, float] = (0.9, 0.95),
        eps: float = 1e-8,
        adjust_lr_fn: str = "match_rms_adamw",
        use_muon: bool | Literal["by_shape"] | None = None,
        ns_coefficients: Sequence[float] | Sequence[Sequence[float]] | None = None,
        ns_steps: int | None = None,
        ns_dtype: torch.dtype | None = None,
        max_grad_norm: float | None = None,
        bucket_bytes: int | None = None,
        model: nn.Module | None = None,
        process_group: dist.ProcessGroup | Literal["local"] | None = None,
    ) -> None:
        for name, value in (("max_grad_norm", max_grad_norm), ("bucket_bytes", bucket_bytes)):
            if value is not None and not value > 0:
                raise ValueError(f"{name} must be positive or None, not {value}")
        if process_group not in (None, "local") and not isinstance(
            process_group, dist.ProcessGroup
        ):
            raise ValueError(
                'process_group must be a group that this rank is in, "local" or None, not '
                f"{process_group!r}"
            )
        if isinstance(params, nn.Module):
            model = params if model is None else model
            params = param_groups(params)
            if use_muon is not None:
                for group in params:
                    group["use_muon"] = use_muon
        self.max_grad_norm = max_grad_norm
        self._bucket_bytes = None if bucket_bytes is None else int(bucket_bytes)
        self._job = _Job(model, process_group)
        self._entries: dict[str, list[Entry]] = {}  # by each group's routing record
        self._routes = None if model is None else catalog.routes_of(model)
        self._skipped: Tensor | None = None
        self._forget_programs()
        defaults = {
            "lr": lr,
            "weight_decay": weight_decay,
            "momentum": momentum,
            "nesterov": nesterov,
            "betas": betas,
            "eps": eps,
            "adjust_lr_fn": adjust_lr_fn,
            "use_muon": use_muon,
            "ns_coefficients": ns_coefficients,
            "ns_steps": ns_steps,
            "ns_dtype": ns_dtype,
        }
        super().__init__(params, defaults)
        self._routes, routes = None, self._routes
        catalog.refuse_flat_copies(self.param_groups, routes)

    def _forget_programs(self) -> None:
        # By the first tensor's id: DeepSpeed calls step() once for each of its partitions.
        self._programs: dict[int, tuple[object, Program]] = {}
        self._scratch = Scratch()

    def add_param_group(self, param_group: Group) -> None:
        routes, model = self._routes, self._job.model
        if routes is None and model is not None:
            routes = catalog.routes_of(model)
        index, earlier = len(self._entries), self.param_groups
        self.param_groups = []  # torch would refuse a group without names beside ones with them
        try:
            super().add_param_group(param_group)
        finally:
            self.param_groups = earlier
        catalog.check_options(param_group)
        if hasattr(param_group["ns_coefficients"], "tolist"):  # each step compares the settings
            param_group["ns_coefficients"] = param_group["ns_coefficients"].tolist()
        entries = catalog.entries_of(param_group, index, routes)
        taken = {entry.param for known in self._entries.values() for entry in known}
        if twice := [entry.name for entry in entries if entry.param in taken]:
            raise ValueError(f"{twice[0]} appears in more than one parameter group")
        param_group["routing"] = catalog.record(entries, index)
        self._entries[param_group["routing"]] = entries
        self.param_groups.append(param_group)
        for entry in entries:
            self.state[entry.param] = {}  # with none, torch's get_state_dict would run a step

    @torch.no_grad()
    @torch._disable_dynamo  # torch.compiler.disable would import the compiler
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update the parameters. All ranks of the process group must call it together."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        tensors = [tensor for group in self.param_groups for tensor in group["params"]]
        if not tensors:
            return loss
        signature = (
            [id(tensor) for tensor in tensors if tensor.requires_grad or tensor.grad is not None],
            [[group.get(key) for key in PLANNED] for group in self.param_groups],
            dtensor.local(tensors[0]).device,
        )
        planned_for, program = self._programs.get(id(tensors[0]), (None, None))
        totals = None
        if program is not None:
            program.guard.report(wait=True)
            if planned_for != signature and (totals := program.guard.announce_change()) is None:
                program = None
        resting = self._all_rates_zero()
        if program is None:
            program = self._set_up(id(tensors[0]), signature)
            if any(p.master and p.process_group is None for p in program.placed):
                resting = True  # DeepSpeed's stage 0 starts with a step on gradients of zeros

        # Step 0: the norm, and whether the step is sound. A GradScaler leaves these attributes.
        scale, found_inf = getattr(self, "grad_scale", None), getattr(self, "found_inf", None)
        grads: Sequence[Tensor | None] = [None] * len(program.placed)
        if totals is None:
            grads = program.gradients()
            totals = program.guard.measure(grads, scale, found_inf)
        verdict = program.guard.judge(totals, self.max_grad_norm, scale, resting)
        self._skipped = self.skipped_steps.to(program.peers.device) + program.guard.skipped

        # Steps 1 to 5: momentum, gather, orthogonalize, scatter, update; AdamW meanwhile.
        program.update(grads, self.param_groups, self.state, verdict)
        program.guard.report(wait=False)
        return loss

    def _all_rates_zero(self) -> Any:
        zero: Any = True
        for group in self.param_groups:
            lr = group["lr"]
            on_gpu = isinstance(lr, Tensor) and not lr.is_cpu
            if on_gpu:
                zero = (lr == 0).reshape(()) & zero
            elif lr != 0:
                return False
        return zero

    def _set_up(self, key: int, signature: object) -> Program:
        def locate() -> list[tuple[int, Placed]]:
            located = [(group, p) for group, p in self._locate() if is_active(p.tensor)]
            if self.max_grad_norm is not None and any(p.master for _, p in located):
                raise ValueError(
                    "DeepSpeed clips gradients itself, before Muon sees them: replace "
                    'max_grad_norm with "gradient_clipping" in its config'
                )
            layouts.refuse_stale([p for _, p in located], self._job.model)
            return located

        placed: list[Placed] = []
        with suppress(ValueError):  # `locate` meets it again, where all ranks raise it together
            placed = [p for _, p in self._locate()]
        self._forget_replaced(placed)
        peers = layouts.peers(placed, *self._job)
        program = Program(locate, self.param_groups, peers, self._bucket_bytes, self._scratch)
        first = not self._programs
        if not any(p.process_group for p in program.placed):
            self._programs.clear()
        self._programs[key] = signature, program
        if first and peers.rank == 0:
            logger.info(report.digest(self._all_entries(), peers.size))
        return program

    def _locate(self) -> list[tuple[int, Placed]]:
        """Each tensor that is now in `param_groups`, with its group's index."""
        pieces = fsdp1.pieces(self._job.model)
        return [
            (index, placed)
            for index, group in enumerate(self.param_groups)
            for placed in layouts.locate(group["params"], self._entries_of(group), pieces)
        ]

    def _entries_of(self, group: Group) -> list[Entry]:
        if group.get("routing") not in self._entries:  # DeepSpeed's loader has overwritten it
            group["routing"] = catalog.matching_record(group, list(self._entries))
        return self._entries[group["routing"]]

    def _all_entries(self) -> list[Entry]:
        return [entry for entries in self._entries.values() for entry in entries]

    def _forget_replaced(self, placed: Sequence[Placed]) -> None:
        """Let go of the parameters that an engine has replaced, and of any state made for them."""
        current = {tensor for group in self.param_groups for tensor in group["params"]}
        for entry in self._all_entries():
            if entry.param not in current:
                self.state.pop(entry.param, None)
        for p in placed:
            if not p.master:
                p.members[0][0].param = p.tensor

    @property
    def grad_norm(self) -> Tensor:
        """The last step's gradient norm before clipping, over all ranks, on the device."""
        norms = [program.guard.norm for _, program in self._programs.values()]
        if len(norms) == 1:
            return norms[0]
        return torch.stack(norms).norm() if norms else self._zero(torch.float32)

    @property
    def skipped_steps(self) -> Tensor:
        """How many steps were left out for their gradients, on the device."""
        return self._zero(torch.int64) if self._skipped is None else self._skipped

    def _zero(self, dtype: torch.dtype) -> Tensor:
        devices = (dtensor.local(entry.param).device for entry in self._all_entries())
        device = next((device for device in devices if device.type != "meta"), None)
        return torch.zeros((), dtype=dtype, device=device)

    def summary(self) -> str:
        """A table of each parameter's rule, matrices, layout and owner, then each rank's load."""
        if self._programs:
            programs = [program for _, program in self._programs.values()]
            return report.after_set_up(self._all_entries(), programs)
        groups = [(group, self._entries_of(group)) for group in self.param_groups]
        placed = [p for _, p in self._locate()]
        peers = layouts.peers(placed, *self._job)
        return report.before_set_up(groups, placed, peers, self._bucket_bytes)

    def state_dict(self) -> dict[str, Any]:
        """As torch's, and no collective: state lies like its parameter and names no owner."""
        placed = [p for _, p in self._locate()]
        self._forget_replaced(placed)
        too_early = accelerate.about_to_shard(placed)
        for p in placed:
            if not p.stateless and (
                self.state[p.tensor] or (is_active(p.tensor) and not too_early)
            ):
                conform(self.state[p.tensor], p)
            else:
                self.state.pop(p.tensor, None)
        saved = super().state_dict()
        for group in saved.get("param_groups", ()):
            if group["ns_dtype"] is not None:  # torch's checkpoint tools can't carry a dtype
                group["ns_dtype"] = str(group["ns_dtype"])
        return saved

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """As torch's, but it checks everything first and keeps float32 state for half weights."""
        loaded: dict[Tensor, dict[str, Any]] = {}

        def take_state(_: object, saved: dict[str, Any]) -> dict[str, Any]:
            located = self._locate()
            records = [group["routing"] for group in self.param_groups]
            catalog.check_records(saved["param_groups"], records)
            keys = [key for group in saved["param_groups"] for key in group["params"]]
            # Saved state is empty only under Accelerate. Otherwise torch's loader has dropped it.
            dropped = not saved["state"] and not accelerate.about_to_shard([p for _, p in located])
            for key, (_, placed) in zip(keys, located, strict=False):
                state = {} if placed.stateless else dict(saved["state"].get(key, {}))
                expected = key in saved["state"] or (dropped and is_active(placed.tensor))
                if expected and not placed.stateless:
                    check_saved(state, placed)
                    conform(state, placed)
                loaded[placed.tensor] = state
            groups = zip(saved["param_groups"], records, strict=True)
            restored = [{**g, "routing": r, "ns_dtype": catalog.dtype_of(g)} for g, r in groups]
            return {"state": {}, "param_groups": restored}

        with (
            self.register_load_state_dict_pre_hook(take_state),
            self.register_load_state_dict_post_hook(lambda _: self.state.update(loaded), True),
        ):
            super().load_state_dict(state_dict)

    def __getstate__(self) -> dict[str, Any]:
        kept = ("max_grad_norm", "_bucket_bytes", "_job", "_entries", "_routes", "_skipped")
        return {**super().__getstate__(), **{name: getattr(self, name) for name in kept}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_programs" not in vars(self):  # a copy; torch also calls this to load a state dict
            self._forget_programs()
