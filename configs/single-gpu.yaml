# A model for one GPU, on your prepared meshes or latents: pass --data DIR.
# These are conventional settings for the size, and have not been tuned on a GPU.
out: runs/single-gpu
steps: 100000
batch_size: 64
micro_batch_size: 32
precision: bfloat16
compile: true
log_every: 50

model:
  width: 768
  depth: 12
  heads: 12
  mlp_width: 3072
  condition_width: 384
  image_grid: 8

flow:
  target: sample  # a token of a distance grid can be as wide as the model, too wide to carry noise
  time_mean: 1.0
  time_std: 1.5
  condition_dropout: 0.1
  guidance: 2.0
  sample_steps: 25

optimizer:
  lr: 5.0e-4
  weight_decay: 0.05
  momentum: 0.95
  warmup_steps: 500
  decay_fraction: 0.3
  ema: 0.999

eval:
  every: 2000

checkpoint:
  every: 2000

compare:
  lrs: [1.0e-4, 2.5e-4, 5.0e-4, 1.0e-3, 2.0e-3]
