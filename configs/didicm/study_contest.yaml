# DiDiCM against cross-entropy on 3,000 Fashion-MNIST images, for long enough to overfit.
# The tables' "tempered" columns are the third opponent, temperature scaling.
output_dir: runs/study-contest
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
  train.steps: 5000
grid:
  setting:
    14 px: {data.image_size: 14}
    7 px: {data.image_size: 7}
    14 px with 20% wrong labels: {data.image_size: 14, data.label_noise: 0.2}
models:
  DiDiCM:
  cross-entropy: {model.objective: cross_entropy}
  label smoothing: {model.objective: cross_entropy, model.label_smoothing: 0.1}
learning_rates: [1e-3, 3e-3, 1e-2]
seeds: [0, 1, 2]
