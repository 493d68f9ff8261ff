"""Trying the user's module on the user's data, with throwaway twins, before any number is shown."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import torch
from torch.nn.parameter import is_lazy

from torchsure.data import trees
from torchsure.data.census import Census
from torchsure.data.fields import Fields
from torchsure.data.layout import Layout, Rows, to_numpy
from torchsure.data.loading import TrainingSet
from torchsure.data.targets import check_targets
from torchsure.errors import UnsupportedSetupError
from torchsure.randomness import seeded
from torchsure.ranks import Ranks
from torchsure.twins import audit
from torchsure.twins.choosing import WorkCounter
from torchsure.twins.loss_check import LossCheck
from torchsure.twins.predicting import predicting
from torchsure.twins.step_prediction import StepPrediction
from torchsure.twins.tuning import Tuning, tune
from torchsure.twins.twin import Twin, Weights, backstage

_CHUNK_ELEMENTS = 2**21  # activations in one forward pass of the readout, where batches can be merged
_MAX_MERGE = 256


class Survey:
    """Reads the training set once, and checks that predictions, targets and loss belong together."""

    def __init__(self, trainer: Any, ranks: Ranks, fields: Fields, mode: str, seed: int) -> None:
        self.trainer, self.ranks, self.mode = trainer, ranks, mode
        with backstage(ranks.device):
            random = seeded(ranks.device, seed)
            random.restore()
            data = TrainingSet(trainer, trainer.train_dataloader, trainer.num_training_batches)
            batch = data.first()
            self.layout = Layout(fields, batch, trainer.lightning_module, data.single_samples)
            self._one_batch = rows = self.layout.read(batch)
            check_targets(self.layout, rows)
            self._choose_predictor(rows)
            with self._scratch() as check:
                self._predict_or_explain(check, rows)
                with WorkCounter() as counter:
                    check.predictions(rows)
                self.work = counter.work
                self.weights = sum(p.numel() for p in check.scratch.module.parameters() if not is_lazy(p))
                merge = self._merge_factor(data, check, rows)
                random.restore()
                self.census = Census(data, self.layout, merge, ranks)
                self._check_every_row(check)
                self.first = self._first_with_targets()
                check.check_targets_not_held(self.first)
                self._check_minimum(check)

    def recheck(self, control: Twin, compare: bool) -> None:
        """Check again with trained weights: an untrained network can pass by predicting zero.

        With ``compare``, also check that the control, which the readout uses, predicts as the model does.
        """
        with backstage(self.ranks.device), self._scratch() as check:
            if compare:
                with predicting([control], self.mode):
                    own = LossCheck(control, self.layout, self.trainer).predictions(self.first)
                if not self._agree(own, check.predictions(self.first), slack=10):
                    raise UnsupportedSetupError(
                        "The module predicts from state that its copies do not share, such as a plain tensor "
                        "attribute that is set between steps. Keep that state in a buffer."
                    )
            self._check_minimum(check)

    def same_when_tuned(self, tuning: Tuning) -> bool:
        """Another memory layout can change dropout's masks, or break a ``view``."""
        if tuning != "channels last":
            return True
        outcomes = []
        with backstage(self.ranks.device), self._scratch(training=True) as check:
            for layout in (None, tuning):
                tune(check.scratch, layout)
                try:
                    outcomes.append(check.slope(self._one_batch, self._one_batch.targets))
                except RuntimeError:
                    return False
        return self._agree(outcomes[1], outcomes[0])

    def _agree(self, values: torch.Tensor, reference: torch.Tensor, slack: float = 1) -> bool:
        error, size = audit.distance([values.nan_to_num()], [reference.nan_to_num()])
        return error <= slack * audit.tolerance(self.trainer) * size

    @contextmanager
    def _scratch(self, training: bool = False) -> Iterator[LossCheck]:
        scratch = Twin(self.trainer, Ranks(0, 1, self.ranks.device))
        if hasattr(scratch.precision, "scaler"):
            scratch.precision.scaler = None
        if self.mode == "eval" and not training:
            scratch.module.eval()
        with (
            torch.compiler.set_stance("force_eager"),
            audit.leaks_refused(Weights(self.trainer.lightning_module)),
        ):
            yield LossCheck(scratch, self.layout, self.trainer)

    def _choose_predictor(self, rows: Rows) -> None:
        """If the loss does not see ``module(x)``, try what the step itself feeds the network.

        Nothing is refused here: where neither fits, the checks that follow name the cause.
        """
        layout = self.layout
        if (
            layout.predict_fn
            or layout.fields.inputs is not None
            or not self.trainer.lightning_module.automatic_optimization
        ):
            return
        observed = rows.targets if rows.observed is None else rows.targets[rows.observed]
        if not len(observed):
            return
        spread = observed.std(correction=0)
        with suppress(Exception), self._scratch() as check:
            check.check_minimum(rows, spread)
            return
        with suppress(Exception), self._scratch() as check:
            layout.predict_fn = StepPrediction.find(check.scratch, rows)
            # A step that jitters or mixes its inputs does not predict the training rows.
            if not check.check_minimum(rows, spread).is_random:
                return
        layout.predict_fn = None

    def _predict_or_explain(self, check: LossCheck, rows: Rows) -> None:
        try:
            check.predictions(rows)
        except UnsupportedSetupError:
            raise
        except Exception as error:
            if self.layout.fields.predict_fn is not None:
                raise
            raise UnsupportedSetupError(
                f"Predicting with module({', '.join(map(trees.name, self.layout.inputs))}) failed ({error!r}) on a "
                f"batch that holds {trees.describe(rows.batch)}. Name the arguments of forward with inputs=, or "
                "pass predict_fn=lambda module, batch: ..."
            ) from error

    def _merge_factor(self, data: TrainingSet, check: LossCheck, rows: Rows) -> int:
        """How many batches the readout can take at once without changing a prediction."""
        size = self.work.elements + sum(
            leaf.numel() for leaf in rows.leaves.values() if torch.is_tensor(leaf)
        )
        merge = min(_MAX_MERGE, _CHUNK_ELEMENTS // size, len(data.index_batches or ()))
        if merge < 2 or not data.can_merge or self.mode != "eval":
            return 1
        merged = self.layout.read(data.first(merge))
        try:
            together = check.predictions(merged)[: len(rows.keys)]
            check.slope(merged, merged.targets)
        except Exception:
            return 1  # the module wants its own batch size; any other fault shows again without merging
        return merge if self._agree(together, check.predictions(rows)) else 1

    def _check_every_row(self, check: LossCheck) -> None:
        census = self.census
        lowest, highest = (
            np.full(len(census.keys) if census.has_repeats else 0, end) for end in (np.inf, -np.inf)
        )
        for chunk in census.chunks():
            check.check_all_used(chunk.rows)
            if census.has_repeats:
                totals = np.where(chunk.counted, to_numpy(check.predictions(chunk.rows)), 0).mean(axis=1)
                own = chunk.places >= 0
                found = census.find(chunk.rows.keys[own])
                np.minimum.at(lowest, found, totals[own])
                np.maximum.at(highest, found, totals[own])
        seen = np.isfinite(highest)
        differing = (highest - lowest)[seen] > 3 * audit.tolerance(self.trainer) * np.abs(highest[seen]).max(
            initial=0
        )
        # A few in a million may be chance collisions of keys, which do no harm.
        if differing.sum() > len(differing) / 1000:
            raise UnsupportedSetupError(
                "Rows that look equal in the batch get different predictions, so something that the batch does "
                "not show tells them apart. Return an id with each row, and name it with sample_id=<field>."
            )

    def _first_with_targets(self) -> Rows:
        """The rows that the checks judge by. A chunk that is all masked would let any loss pass."""
        observed = (c.rows for c in self.census.chunks() if c.rows.observed is None or c.rows.observed.any())
        return next(observed, self._one_batch)

    def _check_minimum(self, check: LossCheck) -> None:
        groups = self.census.groups
        spread = torch.from_numpy(groups.std[groups.of(self.first.shapes)]).to(self.first.targets)
        self.traits = check.check_minimum(self.first, spread)
