# The built-in run: generated furniture at 16³ from 32² pictures, in minutes on two CPU cores.
# `muon-dist train --help` lists every key, and any can be overridden as --section.key VALUE.
out: runs/tiny
steps: 1000
batch_size: 32
engine: ddp

data:
  path: null  # a folder from `muon-dist prepare`, or of .npz latents

model:
  width: 96
  depth: 3
  heads: 3
  mlp_width: 256
  condition_width: 96
  image_grid: 4

flow:
  target: sample
  time_mean: 2.0
  time_std: 1.5
  sample_steps: 8

optimizer:
  name: muon
  lr: 5.0e-3
  weight_decay: 0.05
  warmup_steps: 50
  decay_fraction: 0.6
  ema: 0.98
