# The paper's table in small: two resolutions and two data ratios of Fashion-MNIST.
# For your own data, add base.data.path=...
output_dir: runs/study-paper
base:
  data.path: /usr/share/datasets/fashion-mnist
  augment.flip: true
  train: {steps: 800, batch_size: 32, eval_every: 400, checkpoint_every: 400}
grid:
  resolution:
    14 px: {data.image_size: 14}
    7 px: {data.image_size: 7}
  data:
    20%: {data.ratio: 0.2}
    5%: {data.ratio: 0.05}
models:
  DiDiRN-18: {model: {backbone: didirn18, width: 32, conditioning: all}}
  same stem: {model: {backbone: didirn18, width: 32, objective: cross_entropy}}
  stock ResNet-18: {model: {backbone: resnet18, objective: cross_entropy}}
seeds: [0, 1]
