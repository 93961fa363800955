# Fine-tuning. Add model.init_from=..., an earlier run or model, and data.path=...
# The architecture and the encoders are the earlier model's.
optimizer:
  lr: 2e-4  # for a small model; the 558M one needs 2e-5 or less
train:
  steps: 500
  eval_every: 100
