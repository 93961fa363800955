# A pretrained start, for tens of images a class. Add data.path=...
# Sized for a laptop; on a GPU, data.image_size=224 suits the pretrained weights better.
data:
  image_size: 96
augment:
  flip: true
model:
  backbone: resnet18.a1_in1k
  pretrained: true
optimizer:
  lr: 1e-3
train:
  steps: 300
  batch_size: 32
  eval_every: 100
  export: last  # a few validation images a class cannot rank checkpoints
