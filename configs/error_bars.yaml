# python examples/cli.py fit --config configs/error_bars.yaml
seed_everything: 0
model:
  class_path: error_bars.Curve
data:
  class_path: error_bars.Spectrum
trainer:
  max_epochs: 2000
  devices: 1
  default_root_dir: results
  callbacks:
    - class_path: torchsure.SUREEarlyStopping
      init_args:
        error_bars: sigma
