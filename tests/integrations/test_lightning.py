import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader

from muon_dist import Muon
from muon_dist.integrations import require_muon
from tests.integrations import common
from tests.integrations.common import EXACT, SETTINGS, zero_config

lightning = pytest.importorskip("lightning.pytorch")
strategies = lightning.strategies


class Module(lightning.LightningModule):
    def __init__(self, options):
        super().__init__()
        self.gpt2, self.options = common.gpt2(), options

    def configure_model(self):
        if self.device_mesh is not None:
            for unit in (*self.gpt2.transformer.h, self.gpt2):
                fully_shard(unit, mesh=self.device_mesh["data_parallel"])

    def training_step(self, batch):
        return self.gpt2(**batch).loss

    def configure_optimizers(self):
        optimizer = Muon(self.trainer.model, **SETTINGS, **EXACT, **self.options)
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, common.decline)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]

    def on_train_start(self):
        require_muon(self.optimizers())

    def on_train_end(self):
        self.trained = common.whole_weights(self.gpt2, self.trainer.model)


class FSDPOnCpu(strategies.FSDPStrategy):
    """Lightning refuses the class itself without a GPU."""

    def _setup_model(self, model):
        common.allow_fsdp1_checkpoints()
        return torch.distributed.fsdp.FullyShardedDataParallel(
            model, device_id=self.root_device, **self.kwargs
        )


class DeepSpeedOnCpu(strategies.DeepSpeedStrategy):
    root_device = torch.device("cpu", 0)

    def setup_environment(self):
        """Lightning's, without its demand for CUDA devices."""
        self.set_world_ranks()
        self._init_deepspeed_distributed()


def fit(folder, strategy, options, resume=None, **settings):
    module = Module(options)
    checkpoints = lightning.callbacks.ModelCheckpoint(folder, "{step}", save_top_k=-1)
    lightning.Trainer(
        accelerator="cpu",
        devices=dist.get_world_size(),
        strategy=strategy(),
        max_epochs=common.STEPS,
        callbacks=[checkpoints],
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **settings,
    ).fit(module, DataLoader(common.DATA, 2 * common.batch_size()), ckpt_path=resume)
    return module.trained


def train_and_resume(folder, strategy, options, settings):
    checkpoints = None, folder / f"step={common.SAVED_AT}.ckpt"
    return [fit(folder, strategy, options, resume, **settings) for resume in checkpoints]


def zero(stage, **config):
    config = zero_config(stage, zero_allow_untested_optimizer=True, **config)
    del config["gradient_accumulation_steps"], config["train_micro_batch_size_per_gpu"]
    return lambda: DeepSpeedOnCpu(config=dict(config), process_group_backend="gloo")


BLOCK = type(common.gpt2().transformer.h[0])
MUON_CLIPS, LIGHTNING_CLIPS = {"max_grad_norm": common.CLIP}, {"gradient_clip_val": common.CLIP}
ENGINES = {
    "ddp": (strategies.DDPStrategy, {}, LIGHTNING_CLIPS),
    "fsdp1": (lambda: FSDPOnCpu(auto_wrap_policy={BLOCK}), MUON_CLIPS, {}),
    "fsdp2": (lambda: strategies.ModelParallelStrategy(3, 1), MUON_CLIPS, {}),
    "zero2": (zero(2), {}, {}),
    "zero3": (zero(3), {}, {}),
}


@pytest.mark.parametrize("name", ENGINES)
def test_update_and_resume(name, tmp_path):
    common.assert_right_and_resumed(name, train_and_resume, tmp_path, *ENGINES[name])


def test_check_catches_an_optimizer_block(tmp_path):
    def train():
        block = {"type": "AdamW", "params": {"torch_adam": True}}
        with pytest.raises(ValueError, match=r'(?s)train with torch.*AdamW.*"optimizer" block'):
            fit(tmp_path, zero(2, optimizer=block), {})

    common.on_ranks(1, train)


def test_mixed_precision_clips_through_muon(tmp_path):
    """As the manual says: Lightning will not clip for an optimizer that unscales by itself."""

    def train():
        mixed = {"strategy": strategies.DDPStrategy, "precision": "bf16-mixed"}
        with pytest.raises(RuntimeError, match="does not allow for gradient clipping"):
            fit(tmp_path, options={}, **mixed, **LIGHTNING_CLIPS)
        return fit(tmp_path, options=MUON_CLIPS, **mixed)

    common.reference().assert_matches(*common.on_ranks(1, train), tolerance=0.3)
