# TRELLIS.2's 1.3B transformer and its published recipe, with Muon at AdamW's learning rate.
# Point --data at your cached latents; without them it runs on generated shapes, as a smoke test.
out: runs/trellis2-1.3b
steps: 1000000
batch_size: 256
micro_batch_size: 8
engine: fsdp2
shard_size: 8  # shard within a node of eight GPUs, and replicate across nodes
precision: bfloat16
activation_checkpointing: true
log_every: 20
timeout_s: 1800

data:
  encoder: null  # with your own data: facebook/dinov2-large, and image_size: 224
  image_size: 64

model:
  width: 1536
  depth: 30
  heads: 12
  mlp_width: 8192
  condition_width: 1024
  image_grid: 16

flow:
  target: velocity
  time_mean: 1.0
  time_std: 1.0
  condition_dropout: 0.1
  guidance: 5.0
  sample_steps: 25

optimizer:
  lr: 1.0e-4
  weight_decay: 0.01
  momentum: 0.95
  betas: [0.9, 0.95]
  max_grad_norm: 1.0
  warmup_steps: 1000
  decay_fraction: 0.0
  ema: 0.9999

eval:
  every: 5000

checkpoint:
  every: 1000

compare:
  lrs: [5.0e-5, 1.0e-4, 2.0e-4, 4.0e-4]
