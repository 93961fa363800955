# The row of the paper's table in which DiDiCM gains most: 56 px, a quarter of the data, and weak
# augmentation. Add base.data.path=...; docs/gpu.md fits it to the time that you have on one GPU.
output_dir: runs/study-low-resolution
recipe: imagenet_weak
base:
  data: {image_size: 56, ratio: 0.25}
models:
  DiDiRN: {model.backbone: didirn50}
  same stem: {model: {backbone: didirn50, objective: cross_entropy, conditioning: head}}
  stock ResNet: {model: {backbone: resnet50, objective: cross_entropy, conditioning: head}}
