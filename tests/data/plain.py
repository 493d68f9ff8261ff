"""Any step in a plain loop, held against training afresh on the twin's targets."""

import numpy as np
import pytest
import torch

from tests.oracles import probe_offsets
from torchsure import SURETracker, UnsupportedSetupError


def draw(*shape, seed):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def train(setup, y, epochs=3, **arguments):
    """``setup(y)`` gives the model, the loss function and the loader. With no arguments there is no tracker."""
    torch.manual_seed(0)
    np.random.seed(0)  # noqa: NPY002 (users' steps draw from the global generator)
    model, loss_fn, loader = setup(y)
    optimizer, offsets = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.5), None
    tracker = SURETracker(model, optimizer, loader, loss_fn, **arguments) if arguments else None
    for _ in range(epochs):
        for batch in loader:
            if tracker is None:
                optimizer.zero_grad()
                loss_fn(model, batch).backward()
                optimizer.step()
            else:
                tracker.step(batch)
        if tracker is not None:
            tracker.end_epoch()
            offsets = probe_offsets(tracker) if offsets is None else offsets
    return model.eval(), tracker, offsets


def assert_matches_refit(setup, y, predict, scored=None, moved=None, observed=..., rel=0.01, **arguments):
    """``scored`` is what ``predict(model)`` predicts, and ``moved(offsets)`` is ``y`` when that is perturbed."""
    arguments = {"noise_std": 0.3, "num_probes": 1} | arguments
    model, tracker, offsets = train(setup, y, **arguments)
    scored = y if scored is None else scored
    refitted, _, _ = train(setup, y + offsets.view_as(y) if moved is None else moved(offsets))
    plain, step = predict(model).detach(), 0.3 * arguments["noise_std"]
    signs = offsets.sign().view_as(plain)
    df = float(((predict(refitted).detach() - plain) * signs)[observed].sum()) / step
    assert abs(df) > 0.2
    assert tracker.history["df"][-1] == pytest.approx(df, rel=rel)
    error = float((plain - scored)[observed].square().mean())
    assert tracker.history["train_mse"][-1] == pytest.approx(error, rel=2e-3)
    return tracker


def assert_refused(match, setup, y, **arguments):
    with pytest.raises(UnsupportedSetupError, match=match):
        train(setup, y, epochs=1, **{"noise_std": 0.3, "num_probes": 1} | arguments)
