import subprocess
import sys

import pytest

from muon_dist import Muon
from tests.integrations import common
from tests.integrations.common import EXACT, OFFLOAD, SETTINGS, transformers, zero_config

hf = pytest.importorskip("muon_dist.integrations.hf")
Trainer, TrainingArguments = transformers.Trainer, transformers.TrainingArguments


def arguments(folder, engine="ddp", **more):
    common.start_accelerate(engine)
    return TrainingArguments(
        folder,
        learning_rate=SETTINGS["lr"],
        weight_decay=SETTINGS["weight_decay"],
        adam_beta1=SETTINGS["betas"][0],
        adam_beta2=SETTINGS["betas"][1],
        adam_epsilon=SETTINGS["eps"],
        max_grad_norm=common.CLIP,
        max_steps=common.STEPS,
        save_steps=common.SAVED_AT,
        per_device_train_batch_size=common.batch_size(),
        gradient_accumulation_steps=2,
        use_cpu=engine == "ddp",
        dataloader_pin_memory=False,
        disable_tqdm=True,
        accelerator_config={"use_configured_state": True},
        **more,
    )


def train_and_resume(folder, engine, more):
    runs = []
    for checkpoint in (None, f"{folder}/checkpoint-{common.SAVED_AT}"):
        args, model = arguments(folder, engine, **more), common.gpt2()
        trainer = Trainer(
            model,
            args,
            train_dataset=common.DATA,
            optimizer_cls_and_kwargs=hf.muon_factory(args, **EXACT),
            callbacks=[hf.RequireMuon()],
        )
        trainer.train(resume_from_checkpoint=checkpoint)
        runs.append(common.whole_weights(model, trainer.model_wrapped))
    return runs


def fsdp(version, **config):
    config = {"version": version, "sync_module_states": False, **config}
    return "fsdp", {"fsdp": True, "fsdp_config": config}


ENGINES = {
    "ddp": ("ddp", {}),
    "fsdp1": fsdp(1),
    "fsdp2": fsdp(2),
    "fsdp2-sharded-checkpoint": fsdp(2, state_dict_type="SHARDED_STATE_DICT"),
    "zero2-offload": ("deepspeed", {"deepspeed": zero_config(2, OFFLOAD)}),
    "zero3": ("deepspeed", {"deepspeed": zero_config(3)}),
}


@pytest.mark.parametrize("name", ENGINES)
def test_update_and_resume(name, tmp_path):
    common.assert_right_and_resumed(name, train_and_resume, tmp_path, *ENGINES[name])


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (zero_config(2, optimizer={"type": "AdamW"}), '"optimizer" block'),
        (zero_config(2, OFFLOAD, zero_force_ds_cpu_optimizer=True), "DeepSpeedCPUAdam"),
    ],
)
def test_factory_refuses_a_config_that_would_replace_muon(config, cause, tmp_path):
    def build():
        with pytest.raises(ValueError, match=cause):
            hf.muon_factory(arguments(tmp_path, "deepspeed", deepspeed=config))

    common.on_ranks(1, build)


def test_callback_catches_a_discarded_optimizer(tmp_path):
    def train():
        args, model = arguments(tmp_path, "deepspeed", deepspeed=zero_config(2)), common.gpt2()
        trainer = Trainer(
            model,
            args,
            train_dataset=common.DATA,
            optimizers=(Muon(model), None),
            callbacks=[hf.RequireMuon()],
        )
        with pytest.raises(ValueError, match=r"(?s)train with torch.*AdamW.*discards optimizers="):
            trainer.train()

    common.on_ranks(1, train)


def groups_from_factory(folder, **options):
    args = arguments(folder)
    factory = hf.muon_factory(args, **options)
    args.learning_rate = 0.5  # as a hyperparameter search does
    groups = Trainer(common.gpt2(), args, optimizer_cls_and_kwargs=factory).create_optimizer()
    return {n: {**g, "params": None} for g in groups.param_groups for n in g["param_names"]}


def test_options_reach_the_optimizer_and_the_routing(tmp_path):
    options = {"adamw": "*.h.0.*", "momentum": 0.7, "eps": 0.25}
    [groups] = common.on_ranks(1, groups_from_factory, tmp_path, **options)
    first, second = (groups[f"transformer.h.{i}.mlp.c_fc.weight"] for i in range(2))
    assert (first["use_muon"], second["use_muon"]) == (False, True)
    assert (second["lr"], second["momentum"], second["eps"]) == (0.5, 0.7, 0.25)


def test_adamw_baseline(tmp_path):
    [groups] = common.on_ranks(1, groups_from_factory, tmp_path, use_muon=False)
    assert {group["use_muon"] for group in groups.values()} == {False}


def test_factory_wants_the_arguments():
    with pytest.raises(ValueError, match="TrainingArguments, not a GPT2"):
        hf.muon_factory(common.gpt2())


def test_package_imports_no_trainer():
    trainers = {"transformers", "accelerate", "lightning", "deepspeed"}
    code = f"import sys, muon_dist.integrations; print({trainers} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
