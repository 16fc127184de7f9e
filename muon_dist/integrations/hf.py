"""Muon for Hugging Face's Trainer.

    Trainer(model, args, optimizer_cls_and_kwargs=muon_factory(args))

Trainer calls a factory with the model, at the moment that suits the engine. An optimizer class
would get only unnamed tensors, among which an embedding can't be told from a weight.
"""

from typing import Any

from torch import nn
from transformers import TrainerCallback, TrainingArguments

from muon_dist import Muon, param_groups
from muon_dist.integrations import require_muon

__all__ = ["RequireMuon", "muon_factory"]

ROUTING = ("muon", "adamw", "split")


def muon_factory(args: TrainingArguments, **options: Any) -> tuple[type, dict[str, Any]]:
    """The value of Trainer's `optimizer_cls_and_kwargs`.

    Args:
        args: the Trainer's own. They give `lr`, `weight_decay`, `betas` and `eps`, and are read
            when training starts, so that a hyperparameter search can still change them.
        options: keywords of `Muon`, which win over `args`, and of `param_groups`.
    """
    if not isinstance(args, TrainingArguments):
        raise ValueError(
            f"muon_factory takes the Trainer's TrainingArguments, not a {type(args).__name__}"
        )
    if args.deepspeed_plugin is not None:  # now: with an "optimizer" block we are never called
        _keep_muon(args.deepspeed_plugin.deepspeed_config)
    return _Factory, {"args": args, **options}


def _keep_muon(config: dict[str, Any]) -> None:
    """Settle this run's DeepSpeed config so that nothing replaces the factory's optimizer."""
    if "optimizer" in config:
        raise ValueError(
            'the DeepSpeed config has an "optimizer" block, which Trainer would use in place of '
            "Muon: delete the block"
        )
    offload = config.get("zero_optimization", {}).get("offload_optimizer", {})
    forced = config.setdefault("zero_force_ds_cpu_optimizer", False)
    if forced and offload.get("device", "none") != "none":
        raise ValueError(
            'with "offload_optimizer", Accelerate would replace Muon by DeepSpeedCPUAdam: set '
            '"zero_force_ds_cpu_optimizer" to false in the DeepSpeed config'
        )


class _Factory:
    """Trainer makes one with no arguments, then calls it with the model and the keywords."""

    def __call__(self, model: nn.Module, /, args: TrainingArguments, **options: Any) -> Muon:
        routing = {key: options.pop(key) for key in ROUTING if key in options}
        groups = param_groups(model, **routing)
        if options.get("use_muon") is not None:  # as in Muon(model, use_muon=...)
            groups = [{**group, "use_muon": options["use_muon"]} for group in groups]
        settings = {
            "lr": args.learning_rate,
            "weight_decay": args.weight_decay,
            "betas": (args.adam_beta1, args.adam_beta2),
            "eps": args.adam_epsilon,
        }
        return Muon(groups, model=model, **(settings | options))


class RequireMuon(TrainerCallback):
    """Stops a run before its first step unless it trains with Muon.

    For a Muon that reaches Trainer some other way than through `muon_factory`.
    """

    def on_train_begin(self, *_: Any, optimizer: object = None, **__: Any) -> None:
        require_muon(optimizer)
