"""Turning a step's own noise off. Jittered or dropped inputs are not what the user will predict from."""

from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from torchsure._step import calls

_DROPOUTS = {"dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout", "feature_alpha_dropout"}
_MEANS = {"randn": 0.0, "randn_like": 0.0, "rand": 0.5, "rand_like": 0.5}
_CALMED = {*_MEANS, "normal", "uniform", "randperm"}
_OTHER_DRAWS = {"randint", "randint_like", "bernoulli", "multinomial", "poisson", "random", "exponential"}
_OTHER_DRAWS |= {"sample_dirichlet", "standard_gamma", "gumbel_softmax", "cauchy", "log_normal"}


class Calm(TorchFunctionMode):
    """Gives each of torch's random draws its mean, and each shuffle the identity."""

    def __init__(self, within_forward: bool) -> None:
        """Noise ``within_forward`` is the network's own, and the user's predictions have it too."""
        super().__init__()
        self._within_forward = within_forward
        self.added_noise = False
        """Whether anything but dropout was drawn."""
        self.left_random = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = calls.name_of(func), kwargs or {}
        is_random = name in _DROPOUTS or name in _CALMED or name in _OTHER_DRAWS
        if not is_random or (not self._within_forward and calls.is_within_forward()):
            return func(*args, **kwargs)
        if name in _DROPOUTS:
            return args[0]
        self.added_noise = True
        self.left_random |= name in _OTHER_DRAWS
        drawn = func(*args, **kwargs)
        if name in _OTHER_DRAWS:
            return drawn
        if name == "randperm":
            return torch.arange(len(drawn)).to(drawn)
        bounds = args[1:] if calls.is_in_place(func) else args
        if name == "normal":
            mean = bounds[0] if bounds else kwargs.get("mean", 0.0)
        elif name == "uniform":
            mean = ((*bounds, kwargs.get("from", 0.0))[0] + (*bounds[1:], kwargs.get("to", 1.0))[0]) / 2
        else:
            mean = _MEANS[name]
        return drawn.zero_().add_(mean)
