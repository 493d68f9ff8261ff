"""The cost of a twin, from counting one forward pass's operations. A clock would make seeded runs differ."""

from dataclasses import dataclass

import torch
from torch import nn

from torchsure._engine.twins import Twins
from torchsure._step import calls
from torchsure._step.trace import Trace

_VIEWS = calls.RESHAPES | {"get", "t", "transpose", "permute", "expand"}
_MATRIX_PRODUCTS = {"linear", "matmul", "mm", "bmm"}
_LAYERS = {
    "multi_head_attention_forward",
    "lstm",
    "gru",
    "rnn_tanh",
    "rnn_relu",
    "addmm",
    "einsum",
    "bilinear",
}


@dataclass
class Cost:
    operations: int = 0
    elements: int = 0
    products: int = 0
    convolution_products: int = 0

    @property
    def microseconds(self) -> float:
        """Roughly, of arithmetic forward and backward on a CPU core."""
        return (self.products + self.convolution_products) / 10_000 + self.elements / 400


@dataclass(frozen=True)
class Work:
    own: Cost
    """What depends on a twin's weights."""
    shared: Cost
    """What stacked twins compute only once, such as a frozen backbone's features."""
    num_weights: int

    @property
    def all_elements(self) -> int:
        return self.own.elements + self.shared.elements

    @property
    def microseconds(self) -> float:
        return self.own.microseconds + self.num_weights / 400

    def stacking_pays(self, num_twins: int, device: torch.device) -> bool:
        """Stacking saves each twin's overhead, and costs the control's arithmetic."""
        on_cpu = device.type == "cpu"
        # A recording holds every lane's activations at once.
        if (num_twins + 1) * self.own.elements > (2**24 if on_cpu else 2**26):
            return False
        speed, operations = 1 if on_cpu else 100, self.own.operations + self.shared.operations
        own, shared = self.microseconds / speed, self.shared.microseconds / 3 / speed
        in_turn = num_twins * (500 + 80 * operations + own + shared)
        # Stacked convolutions become grouped ones, which are slower.
        grouped = self.own.convolution_products / 20_000 / speed
        return 250 + 20 * operations + shared + (num_twins + 1) * (own + grouped) < in_turn


def work_of(trace: Trace, twins: Twins) -> Work:
    own, shared = Cost(), Cost()
    for op in (op for op in trace.ops if op.name not in _VIEWS):
        output, inputs = op.outputs[0].value, [node.value for node in op.inputs]
        cost = own if op.outputs[0].trained else shared
        weights = sum(t.numel() for t in inputs if isinstance(t, nn.Parameter) and t.ndim > 1)
        # One call of an attention or a recurrent layer is many operations.
        cost.operations += max(1, 2 * len(inputs) - 5)
        cost.elements += output.numel()
        if not output.numel() or not output.ndim or "embedding" in op.name:
            continue
        if op.name.startswith("conv"):
            cost.convolution_products += output.numel() // output.shape[1] * inputs[1].numel()
        elif op.name in _MATRIX_PRODUCTS:
            cost.products += output.numel() * inputs[0].shape[-1]
        elif op.name == "scaled_dot_product_attention":
            cost.products += 2 * output.numel() * inputs[1].shape[-2]
        elif op.name in _LAYERS:
            cost.products += output.numel() // output.shape[-1] * weights
    return Work(own, shared, sum(tensor[0].numel() for tensor in twins.tensors.values()))
