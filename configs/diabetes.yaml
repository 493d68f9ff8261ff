# python examples/cli.py fit --config configs/diabetes.yaml
seed_everything: 0
model:
  class_path: diabetes.Network
data:
  class_path: diabetes.Diabetes
trainer:
  max_epochs: 300
  devices: 1
  default_root_dir: results
  callbacks:
    - class_path: torchsure.SUREEarlyStopping
