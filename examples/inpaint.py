"""Fill in a noisy picture that lacks half its pixels, by an image prior in a plain PyTorch loop."""

import argparse
import copy
from pathlib import Path

import torch
from denoise import Picture, hourglass, show

from torchsure import SURETracker


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a smaller picture and fewer steps")
    parser.add_argument("--out", type=Path, default="results")
    arguments = parser.parse_args(argv)
    picture, steps = (Picture(size=24), 10) if arguments.quick else (Picture(), 1500)

    torch.manual_seed(0)
    code, seen = picture.code[None], torch.rand(picture.noisy.shape) < 0.5
    measured = picture.noisy[None] * seen
    network = hourglass()
    optimizer = torch.optim.Adam(network.parameters(), lr=0.01)

    def loss_fn(network, measured):
        # Any operator may stand where the mask does: a blur, a Radon or a Fourier transform.
        return (network(code) * seen - measured).square().mean()

    # Neither the noise level nor the mask is given. Batch norm stays in train mode when this network predicts.
    sure = SURETracker(network, optimizer, [measured], loss_fn, predict_mode="train")
    for _ in range(steps):
        sure.step(measured)
        if sure.end_epoch():
            break
    last = copy.deepcopy(network)
    sure.restore_best()

    panels = {
        "measured": measured[0],
        f"chosen by SURE, step {sure.best_step}": network(code)[0],
        f"last, step {sure.history['step'][-1]}": last(code)[0],
    }
    show(panels, picture.clean, arguments.out / "inpaint.png")


if __name__ == "__main__":
    main()
