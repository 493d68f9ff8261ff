import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

from torchsure.smoothers import GradientDescent, LeastSquares

X = np.random.default_rng(0).normal(size=(30, 4)) * [0.2, 0.5, 1, 1.5] + 0.3
y = X.sum(axis=1) + np.random.default_rng(1).normal(size=30)


@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize(("lr", "steps"), [(0.01, 0), (0.01, 25), (0.28, 7)])
def test_it_is_what_torch_sgd_computes(intercept, lr, steps):
    model = torch.nn.Linear(4, 1, bias=intercept, dtype=torch.float64)
    for parameter in model.parameters():
        torch.nn.init.zeros_(parameter)
    for _ in range(steps):
        model.zero_grad()
        torch.nn.functional.mse_loss(model(torch.tensor(X))[:, 0], torch.tensor(y)).backward()
        for parameter in model.parameters():
            parameter.data -= lr * parameter.grad
    smoother = GradientDescent(X, lr, steps, intercept=intercept)
    assert_allclose(smoother.predict(X + 1, y), model(torch.tensor(X + 1))[:, 0].detach(), atol=1e-12)

    design = np.column_stack([X, np.ones(30)]) if intercept else X
    eigenvalues = np.linalg.eigvalsh(2 * design.T @ design / 30)
    assert smoother.df == pytest.approx((1 - (1 - lr * eigenvalues) ** steps).sum())


def test_it_converges_to_least_squares():
    assert_allclose(GradientDescent(X, steps=10**9)(y), LeastSquares(X)(y))


def test_a_tiny_rate_is_not_rounded_away():
    assert GradientDescent([-1, 1], lr=1e-20, steps=10).df == pytest.approx(4e-19, abs=0)


@pytest.mark.parametrize("df", [0, 1.3, 3.5, 4.9])
def test_a_target_df_gives_the_nearest_number_of_steps(df):
    smoother = GradientDescent(X, lr=0.05, df=df)
    assert smoother.steps == min(range(1000), key=lambda steps: abs(smoother.at(steps).df - df))


def test_a_long_run_is_tuned_to_its_best_step():
    smoother = GradientDescent(X, lr=1e-3)
    tuning = smoother.tune(y)
    nearby = smoother.tune(y, grid=range(tuning.smoother.steps - 50, tuning.smoother.steps + 50))
    assert tuning.score == pytest.approx(nearby.score, rel=1e-7)


def test_bad_arguments_are_refused():
    with pytest.raises(ValueError, match=r"diverges at lr=1.0.*below"):
        GradientDescent(X, lr=1.0, steps=3)
    with pytest.raises(ValueError, match="lr must be one positive"):
        GradientDescent(X, lr=0, steps=3)
    with pytest.raises(ValueError, match="steps must be a whole number"):
        GradientDescent(X, steps=2.5)
    with pytest.raises(ValueError, match="takes more than"):
        GradientDescent(X * [1e-12, 1, 1, 1], df=4.9)
