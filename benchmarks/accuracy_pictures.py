"""How far below the best step each stop leaves a restored picture."""

from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.func import functional_call
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.picture_problems import PROBLEMS
from benchmarks.pictures import PictureNetwork
from benchmarks.reporting import losses, markdown, mean_and_error, verdict
from benchmarks.tracking import track

WINDOWS = (10, 25, 50, 100)


def cases(quick: bool, device: str) -> list[dict[str, Any]]:
    """Every picture of every problem. A quick run takes one small picture of each."""
    return [
        dict(problem=name, picture=picture, seed=seed, device=device)
        | (dict(size=48, steps=12) if quick else dict(size=problem.size, steps=problem.steps))
        for name, problem in PROBLEMS.items()
        for seed, picture in enumerate(list(problem.levels)[: 1 if quick else None])
    ]


class WindowedVariance:
    """The step at which the last ``window`` outputs vary least (Wang et al. 2021), from running sums."""

    def __init__(self, window: int) -> None:
        self.window, self.outputs = window, []
        self.total, self.squares = 0.0, 0.0
        self.variances: list[float] = []

    def add(self, output: Tensor) -> None:
        self.outputs.append(output)
        self.total, self.squares = self.total + output, self.squares + output.square().mean()
        if len(self.outputs) > self.window:
            oldest = self.outputs.pop(0)
            self.total, self.squares = self.total - oldest, self.squares - oldest.square().mean()
        variance = self.squares / self.window - (self.total / self.window).square().mean()
        self.variances.append(float(variance) if len(self.outputs) == self.window else np.inf)

    @property
    def chosen(self) -> int:
        return int(np.argmin(self.variances))


class Watch:
    """Returns the error against the clean picture, and shows each output to the windows."""

    def __init__(self, inputs: Tensor, clean: Tensor) -> None:
        self.inputs, self.clean = inputs, clean
        self.windows = [WindowedVariance(window) for window in WINDOWS]

    @torch.no_grad()
    def __call__(self, network: PictureNetwork) -> float:
        # Batch norm stays in train mode, and must not move the model's own statistics.
        buffers = {name: buffer.clone() for name, buffer in network.named_buffers()}
        output = functional_call(network, buffers, self.inputs).double()
        for window in self.windows:
            window.add(output)
        return float((output - self.clean).square().mean())


def well_past_the_best(errors: list[float]) -> bool:
    return len(errors) > 2 * np.argmin(errors) + max(WINDOWS)


def measure(problem: str, picture: str, seed: int, size: int, steps: int, device: str) -> dict[str, Any]:
    setting = PROBLEMS[problem]
    module, inputs, measurements, clean = setting.build(picture, seed, size)
    loader, watch = (
        DataLoader(TensorDataset(inputs, measurements)),
        Watch(inputs.to(device), clean.to(device)),
    )
    given = setting.given(setting.levels[picture])
    run = track(module, loader, steps, watch, well_past_the_best, device, predict_mode="train", **given)
    below = 10 * np.log10(np.array(run.errors) / min(run.errors))
    return {
        # With no step chosen, the user is left with the last.
        "torchsure": below[-1 if run.chosen is None else run.chosen],
        **{f"window {window.window}": below[window.chosen] for window in watch.windows},
        "last step": below[-1],
        "best PSNR": -10 * np.log10(min(run.errors)),
        "best step": int(below.argmin()),
        "chosen step": run.chosen,
        "steps run": len(below),
    }


def report(results: pd.DataFrame) -> list[str]:
    rows, verdicts, scored = {}, [], []
    for name, runs in results.groupby("problem", sort=False):
        # Hindsight favours the alternative: each problem gets the window that did best on it.
        window = min(WINDOWS, key=lambda window: runs[f"window {window}"].mean())
        scored.append(runs := runs.assign(**{"windowed variance": runs[f"window {window}"]}))
        rows[name] = {
            "runs": len(runs),
            **{key: mean_and_error(runs[key]) for key in ("torchsure", "windowed variance", "last step")},
            "window": window,
            "best PSNR": f"{runs['best PSNR'].mean():.1f}",
        }
        ours, theirs, target = (
            runs["torchsure"].mean(),
            runs["windowed variance"].mean(),
            PROBLEMS[name].target,
        )
        verdicts.append(verdict(f"{name}: {ours:.2f} dB, against {target}", ours <= target))
        verdicts.append(
            verdict(f"{name}: against half of windowed variance's {theirs:.2f}", ours <= theirs / 2)
        )
    return [
        f"dB below the best step, over {len(results)} runs",
        markdown(pd.DataFrame.from_dict(rows, orient="index").rename_axis("problem")),
        "\n".join(verdicts),
        losses(pd.concat(scored), ["problem", "picture"], "torchsure", "windowed variance"),
    ]
