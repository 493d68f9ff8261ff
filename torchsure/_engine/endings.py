"""Noticing that a hook at the end of training has put other weights into the model."""

import warnings

from torchsure._engine.results import Results
from torchsure._engine.run import Run

_NOTICE = "Other weights were put into the model as training ended, so no reading describes the model that you have."


def check_final_weights(run: Run, results: Results) -> None:
    """A model that was only cast to another type, or given other names for its weights, is let pass."""
    if (experiment := run.experiment) is None:
        return
    dtypes = {weight.dtype for weight in run.learner.module.parameters() if weight.requires_grad}
    if dtypes <= experiment.twins.dtypes and experiment.checksum() not in {*run.read_weights, None}:
        results.summary += f" {_NOTICE}"
        warnings.warn(
            f"torchsure: {_NOTICE} To average weights, use Lightning's WeightAveraging.", stacklevel=1
        )
