# Several hundred prepared meshes, in about a quarter of an hour on two CPU cores:
#   muon-dist prepare MESH_DIR --out data/meshes
#   launch/torchrun.sh configs/meshes.yaml
out: runs/meshes
steps: 3000
batch_size: 32

data:
  path: data/meshes

model:
  width: 128
  depth: 4
  heads: 4
  mlp_width: 320
  condition_width: 128

flow:
  time_mean: 3.0  # mostly heavy noise, where the model must read the shape from the picture
  time_std: 2.0

optimizer:
  lr: 4.0e-3
  weight_decay: 0.1
  warmup_steps: 100
  ema: 0.995

eval:
  every: 500

checkpoint:
  every: 500
