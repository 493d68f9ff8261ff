"""How far below the best step each stop leaves a denoised picture."""

import itertools
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.func import functional_call

from benchmarks.pictures import NETWORKS, PICTURES, PictureNetwork, add_noise, load_picture
from benchmarks.reporting import losses, means_by, verdict
from benchmarks.tracking import track

NOISE_LEVELS = (0.1, 0.2, 0.05)
SETTINGS = {"convolutional": dict(width=32), "coordinate": dict(width=64, cycles=4.0, lr=0.0005)}
WINDOW = 100
TARGETS = {"given": 0.25, "estimated": 0.35}


def cases(quick: bool, device: str) -> list[dict[str, Any]]:
    """Every picture with each network, the noise levels taken in turn."""
    size, steps = (32, 110) if quick else (64, 1500)
    pairs = itertools.product(PICTURES[: 1 if quick else None], NETWORKS)
    return [
        dict(picture=picture, network=network, noise=NOISE_LEVELS[seed % len(NOISE_LEVELS)])
        | dict(sigma=sigma, seed=seed, size=size, steps=steps, device=device)
        for seed, (picture, network) in enumerate(pairs)
        for sigma in TARGETS
    ]


class Watch:
    """The error against the clean picture, and the variance of the last outputs (Wang et al. 2021)."""

    def __init__(self, inputs: Tensor, clean: Tensor) -> None:
        self.inputs, self.clean = inputs, clean
        self.outputs = clean.new_zeros(WINDOW, *clean.shape)
        self.variances: list[float] = []

    @torch.no_grad()
    def __call__(self, network: PictureNetwork) -> float:
        # Batch norm stays in train mode, and must not move the model's own statistics.
        buffers = {name: buffer.clone() for name, buffer in network.named_buffers()}
        output = self.outputs[len(self.variances) % WINDOW] = functional_call(network, buffers, self.inputs)
        variance = (self.outputs - self.outputs.mean(dim=0)).square().mean()
        error, variance = torch.stack([(output - self.clean).square().mean(), variance]).tolist()
        self.variances.append(variance if len(self.variances) + 1 >= WINDOW else np.inf)
        return error


def well_past_the_best(errors: list[float]) -> bool:
    return len(errors) > 2 * np.argmin(errors) + 2 * WINDOW


def measure(
    picture: str, network: str, noise: float, sigma: str, seed: int, size: int, steps: int, device: str
) -> dict[str, Any]:
    torch.manual_seed(seed)
    module, clean = NETWORKS[network](**SETTINGS[network]), load_picture(picture, size)
    watch = Watch(*(part.to(device) for part in module.batch(clean)))
    loader, given = module.loader(add_noise(clean, noise, seed)), noise if sigma == "given" else None
    run = track(
        module, loader, steps, watch, well_past_the_best, device, noise_std=given, predict_mode="train"
    )
    below = 10 * np.log10(np.array(run.errors) / min(run.errors))
    fitted = np.flatnonzero(run.stop.history["train_mse"] <= noise**2)
    return {
        "torchsure": below[run.chosen],
        "windowed variance": below[np.argmin(watch.variances)],
        "discrepancy": below[fitted[0] if len(fitted) else -1],
        "σ̂/σ": run.reading["noise_std"] / noise,
        "best step": int(below.argmin()),
        "chosen step": run.chosen,
        "steps run": len(below),
    }


def report(results: pd.DataFrame) -> list[str]:
    methods = ["torchsure", "windowed variance", "discrepancy"]
    lines = [f"dB below the best step, over {len(results)} runs", means_by(results, "sigma", methods)]
    given, estimated = (results[results["sigma"] == sigma].set_index("seed") for sigma in TARGETS)
    pairs = given.assign(given=given["torchsure"], estimated=estimated["torchsure"])
    pairs["σ̂/σ"] = estimated["σ̂/σ"]
    columns = [*TARGETS, *methods[1:], "σ̂/σ"]
    lines += [means_by(pairs, key, columns) for key in ("network", "noise", "picture")]
    for sigma, runs in results.groupby("sigma", sort=False):
        ours, theirs = runs["torchsure"].mean(), runs["windowed variance"].mean()
        claim = f"σ {sigma}: {ours:.2f} dB, against {TARGETS[sigma]} and half of {theirs:.2f}"
        lines.append(verdict(claim, ours <= min(TARGETS[sigma], theirs / 2)))
        lines += [losses(runs, ["picture", "network", "noise"], "torchsure", other) for other in methods[1:]]
    return lines
