# Add after any other config to watch a run without stopping it. Every argument is shown with its default.
# SUREEarlyStopping takes these too, and patience: null, restore_best: true and min_delta: 0.0.
# python examples/cli.py fit --config configs/diabetes.yaml --config configs/monitor.yaml
trainer:
  callbacks:
    - class_path: torchsure.SUREMonitor
      init_args:
        noise_std: null
        num_probes: null
        seed: 0
        folds: null
        groups: null
        every_n_epochs: 1
        every_n_steps: null
        target: null
        inputs: null
        predict_fn: null
        predict_mode: eval
        mask: null
        missing_value: null
        error_bars: null
        noise_gain: null
        noise_correlation: null
        sample_id: null
        vectorize: null
        verbose: true
