import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn import kernel_ridge

from torchsure.smoothers import KernelRidge, Ridge

rng = np.random.default_rng(0)
X, y, new = rng.normal(size=(40, 3)), rng.normal(size=40) + 5, rng.normal(size=(1500, 3))


@pytest.mark.parametrize("kernel", ["rbf", "laplacian"])
def test_without_an_intercept_it_matches_scikit_learn(kernel):
    reference = kernel_ridge.KernelRidge(alpha=0.1, kernel=kernel, gamma=0.4).fit(X, y)
    smoother = KernelRidge(X, 0.1, kernel=kernel, gamma=0.4, intercept=False)
    assert_allclose(smoother.predict(new, y), reference.predict(new))


def test_a_linear_kernel_is_ridge():
    smoother, ridge = KernelRidge(X, 3.0, kernel=lambda A, B: A @ B.T), Ridge(X, 3.0)
    assert smoother.df == pytest.approx(ridge.df)
    assert_allclose(smoother.predict(new, y), ridge.predict(new, y))


def test_a_well_conditioned_kernel_interpolates():
    smoother = KernelRidge(X, df=40, kernel="laplacian")
    assert smoother.alpha == 0
    assert_allclose(smoother.predict(X, y), y)


def test_rounding_error_is_never_counted_as_df():
    def linear(A, B):
        return A @ B.T

    with pytest.raises(ValueError, match="lost in the rounding"):
        KernelRidge(X, 1e-15, kernel=linear)
    with pytest.raises(ValueError, match="impossible"):
        KernelRidge(X, df=5, kernel=linear)
    assert KernelRidge(X, kernel=linear).tune(X[:, 0]).smoother.df == pytest.approx(4, abs=0.01)


def test_the_default_penalty_does_not_stop_a_huge_kernel_from_being_tuned():
    smoother = KernelRidge(1e7 * X, kernel=lambda A, B: A @ B.T)
    assert smoother.tune(y + X[:, 0]).smoother.df == pytest.approx(
        Ridge(X).tune(y + X[:, 0]).smoother.df, 1e-3
    )


def test_equal_rows_give_the_mean():
    assert_allclose(KernelRidge(np.ones(40)).tune(y).smoother(y), y.mean())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"kernel": "cubic"}, "kernel must be"),
        ({"gamma": -1}, "gamma must be one positive"),
        ({"kernel": np.inner, "gamma": 1}, "named kernels"),
        ({"kernel": lambda A, B: A}, "must return shape"),
        ({"kernel": lambda A, B: -A @ B.T}, "positive semi-definite"),
        ({"kernel": lambda A, B: np.tril(A @ B.T)}, "symmetric"),
    ],
)
def test_bad_kernels_are_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        KernelRidge(X, **arguments)


def test_too_many_rows_are_refused_at_once():
    with pytest.raises(MemoryError, match="kernel matrix would be 100,000 × 100,000"):
        KernelRidge(np.arange(100_000))
