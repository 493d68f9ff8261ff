"""What monitoring costs, as ratios of wall-clock times taken in one run. Prints Markdown tables.

python -m benchmarks.speed [targets untuned alternatives ddp memory] [--quick] [--device cuda]
"""

import argparse
import contextlib
import dataclasses
import io
import logging
import statistics
import tempfile
import time
import warnings

import lightning as L
import torch

from benchmarks import speed_alternatives, speed_memory
from benchmarks.speed_cases import TARGETS, UNTUNED, Case
from torchsure import SUREMonitor, SURETracker

BARE = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}


class Stopwatch(L.Callback):
    """Times a fit from inside, which leaves out the seconds that a spawn takes to import torch."""

    def on_fit_start(self, trainer, module):
        self.start = time.perf_counter()

    def on_fit_end(self, trainer, module):
        trainer.callback_metrics["seconds"] = torch.tensor(time.perf_counter() - self.start)


class Timer:
    def __init__(self, device: str) -> None:
        self.device = device

    def fit(self, module, *loaders, epochs: int, callbacks=(), bare: bool = False, **options) -> float:
        """Seconds for a fit under Lightning's default Trainer: progress bar, TensorBoard and checkpoints."""
        logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
        with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
            options = {"devices": 1, "enable_model_summary": False} | (BARE if bare else {}) | options
            trainer = L.Trainer(
                accelerator=self.device,
                max_epochs=epochs,
                callbacks=[*callbacks, Stopwatch()],
                default_root_dir=folder,
                **options,
            )
            trainer.fit(module, *loaders)
        return trainer.callback_metrics["seconds"].item()

    def case(self, case: Case, *callbacks, **options) -> float:
        torch.manual_seed(0)
        return self.fit(*case.build(), epochs=case.epochs, callbacks=callbacks, bare=case.bare, **options)


def plain_loop(case: Case, tracked: bool) -> float:
    """Seconds for the same epochs with no Lightning, with or without ``SURETracker``."""
    torch.manual_seed(0)
    module, loader, *_ = case.build()
    optimizer, start = module.configure_optimizers(), time.perf_counter()

    def loss_fn(model, batch):
        return torch.nn.functional.mse_loss(model(batch[0]), batch[1])

    sure = SURETracker(module, optimizer, loader, loss_fn, verbose=False, **case.monitor) if tracked else None
    for _ in range(case.epochs):
        for batch in loader:
            if sure is None:
                optimizer.zero_grad()
                loss_fn(module, batch).backward()
                optimizer.step()
            else:
                sure.step(batch)
        if sure is not None:
            sure.end_epoch()
    return time.perf_counter() - start


def spread(ratios: list[float]) -> str:
    return f"{statistics.median(ratios):.2f}× ({min(ratios):.2f}–{max(ratios):.2f})"


def paired(timer: Timer, cases: dict[str, Case], repeats: int, in_loop: bool = False, **options) -> None:
    columns = ["Work", "Probes, folds", "Epochs", "Path", "Plain fit", "Callback over plain"]
    columns += ["Target", "Plain loop", "`SURETracker` over that"] if in_loop else []
    print("|", " | ".join(columns), "|\n" + "|---" * len(columns) + "|")
    for name, case in cases.items():
        plain, ratios, loops, loop_ratios = [], [], [], []
        for _ in range(repeats):
            monitor = SUREMonitor(verbose=False, **case.monitor)
            plain.append(timer.case(case, **options))
            ratios.append(timer.case(case, monitor, **options) / plain[-1])
            if in_loop:
                loops.append(plain_loop(case, tracked=False))
                loop_ratios.append(plain_loop(case, tracked=True) / loops[-1])
        twins = monitor.state_dict()["run"]["identity"]
        cells = [name, f"{twins['num_probes']}, {twins['folds']}", case.epochs, monitor.path]
        cells += [f"{statistics.median(plain):.1f} s", spread(ratios)]
        cells += [case.target, f"{statistics.median(loops):.1f} s", spread(loop_ratios)] if in_loop else []
        print("|", " | ".join(map(str, cells)), "|", flush=True)
    print()


def main() -> None:
    parts = ("targets", "untuned", "alternatives", "ddp", "memory")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=parts, help=" ".join(parts))
    parser.add_argument("--quick", action="store_true", help="one repeat of a fifth of the epochs")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(parts):
        parser.error(f"unknown parts {sorted(unknown)}; choose from {parts}")
    warnings.simplefilter("ignore")
    timer, repeats = Timer(arguments.device), 1 if arguments.quick else arguments.repeats

    def sized(cases: dict[str, Case]) -> dict[str, Case]:
        divisor = 5 if arguments.quick else 1
        return {
            name: dataclasses.replace(case, epochs=max(1, case.epochs // divisor))
            for name, case in cases.items()
        }

    small = next(iter(TARGETS.values()))
    for case in TARGETS.values():  # imports and kernel choices would fall on whichever fit came first
        timer.case(dataclasses.replace(case, epochs=1), SUREMonitor(verbose=False, **case.monitor))
    if "targets" in arguments.parts:
        paired(timer, sized(TARGETS), repeats, in_loop=True)
    if "untuned" in arguments.parts:
        paired(timer, sized(UNTUNED), repeats)
    if "ddp" in arguments.parts:
        case = dataclasses.replace(small, bare=True, target=None)
        paired(
            Timer("cpu"),
            sized({"DDP, two processes, bare Trainer": case}),
            repeats,
            strategy="ddp_spawn",
            devices=2,
        )
    if "alternatives" in arguments.parts:
        speed_alternatives.choosing_a_model(timer, arguments.quick)
        speed_alternatives.df_curve(timer, sized({"": small})[""])
    if "memory" in arguments.parts:
        speed_memory.report(arguments.quick)


if __name__ == "__main__":
    main()
