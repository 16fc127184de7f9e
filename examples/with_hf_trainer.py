"""Muon in Hugging Face's Trainer. Any of TrainingArguments' flags may follow.

torchrun --nproc-per-node 2 examples/with_hf_trainer.py --output_dir runs/trainer
"""

import torch
from toy import VOCABULARY, WIDTH, counting
from transformers import HfArgumentParser, LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

from muon_dist.integrations.hf import muon_factory

parser = HfArgumentParser(TrainingArguments)
parser.set_defaults(learning_rate=0.02, max_steps=10, use_cpu=not torch.cuda.is_available())
[args] = parser.parse_args_into_dataclasses()

torch.manual_seed(0)
config = LlamaConfig(
    vocab_size=VOCABULARY,
    hidden_size=WIDTH,
    intermediate_size=2 * WIDTH,
    num_hidden_layers=2,
    num_attention_heads=2,
    tie_word_embeddings=True,
)
data = [{"input_ids": row, "labels": row} for row in counting(160)]

trainer = Trainer(
    LlamaForCausalLM(config),
    args,
    train_dataset=data,
    optimizer_cls_and_kwargs=muon_factory(args),  # the only line that mentions Muon
)
trainer.train()

loss = trainer.evaluate(data[:16])["eval_loss"]
trainer.accelerator.print(f"final loss {loss:.3f}")
trainer.accelerator.wait_for_everyone()  # gloo can abort a rank that exits straight after a gather
trainer.accelerator.end_training()
