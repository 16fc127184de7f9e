import gc
import weakref

import pytest
import torch
from torch.utils.data import DataLoader

from muon_dist import Muon
from muon_dist.integrations import require_muon
from tests.integrations import common
from tests.integrations.common import EXACT, OFFLOAD, SETTINGS, accelerate, zero_config


def accelerator_for(engine, config):
    common.start_accelerate(engine)
    plugin = {}
    if engine == "deepspeed":
        plugin["deepspeed_plugin"] = accelerate.DeepSpeedPlugin(config)
    elif engine == "fsdp":
        plugin["fsdp_plugin"] = accelerate.FullyShardedDataParallelPlugin(
            auto_wrap_policy="transformer_based_wrap", **config
        )
    return accelerate.Accelerator(
        cpu=engine == "ddp",
        gradient_accumulation_steps=2,
        step_scheduler_with_optimizer=False,
        **plugin,
    )


def train_and_resume(folder, engine, config, muon_first):
    runs = []
    for start in (0, common.SAVED_AT):
        accelerator, gpt2 = accelerator_for(engine, config), common.gpt2()
        model = gpt2 if muon_first else accelerator.prepare(gpt2)
        muon = Muon(model, **SETTINGS, **EXACT)
        schedule = torch.optim.lr_scheduler.LambdaLR(muon, common.decline)
        loader = DataLoader(common.DATA, common.batch_size())
        model, optimizer, loader = accelerator.prepare(model, muon, loader)
        assert require_muon(optimizer) is muon
        accelerator.register_for_checkpointing(schedule)
        if start:
            accelerator.load_state(folder)
        for step in range(start, common.STEPS):
            for batch in loader:
                with accelerator.accumulate(model):
                    accelerator.backward(model(**batch).loss)
                    if accelerator.sync_gradients:
                        accelerator.clip_grad_norm_(model.parameters(), common.CLIP)
                    optimizer.step()
                    optimizer.zero_grad()
            schedule.step()
            if step + 1 == common.SAVED_AT:
                accelerator.save_state(folder)
        runs.append(common.whole_weights(gpt2, model))
    return runs


FSDP1 = {"fsdp_version": 1, "use_orig_params": True, "sync_module_states": False}
ENGINES = {
    "ddp": ("ddp", None, True),
    "fsdp1-model-first": ("fsdp", FSDP1, False),
    "fsdp2-model-first": ("fsdp", {"fsdp_version": 2}, False),
    "fsdp2": ("fsdp", {"fsdp_version": 2}, True),
    "zero1": ("deepspeed", zero_config(1), True),
    "zero3-offload": (
        "deepspeed",
        zero_config(3, OFFLOAD, zero_force_ds_cpu_optimizer=False),
        True,
    ),
}


@pytest.mark.parametrize("name", ENGINES)
def test_update_and_resume(name, tmp_path):
    common.assert_right_and_resumed(name, train_and_resume, tmp_path, *ENGINES[name])


@pytest.mark.parametrize(
    ("engine", "config", "muon_first", "cause"),
    [
        ("fsdp", FSDP1, True, "on the wrapped model"),
        ("fsdp", {**FSDP1, "use_orig_params": False}, True, "use_orig_params=True"),
        ("fsdp", {**FSDP1, "use_orig_params": False}, False, "use_orig_params=True"),
        (
            "deepspeed",
            zero_config(2, optimizer={"type": "AdamW"}),
            True,
            "optimizer in the config file",
        ),
    ],
)
def test_refusals_name_the_cause(engine, config, muon_first, cause, tmp_path):
    def train():
        with pytest.raises(ValueError, match=cause):
            train_and_resume(tmp_path, engine, config, muon_first)

    common.on_ranks(2, train)


def test_fsdp2_frees_the_unsharded_weights():
    def survivors():
        accelerator, model = accelerator_for("fsdp", {"fsdp_version": 2}), common.gpt2()
        unsharded = [weakref.ref(p) for p in model.parameters()]
        model, optimizer = accelerator.prepare(model, Muon(model))
        model(common.TOKENS, labels=common.TOKENS).loss.backward()
        optimizer.step()
        gc.collect()
        return sum(ref() is not None for ref in unsharded)

    assert common.on_ranks(2, survivors) == [0, 0]
