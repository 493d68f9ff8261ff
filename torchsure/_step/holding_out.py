"""Letting a twin take the user's step as if some rows were not in the batch.

A mask of the held-out values travels with the targets through the step. Wherever they meet an output of the
network, that output's gradient is cut off in the held-out rows and scaled up in the others. The twin keeps the
batch's own inputs, so this serves graphs and pixels as it does tables.
"""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from torchsure._step import calls
from torchsure._step.calls import Site, Sites

# Applied to a mask, these move its entries as they move the targets'.
_REARRANGING = calls.SELECTIONS | {"view", "reshape", "squeeze", "unsqueeze", "flatten", "unflatten", "ravel"}
_REARRANGING |= {"view_as", "reshape_as", "expand", "expand_as", "repeat", "repeat_interleave", "tile", "get"}
_REARRANGING |= {"t", "transpose", "permute", "movedim", "swapaxes", "flip", "roll", "narrow", "select"}
_REARRANGING |= {"split", "chunk", "unbind", "tensor_split", "unfold", "broadcast_to"}
_OF_LABELS = {"cross_entropy", "nll_loss"}
_JOINING = {"cat", "concat", "concatenate", "stack", "hstack", "vstack", "column_stack", "broadcast_tensors"}


class HoldOut(TorchFunctionMode):
    def __init__(
        self,
        masks: list[tuple[Tensor, Tensor]],
        scale: Tensor,
        heads: Collection[Site],
        weights: list[Tensor],
        input_slices: Collection[tuple[Site, int]] = (),
    ) -> None:
        """``masks`` pairs each target tensor with its held-out values. ``heads`` sum outputs without a target.

        ``input_slices`` are cut from a target tensor but hold no target, so no mask travels with them.
        """
        super().__init__()
        self._masks = {id(target): (target, mask) for target, mask in masks}
        self._first, self._scale, self._heads = masks[0][1], scale, heads
        self._sites, self._input_slices = Sites(), input_slices
        # Under vmap requires_grad is always false, so what comes from the weights is followed here.
        self._trained = {id(weight): weight for weight in weights}
        self.has_met = False

    def __enter__(self) -> "HoldOut":
        self._sites.start_here()
        super().__enter__()
        return self

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = calls.name_of(func), kwargs or {}
        tensors = calls.tensors_in(args, kwargs)
        data = tensors[:1] if name in calls.LIKE_ANOTHER else [] if name in calls.BLANKS else tensors
        trained = [t for t in data if t.requires_grad or id(t) in self._trained]
        masked = [t for t in data if id(t) in self._masks and (t.dtype != torch.bool or t is tensors[0])]
        operands = tensors
        if self._heads and name in calls.SUMS and self._sites.next(name) in self._heads:
            operands = [self._gated(tensors[0], self._first, None)]
        elif masked and trained and name not in _JOINING:
            operands = list(tensors)
            for number, tensor in enumerate(tensors):
                if any(tensor is other for other in trained):
                    is_compared = name in calls.DIFFERENCES and number < 2
                    operands[number] = self._meet(tensor, masked, is_compared)
            if calls.is_in_place(func) and operands[0] is not tensors[0]:
                operands[0] = tensors[0].copy_(operands[0])
        if operands is not tensors:
            args, kwargs = calls.with_tensors(args, kwargs, operands)
        is_weighted = kwargs.get("weight") is not None and kwargs.get("reduction") == "mean"
        if (
            name in _OF_LABELS
            and is_weighted
            and trained
            and id(args[1]) in self._masks
            and not args[1].is_floating_point()
        ):
            result = self._weighted_mean(func, args, kwargs)
        else:
            result = func(*args, **kwargs)
        outputs = calls.tensors_in(result) if trained or masked else []
        if outputs and masked:
            self._carry(name, func, args, kwargs, tensors, masked, outputs)
        if self._input_slices and name in calls.SLICES:
            site = self._sites.next(name)
            for number, output in enumerate(outputs):
                if (site, number) in self._input_slices:
                    self._masks.pop(id(output), None)
        if trained and name != "detach" and torch.is_grad_enabled():
            self._follow_weights(name, tensors, trained, outputs)
        return result

    def _follow_weights(
        self, name: str, tensors: list[Tensor], trained: list[Tensor], outputs: list[Tensor]
    ) -> None:
        if name == "broadcast_tensors":  # each result comes from one argument alone
            outputs = [out for out, t in zip(outputs, tensors, strict=True) if any(t is u for u in trained)]
        self._trained |= {id(t): t for t in outputs if t.is_floating_point() and not t.requires_grad}

    def _weighted_mean(self, func: Any, args: Any, kwargs: Any) -> Tensor:
        """With class weights torch divides by the labels' total weight, in which no held-out label may count."""
        (output, labels), ignored = args, kwargs["ignore_index"]
        is_kept = (labels != ignored) & ~self._masks[id(labels)][1]
        total = (kwargs["weight"][labels * is_kept] * is_kept).sum()
        losses = func(output, labels, **kwargs | {"reduction": "none"})
        # The output's gradient is already scaled up for the rows that are held out.
        return (losses * is_kept).sum() / (self._scale * total).clamp(min=1e-12)

    def _meet(self, output: Tensor, masked: list[Tensor], is_compared: bool) -> Tensor:
        """``output`` is computed by the network. One that carries a mask has been gated already."""
        others = [tensor for tensor in masked if tensor is not output]
        if not others or (isinstance(output, torch.nn.Parameter) and not is_compared):
            return output
        other, mask = self._masks[id(others[0])]
        is_target = not (other.requires_grad or id(other) in self._trained)
        # With no residual, a held-out target cannot even scale the gradient, as under a root it would.
        perfect = (
            other.to(output.dtype) if is_target and is_compared and other.shape == output.shape else None
        )
        if id(output) in self._masks:
            return output if perfect is None else torch.where(mask, perfect, output)
        return self._gated(output, mask, perfect)

    def _gated(self, output: Tensor, mask: Tensor, perfect: Tensor | None) -> Tensor:
        if (held := _fitted(mask, output.shape)) is None:
            return output
        fixed, self.has_met = output.detach(), True
        scaled = fixed + (output - fixed) * self._scale.to(output.dtype)
        return torch.where(held, fixed if perfect is None else perfect, scaled)

    def _carry(
        self,
        name: str,
        func: Any,
        args: Any,
        kwargs: Any,
        tensors: list[Tensor],
        masked: list[Tensor],
        outputs: list[Tensor],
    ) -> None:
        """Give the results of a call the masks that follow from those of its arguments."""
        masks: list[Tensor | None]
        moves_data = name in _REARRANGING and masked[0] is tensors[0] and outputs[0].dtype == tensors[0].dtype
        if name in _JOINING or moves_data:
            own = [
                self._masks[id(t)][1] if id(t) in self._masks else torch.zeros_like(t, dtype=torch.bool)
                for t in (tensors if name in _JOINING else tensors[:1])
            ]
            args, kwargs = calls.with_tensors(args, kwargs, own + tensors[len(own) :])
            masks = [*calls.tensors_in(func(*args, **kwargs))] or [own[0]]
            if name == "broadcast_tensors":
                masks = [
                    mask if id(t) in self._masks else None for t, mask in zip(tensors, masks, strict=True)
                ]
        else:
            masks = [self._union(masked, output.shape, name) for output in outputs]
        for output, mask in zip(outputs, masks, strict=False):
            if mask is not None:
                self._masks[id(output)] = output, mask

    def _union(self, masked: list[Tensor], shape: torch.Size, name: str) -> Tensor | None:
        union = None
        for tensor in masked:
            mask = self._masks[id(tensor)][1]
            over_rows = name in calls.STATISTICS and shape[:1] != mask.shape[:1]
            if not over_rows and (fitted := _fitted(mask, shape)) is not None:
                union = fitted if union is None else union | fitted
        return None if union is None else union.expand(shape)


def _fitted(mask: Tensor, shape: torch.Size) -> Tensor | None:
    """The mask in a form that broadcasts to ``shape``, or None if that shape has no rows."""
    if mask.shape == shape:
        return mask
    if mask.ndim and shape[:1] == mask.shape[:1] != (1,):
        return mask.reshape(len(mask), -1).any(dim=1).reshape(-1, *[1] * (len(shape) - 1))
    pairs = zip(mask.shape[::-1], shape[::-1], strict=False)
    return mask if 0 < mask.ndim <= len(shape) and all(size in (1, full) for size, full in pairs) else None
