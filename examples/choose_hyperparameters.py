"""Choose a network's width and weight decay by SURE, with no validation split.

Candidates are comparable only at one noise level, so it is estimated once, beforehand.
"""

import argparse
import itertools
import logging

import lightning as L
from diabetes import Diabetes, Network

from torchsure import SUREEarlyStopping, noise, smoothers


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="fewer candidates and epochs")
    quick = parser.parse_args(argv).quick
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)

    data = Diabetes()
    x, y = data.train[:, :-1], data.train[:, -1]
    line = smoothers.LeastSquares(x)
    noise_std = noise.from_residuals(y, line(y), line.df)
    print(f"{'width':>6}{'weight decay':>14}{'epoch':>7}{'df':>7}{'SURE':>8}{'error on unseen rows':>22}")
    risks = {}
    for width, weight_decay in itertools.product([8] if quick else [8, 32, 128], [0, 0.01, 0.1]):
        L.seed_everything(0, verbose=False)
        network, stop = Network(width, weight_decay), SUREEarlyStopping(noise_std=noise_std, verbose=False)
        L.Trainer(max_epochs=5 if quick else 200, callbacks=[stop], barebones=True, devices=1).fit(
            network, data
        )
        best = stop.history.at(stop.best_epoch)
        risks[width, weight_decay] = best["risk"]
        print(
            f"{width:6}{weight_decay:14}{stop.best_epoch:7}{best['df']:7.1f}{best['risk']:8.3f}"
            f"{data.unseen_error(network):22.3f}"
        )
    print("SURE chooses width {} and weight decay {}.".format(*min(risks, key=risks.get)))


if __name__ == "__main__":
    main()
