# A small latent model for your own captioned pictures, on one GPU of 8 GB. Add data.path=...
# On a laptop, leave this recipe out: the defaults train in pixels, at up to 64 px.
data:
  image_size: 320
  min_side: 192
latents:
  vae: stabilityai/sd-vae-ft-mse
model:
  channels: [128, 256, 384]
optimizer:
  lr: 2e-4
train:
  steps: 30000
  ema_decay: 0.999
  eval_every: 2000
  checkpoint_every: 2000
