# Each of our changes taken away in turn, in the contest's settings.
output_dir: runs/study-ablation
base:
  data:
    path: /usr/share/datasets/fashion-mnist
    ratio: 0.1
    validation_share: 0.3333
    calibration_share: 0.1667
  augment:
    flip: true
    shift: 0.07  # one pixel at 14 px, and none at 7
  model.width: 24
  optimizer.lr: 3e-3
  train.steps: 5000
grid:
  setting:
    14 px: {data.image_size: 14}
    7 px: {data.image_size: 7}
    14 px with 20% wrong labels: {data.image_size: 14, data.label_noise: 0.2}
models:
  the default:
  one draw: {diffusion.draws: 1}
  no importance sampling: {diffusion.label_mix: 0}
  weighted by the rate: {diffusion.weighting: rate}
  the paper's model: {model.conditioning: all}
seeds: [0, 1]
