"""Muon in other people's training loops. Only `integrations.hf` needs more than torch."""

from muon_dist.optimizer import Muon

__all__ = ["require_muon"]


def require_muon(optimizer: object) -> Muon:
    """The Muon inside a trainer's wrappers, or an error if the trainer has put another there.

    A Muon that was discarded is never called again, so it cannot raise this itself.
    """
    while not isinstance(optimizer, Muon) and hasattr(optimizer, "optimizer"):
        optimizer = optimizer.optimizer
    if isinstance(optimizer, Muon):
        return optimizer
    kind = type(optimizer)
    raise ValueError(
        f"this job would train with {kind.__module__}.{kind.__name__}, not muon_dist's Muon. "
        "With DeepSpeed, Muon is replaced in three ways:\n"
        "- Trainer discards optimizers=(...): pass optimizer_cls_and_kwargs=muon_factory(args)\n"
        '- offload_optimizer brings DeepSpeedCPUAdam: set "zero_force_ds_cpu_optimizer": false\n'
        '- an "optimizer" block in the DeepSpeed config wins: delete it'
    )
