"""The memory that monitoring adds, each fit in a fresh process. Needs Linux."""

import logging
import multiprocessing
import os
import re
import tempfile
import warnings
from pathlib import Path

import lightning as L
import psutil

from benchmarks.speed_cases import FROZEN, mlp, table
from torchsure import SUREMonitor

WIDTH = 2048
ONE_COPY = 3 * 4 * sum(p.numel() for p in mlp(width=WIDTH).parameters())  # weights and Adam's two moments

CASES = {
    f"{WIDTH}×{WIDTH} network ({ONE_COPY / 1e6:.0f} MB with Adam's state)": (
        table(lambda: mlp(width=WIDTH), 64),
        2,
    ),
    "A head on a frozen 41 MB backbone": (FROZEN, 2),
    "64×64 network, 30 epochs": (table(), 30),
    "the same, 300 epochs": (table(), 300),
    "100,000 rows": (table(count=100_000, batch_size=4096), 1),
    "1,000,000 rows": (table(count=1_000_000, batch_size=4096), 1),
}


class Resident(L.Callback):
    def on_train_epoch_end(self, trainer, module):
        self.bytes = psutil.Process().memory_info().rss


def _measure(name: str, monitored: bool) -> tuple[int, int, int]:
    """Bytes held between epochs and at the peak, above those after the imports, and those of a checkpoint."""
    warnings.simplefilter("ignore")
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    options = dict(accelerator="cpu", logger=False, enable_progress_bar=False, enable_checkpointing=False)
    # A first fit imports and initialises much that belongs to neither side.
    L.Trainer(
        max_epochs=1, callbacks=[SUREMonitor(verbose=False)], enable_model_summary=False, **options
    ).fit(*table()())
    (build, epochs), resident, before = CASES[name], Resident(), psutil.Process().memory_info().rss
    callbacks = [SUREMonitor(verbose=False), resident] if monitored else [resident]
    trainer = L.Trainer(max_epochs=epochs, callbacks=callbacks, enable_model_summary=False, **options)
    trainer.fit(*build())
    with tempfile.TemporaryDirectory() as folder:
        trainer.save_checkpoint(file := Path(folder, "run.ckpt"))
        stored = file.stat().st_size
    # getrusage would report the parent's peak.
    peak = re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())
    return resident.bytes - before, int(peak[1]) * 1024 - before, stored


def report(quick: bool) -> None:
    # glibc would otherwise keep freed blocks, and the figures would show its habits.
    os.environ["MALLOC_MMAP_THRESHOLD_"] = "65536"
    print("| MB, plain and monitored | Held between epochs | At the peak | A checkpoint |\n|---|---|---|---|")
    with multiprocessing.get_context("spawn").Pool(2, maxtasksperchild=1) as pool:
        for name in list(CASES)[: 2 if quick else None]:
            plain, monitored = pool.starmap(_measure, [(name, False), (name, True)], chunksize=1)
            cells = (f"{a / 1e6:.1f}, {b / 1e6:.1f} |" for a, b in zip(plain, monitored, strict=True))
            print(f"| {name} |", *cells, flush=True)
