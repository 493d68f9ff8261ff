# python examples/cli.py fit --config configs/denoise.yaml
seed_everything: 0
model:
  class_path: denoise.Prior
data:
  class_path: denoise.Picture
trainer:
  max_epochs: 2000
  devices: 1
  default_root_dir: results
  callbacks:
    - class_path: torchsure.SUREEarlyStopping
      init_args:
        noise_std: 0.1
        predict_mode: train
