# Fashion-MNIST on a laptop. Get the data with: apt-get install dataset-fashion-mnist
data:
  path: /usr/share/datasets/fashion-mnist
model:
  channels: [64, 64]
train:
  steps: 2000
evaluation:
  count: 1000
