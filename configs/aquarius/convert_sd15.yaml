# Stable Diffusion 1.5 on one GPU of 40 GB. It has never run on a GPU; docs/convert.md
# estimates its memory and time.
#   discreta aquarius convert stable-diffusion-v1-5/stable-diffusion-v1-5 \
#       --out runs/sd15 --prompts prompts.txt --config convert_sd15
conversion:
  samples: 20000
  calibration: 32
  max_mb: 240
teacher:
  steps: 16
optimizer:
  lr: 2.5e-5
train:
  steps: 20000
  batch_size: 32
  accumulation: 8
  ema_decay: 0.995
  eval_every: 1000
  checkpoint_every: 1000
