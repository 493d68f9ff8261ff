"""Ridge regression."""

from typing import Any

from torchsure.smoothers._spectral import LinearModel, SpectralFamily


class Ridge(LinearModel, SpectralFamily):
    """Minimises ‖y − b − Xβ‖² + α‖β‖², as scikit-learn's ``Ridge`` does. The columns are not rescaled.

    df = 1 + Σ dⱼ²/(dⱼ² + α) over the singular values dⱼ of the centred inputs. Give ``alpha`` (1 by default)
    or a target ``df``.

    >>> round(Ridge([-1, 0, 1], alpha=2).df, 9)
    1.5
    """

    def __init__(
        self, X: Any, alpha: float | None = None, *, df: float | None = None, intercept: bool = True
    ) -> None:
        super().__init__(X, intercept)
        self._choose(alpha, df, default=1.0)

    @property
    def alpha(self) -> float:
        return self._value
