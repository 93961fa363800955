# A folder of photos, with nothing to tune. Add data.path=...
# The backbone reads each photo once, at 224 px; data.image_size=154 is twice as fast.
calibration:
  per_class: true
model:
  backbone: facebook/dinov2-small
  pretrained: true
  frozen: true
train:
  balance: true
