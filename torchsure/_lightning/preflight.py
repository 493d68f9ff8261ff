"""Refusals that need no training step."""

import inspect
from typing import Any

from torchsure._lightning import stock
from torchsure._lightning.averaging import averaging_callbacks
from torchsure._lightning.packages import is_lightning
from torchsure.errors import UnsupportedSetupError


def check_trainer(trainer: Any, every_n_epochs: int) -> None:
    """Raise for every problem at once."""
    problems = stock.problems(trainer, every_n_epochs)
    strategy, module = trainer.strategy, trainer.lightning_module
    whole_model = is_lightning(strategy, "SingleDeviceStrategy", "DDPStrategy")
    if not whole_model or is_lightning(
        strategy, "DeepSpeedStrategy", "SingleDeviceXLAStrategy", "XLAStrategy"
    ):
        problems.append(
            f"{type(strategy).__name__} does not keep a whole, plain model in each process, so no twin can "
            "stand in for it. Use one device, or strategy='ddp'."
        )
    elif getattr(strategy, "_ddp_kwargs", {}).get("static_graph"):
        problems.append(
            "DDP's static_graph would count the twins' backward passes as the model's. Leave it out."
        )
    if "dataloader_iter" in inspect.signature(module.training_step).parameters:
        problems.append(
            "training_step takes dataloader_iter, so callbacks never see its batch. Take batch instead."
        )
    averagers = averaging_callbacks(trainer)
    if len(averagers) > 1:
        problems.append(
            "Several callbacks average the weights, and only one average can reach you. Keep one."
        )
    has_batch_norm = any(getattr(part, "running_mean", None) is not None for part in module.modules())
    if has_batch_norm and any(is_lightning(callback, "StochasticWeightAveraging") for callback in averagers):
        problems.append(
            "StochasticWeightAveraging finds its batch-norm statistics only after the last epoch, so no earlier "
            "reading could describe its model. Use WeightAveraging, which averages them too."
        )
    if any(is_lightning(callback, "ModelPruning") for callback in trainer.callbacks):
        problems.append(
            "ModelPruning chooses weights to remove by looking at the fit, which the twins cannot repeat. "
            "Remove it, and prune after the fit."
        )
    if problems:
        raise UnsupportedSetupError("\n".join(problems))
