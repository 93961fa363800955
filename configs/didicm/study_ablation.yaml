# Each of our changes taken away in turn, in the contest's clean settings and in a short run.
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
    14 px for 800 steps: {data.image_size: 14, train.steps: 800}
models:
  DiDiCM:
  one draw: {diffusion.draws: 1}
  weighted by the rate: {diffusion.weighting: rate}
  no importance sampling: {diffusion.label_mix: 0}
  no dropout: {model.dropout: 0}
  no late epochs: {train.early_epochs: 1000}
  the paper's model: {model.conditioning: all}
  cross-entropy with the dropout: {model.objective: cross_entropy, model.dropout: 0.15}
seeds: [0, 1]
