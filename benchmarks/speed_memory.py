"""The memory that monitoring adds, each fit in a fresh process. Needs Linux."""

import logging
import multiprocessing
import os
import re
import warnings
from pathlib import Path

import lightning as L
import psutil

from benchmarks.speed_cases import mlp, table
from torchsure import SUREMonitor

WIDTH = 2048
ONE_COPY = 3 * 4 * sum(p.numel() for p in mlp(width=WIDTH).parameters())  # weights and Adam's two moments

CASES = {
    f"{WIDTH}×{WIDTH} network ({ONE_COPY / 1e6:.0f} MB with Adam's state), 2 probes": (WIDTH, 64, 32, 2, 2),
    "the same, 8 probes": (WIDTH, 64, 32, 8, 2),
    "64×64 network, 8 probes, 30 epochs": (64, 400, 32, 8, 30),
    "the same, 300 epochs": (64, 400, 32, 8, 300),
    "100,000 rows, 1 probe": (64, 100_000, 4096, 1, 1),
    "1,000,000 rows, 1 probe": (64, 1_000_000, 4096, 1, 1),
    "3,000,000 rows, 1 probe": (64, 3_000_000, 4096, 1, 1),
}


class Resident(L.Callback):
    def on_train_epoch_end(self, trainer, module):
        self.bytes = psutil.Process().memory_info().rss


def _measure(width, count, batch_size, probes, epochs) -> tuple[int, int]:
    warnings.simplefilter("ignore")
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    resident = Resident()
    callbacks = [SUREMonitor(num_probes=probes, verbose=False), resident] if probes else [resident]
    trainer = L.Trainer(accelerator="cpu", max_epochs=epochs, callbacks=callbacks, barebones=True)
    trainer.fit(*table(lambda: mlp(width=width), count, batch_size=batch_size)())
    # getrusage would report the parent's peak.
    peak = re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())
    return resident.bytes, int(peak[1]) * 1024


def report(quick: bool) -> None:
    # glibc would otherwise keep freed blocks, and the figures would show its habits.
    os.environ["MALLOC_MMAP_THRESHOLD_"] = "65536"
    print("| Work | Held between epochs | At the peak |\n|---|---|---|")
    with multiprocessing.get_context("spawn").Pool(2, maxtasksperchild=1) as pool:
        for name, (width, count, batch_size, probes, epochs) in list(CASES.items())[: 1 if quick else None]:
            jobs = [(width, count, batch_size, number, epochs) for number in (0, probes)]
            plain, monitored = pool.starmap(_measure, jobs, chunksize=1)
            print(
                f"| {name} |",
                *(f"{(b - a) / 1e6:.0f} MB |" for a, b in zip(plain, monitored, strict=True)),
                flush=True,
            )
