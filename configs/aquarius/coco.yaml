# The original project's recipe, for one GPU of 32 GB. Add data.path=..., the folder that holds
# train2017/, val2017/ and annotations/. COCO has its own terms: cocodataset.org/#termsofuse
#
# For guidance and the other changes of docs/aquarius-method.md, add
#   diffusion.caption_dropout=0.1 text.normalize=true text.mask=true
data:
  image_size: 640
  min_side: 256
  crop: true
  find_copies: false
text:
  encoder: Qwen/Qwen3.5-0.8B
  max_tokens: 32
  normalize: false
  mask: false
latents:
  vae: stable-diffusion-v1-5/stable-diffusion-v1-5/vae
model:
  channels: [256, 512, 1024, 1024]
  layers_per_block: 2
  heads: 8
diffusion:
  caption_dropout: 0
  largest_weight: 1
sampling:
  solver: ddim
  steps: 20
optimizer:
  name: adamw
  lr: 2e-5  # in the original's trials 1e-4 ran away, and 5e-4 collapsed
  warmup_steps: 6000
  decay_steps: 452900
  final_lr_ratio: 0.05
train:
  steps: 260000
  latent_pixels: 64000
  batch_size: 64
  accumulation: 2
  ema_decay: 0.999
  log_every: 200
  eval_every: 10000
  checkpoint_every: 2000
evaluation:
  track_clip: true
