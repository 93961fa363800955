# The table of the original project's report: ternary, binary and float weights, with all else equal.
# This is on Fashion-MNIST, for a laptop. Get the data with: apt-get install dataset-fashion-mnist
#
# For the original's own size, on one GPU of 32 GB, with its CLIP ratio at 40,000 steps, add
#   recipe=coco base.data.path=/data/coco base.train.steps=40000 "seeds=[0]"
output_dir: runs/study-report
recipe: fashion_mnist
models:
  ternary: {model.mode: ternary}
  binary: {model.mode: binary}
  float: {model.mode: float}
seeds: [0, 1]
