"""Catching the twins' failures, so that every rank gives them up at the same moment."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from torchsure._ranks import Ranks


class Guard:
    def __init__(self, ranks: Ranks, give_up: Callable[[Exception], None]) -> None:
        self._ranks, self._give_up = ranks, give_up
        self._untold: Exception | None = None

    @contextmanager
    def together(self) -> Iterator[None]:
        """Around work that all ranks do."""
        failure, self._untold = self._untold, None
        try:
            with self._ranks.together():
                yield
                if failure is not None:
                    raise failure
        except Exception as error:
            self._give_up(error)

    @contextmanager
    def alone(self) -> Iterator[None]:
        """Around work that one rank may do by itself, such as saving. The others hear of a failure later."""
        try:
            yield
        except Exception as error:
            if self._ranks.size == 1:
                self._give_up(error)
            else:
                self._untold = error
