# A pretrained start, for tens of images a class. Add data.path=...
# Photos train at the backbone's 224 px; on a laptop, data.image_size=112 is four times as fast.
model:
  backbone: resnet18.a1_in1k
  pretrained: true
  conditioning: bayes  # the head is fitted first, as in the recipe photos
optimizer:
  lr: 1e-3
train:
  steps: 300
  batch_size: 32
  eval_every: 100
  export: last  # a few validation images a class cannot rank checkpoints
