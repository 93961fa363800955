# The paper's strong-augmentation recipe, for 8 GPUs of 80 GB. Add data.path=..., and for the
# paper's other settings data.image_size=56 or data.ratio=0.25.
# On GPUs of 40 GB, add train.accumulation=2, which halves the batch that BatchNorm sees.
data:
  image_size: 224
  crop_rule: timm
  crop: 0.875
  find_copies: false
  calibration_share: 0
model:
  backbone: didirn50
  conditioning: all
  label_smoothing: 0.1
diffusion:
  min_time: 1e-5
augment:
  flip: true
  shift: 0
  min_area: 0.08
  rand_augment: rand-m7-mstd0.5-inc1
  mixup: 0.2
  cutmix: 1.0
  repeats: 3
optimizer:
  name: lamb
  lr: 3.5e-3
  warmup_epochs: 5
train:
  batch_size: 2048
  epochs: 600
  ema_decay: 0
  eval_every: 2500
  checkpoint_every: 2500
