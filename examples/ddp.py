"""The diabetes network on two CPU processes. Both stop together, and the history comes back to this one."""

import argparse

import lightning as L
from diabetes import Diabetes, Network

from torchsure import SUREEarlyStopping


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="fewer epochs")
    epochs = 3 if parser.parse_args(argv).quick else 300

    L.seed_everything(0)
    network, data, stop = Network(), Diabetes(batch_size=16), SUREEarlyStopping()
    options = {"accelerator": "cpu", "devices": 2, "strategy": "ddp_spawn", "logger": False}
    L.Trainer(max_epochs=epochs, callbacks=[stop], enable_checkpointing=False, **options).fit(network, data)
    print(stop.history.to_dataframe()[["epoch", "df", "train_mse", "risk"]].iloc[::5].to_string(index=False))
    print(f"Epoch {stop.best_epoch} was kept. Its error on unseen rows is {data.unseen_error(network):.3f}.")


if __name__ == "__main__":
    main()
