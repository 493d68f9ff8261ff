"""A replayed recording gives what running the function again gives."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional as F

from torchsure._engine.stacked.tape import Recorder, Tape

OPERATIONS = {
    "product": lambda x, w: x @ w,
    "relu": lambda x, w: x.relu(),
    "transposed": lambda x, w: x.T.contiguous().tanh(),
    "in place": lambda x, w: (x * 1).add_(w[0]).mul_(0.5),
    "into zeros": lambda x, w: torch.zeros(4, 4).add_(x),
    "literal": lambda x, w: torch.tensor([1.0, 2, 3, 4]).mul_(x[0]) + x,
    "two results": lambda x, w: x - x.max(dim=0).values,
    "slices": lambda x, w: torch.cat([x[2:], x[:2]]).softmax(dim=1),
    "constant": lambda x, w: x + w.sin().cumsum(dim=0),
}


def recorded(function, state=(), variables=None):
    with Recorder() as recorder:
        output = function()
    return Tape(recorder.operations, [output], list(state), variables)


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(st.lists(st.sampled_from(list(OPERATIONS)), min_size=1, max_size=8), st.booleans())
def test_any_chain_of_operations_follows_its_input(names, folds_constants):
    generator = torch.Generator().manual_seed(0)
    x, w = torch.randn(2, 4, 4, generator=generator).unbind()
    x = x.clone()

    def chain():
        value = x
        for name in names:
            value = OPERATIONS[name](value, w)
        return value

    tape = recorded(chain, variables=[x] if folds_constants else None)
    for _ in range(2):
        x.normal_(generator=generator)
        tape.run()
        torch.testing.assert_close(tape.outputs[0], chain())


def test_a_transposed_gradient_is_made_contiguous_without_a_copy():
    torch.manual_seed(0)
    x, weight = torch.randn(3, 5, 32), torch.randn(3, 40, 32, requires_grad=True)

    def gradient():
        return torch.autograd.grad((x @ weight.mT).square().sum(), weight)[0]

    with Recorder() as recorder:
        output = recorder.contiguous(gradient())
    assert recorder.operations[-1].function is torch.ops.aten.bmm.default
    tape = Tape(recorder.operations, [output], [])
    x.normal_()
    with torch.no_grad():
        tape.run()
    assert tape.outputs[0].is_contiguous()
    torch.testing.assert_close(tape.outputs[0], gradient())


def test_what_does_not_depend_on_the_variables_is_not_repeated():
    x, frozen = torch.ones(2), torch.ones(2)
    tape = recorded(lambda: x + 10 * frozen, variables=[x])
    x.fill_(2)
    frozen.fill_(0)
    tape.run()
    assert tape.outputs[0].tolist() == [12, 12]


def test_batch_norm_statistics_are_state():
    x, mean, variance = torch.tensor([[1.0], [3.0]]), torch.zeros(1), torch.ones(1)
    tape = recorded(
        lambda: F.batch_norm(x, mean, variance, training=True, momentum=0.5).sum() * 0, [mean, variance]
    )
    tape.run()
    assert mean.item() == 1.5


def test_a_draw_that_nothing_uses_still_moves_the_stream():
    def draw():
        torch.rand(3)
        return torch.rand(3)

    tape = recorded(draw)
    torch.manual_seed(1)
    tape.run()
    torch.manual_seed(1)
    assert torch.equal(tape.outputs[0], draw())


def test_the_users_own_tensors_are_never_changed():
    x, counter = torch.ones(2), torch.zeros(())

    def counted():
        counter.add_(1)
        return 2 * x

    recorded(counted).run()
    assert counter == 1
    with pytest.raises(RuntimeError, match="plain tensor in place"):
        recorded(lambda: x * counter.add_(1))
    with pytest.raises(RuntimeError, match="generator of its own"):
        recorded(lambda: torch.rand(2, generator=torch.Generator()))
