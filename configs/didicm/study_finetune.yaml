# The finetune recipe against cross-entropy, on 50 Fashion-MNIST images a class, of which 40 train.
output_dir: runs/study-finetune
base:
  data: {path: /usr/share/datasets/fashion-mnist, ratio: 0.00834, image_size: 96}
  augment.flip: true
  model: {backbone: resnet18.a1_in1k, pretrained: true}
  train: {steps: 300, batch_size: 32, eval_every: 100}
models:
  DiDiCM:
  cross-entropy: {model.objective: cross_entropy}
learning_rates: [3e-4, 1e-3, 3e-3]
seeds: [0, 1, 2]
