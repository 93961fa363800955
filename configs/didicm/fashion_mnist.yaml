# Fashion-MNIST on a laptop. Get the data with: apt-get install dataset-fashion-mnist
data:
  path: /usr/share/datasets/fashion-mnist
augment:
  flip: true
optimizer:
  lr: 3e-3
train:
  steps: 4000
