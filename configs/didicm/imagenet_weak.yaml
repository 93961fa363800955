# The paper's weak-augmentation recipe, for 8 GPUs of 40 GB. Add data.path=..., and for the
# paper's other settings data.image_size=56 or data.ratio=0.25.
# On GPUs of 24 GB, add train.accumulation=2, which halves the batch that BatchNorm sees.
data:
  image_size: 224
  crop_rule: timm
  crop: 0.875
  find_copies: false
  calibration_share: 0
model:
  backbone: didirn50
  conditioning: all
diffusion:
  min_time: 1e-5
augment:
  flip: true
  shift: 0
  min_area: 0.08
  color_jitter: 0.4
optimizer:
  name: lamb
  lr: 2e-3
  scale_by_ratio: true
  warmup_epochs: 5
train:
  batch_size: 1024
  epochs: 600
  ema_decay: 0
  eval_every: 2500
  checkpoint_every: 2500
