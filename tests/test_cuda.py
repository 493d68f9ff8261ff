"""What only a GPU can show. Where there is one, the other callback tests run on it too."""

import pytest
import torch
from torch import nn

from tests.cases import Regressor, fit, loader, mlp, same_weights
from torchsure import SUREEarlyStopping, SUREMonitor

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize("precision", ["32-true", "16-mixed", "bf16-mixed", "64-true"])
def test_the_gpu_gives_the_cpus_figures(precision, vectorize):
    gpu, cpu = SUREMonitor(0.5, vectorize=vectorize), SUREMonitor(0.5)
    # The loss scale starts too high, so float16 skips its first steps and both must be let settle.
    fit(Regressor(), loader(), gpu, epochs=15, precision=precision)
    fit(Regressor(), loader(), cpu, epochs=15, accelerator="cpu")
    close = 1e-3 if precision == "32-true" else 0.15
    assert gpu.history["df"][-1] == pytest.approx(cpu.history["df"][-1], rel=close)


def test_the_users_weights_and_cuda_stream_are_untouched(vectorize):
    outcomes = []
    for callbacks in ([], [SUREMonitor(vectorize=vectorize)]):
        module = Regressor(lambda: mlp(nn.Dropout(0.3)))
        fit(module, loader(pin_memory=True), *callbacks, epochs=6)
        outcomes.append((module, torch.rand(1, device="cuda").item()))
    assert same_weights(outcomes[0][0], outcomes[1][0])
    assert outcomes[0][1] == outcomes[1][1]


@pytest.mark.parametrize(("first", "second"), [("cuda", "cpu"), ("cpu", "cuda")])
def test_resuming_on_another_device(first, second):
    straight, resumed = SUREEarlyStopping(), SUREEarlyStopping()
    fit(Regressor(), loader(shuffle=False), straight, epochs=6)
    half = fit(
        Regressor(), loader(shuffle=False), SUREEarlyStopping(restore_best=False), epochs=3, accelerator=first
    )
    half.save_checkpoint("half.ckpt")
    fit(Regressor(), loader(shuffle=False), resumed, epochs=6, ckpt_path="half.ckpt", accelerator=second)
    assert resumed.history["df"] == pytest.approx(straight.history["df"], rel=1e-3)
