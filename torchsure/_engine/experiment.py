"""One model's twins from start to finish: setting them up, reading them, and saving them."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchsure._engine import provenance, resuming, snapshots
from torchsure._engine.assembling import assemble
from torchsure._engine.averaging import Averages
from torchsure._engine.following import Follower, HookCall
from torchsure._engine.learner import Learner, Moment
from torchsure._engine.lockstep import Lockstep
from torchsure._engine.planning import obstacle_to_stacking
from torchsure._engine.provenance import LEDGER, Trail
from torchsure._engine.rechecking import RecheckedReadout
from torchsure._engine.survey import Survey
from torchsure._engine.twins import Twins
from torchsure._estimators.base import Reading, Tally
from torchsure._estimators.folds import Folds
from torchsure._estimators.probes import Probes
from torchsure._estimators.score import stopping_score
from torchsure._isolation.randomness import RandomState
from torchsure._settings import Settings


class Experiment:
    """Made before the module's first hook, and prepared at the first step, when all that a step needs is there."""

    lockstep: Lockstep
    _initial_weights: int | None

    def __init__(
        self, learner: Learner, settings: Settings, saved: dict[str, Any] | None, global_step: int
    ) -> None:
        """``saved`` is the state that a checkpoint or an earlier fit left, if any."""
        self.learner, self.settings = learner, settings
        self._saved = LEDGER.state_for(learner, saved, global_step)
        self._saved_checksum = self._saved and provenance.checksum_for(self._saved, learner)
        self._trails = [] if self._saved else LEDGER.trails_through(learner)
        self.twins = Twins(learner)
        self.follower, self._averages = Follower(self.twins), Averages(self.twins)
        self.is_prepared = self.resumed = False
        """``resumed`` says that this continues the saved run's epochs, and not merely its weights."""

    def announce(self, name: str, run: Callable[[Any, Any], Any], moment: Moment, after_step: bool) -> None:
        """Note a hook of the module's that the loop is about to call."""
        step = self.lockstep.latest if after_step else None
        random, state = RandomState(self.twins.device), self.twins.state.capture()
        self.follower.pending.append(HookCall(name, run, moment, random, state, step))

    def prepare(self, moment: Moment, initial: dict[int, Tensor] | None = None) -> None:
        """``initial`` holds the weights by their tensors' ids, if the model has already taken its first step."""
        twins, learner = self.twins, self.learner
        if self._saved is None:
            self._start_from_model(initial or {})
        self.survey = survey = Survey(twins, self.settings, moment)
        saved = self._saved or self._saved_on_disk(survey)
        self._models_dependence = saved is None or saved["models_dependence"]
        self.census = census = survey.take_census(self._models_dependence)
        self._keys = np.unique(census.roll.keys)
        if saved and not moment.global_step and not provenance.overlaps(saved["sample_keys"], self._keys):
            saved = None  # the weights so far have spent nothing on these rows
            self._start_from_model({})
        was_trained = any(provenance.overlaps(trail.sample_keys, self._keys) for trail in self._trails)
        if saved is None and was_trained:
            raise provenance.already_trained()
        self._assemble(saved)
        self._names = [name for name, tensor in twins.model_tensors().items() if tensor.requires_grad]
        self._initial_weights = provenance.fingerprint(twins.tensors[name][0] for name in self._names)
        first = provenance.sample([twins.tensors[name][0] for name in self._names])
        sample_keys = torch.from_numpy(self._keys[: provenance.SAMPLE_KEYS].view(np.int64).copy())
        LEDGER.trails.append(Trail(sample_keys, self._names, first, first))
        self._trail = LEDGER.trails[-1]
        own_obstacle = obstacle_to_stacking(learner, self.settings, survey, len(twins.lanes) - 1)
        obstacle = learner.ranks.gather(own_obstacle)[0]
        self.lockstep = Lockstep(self.follower, self._averages, survey, self.curriculum, obstacle)
        self.lockstep.audited_up_to = moment.global_step
        self._readout = RecheckedReadout(survey, self.curriculum, self.lockstep)
        if saved is not None:
            self._load(saved, moment)
        self.starts_fitted = saved is None and survey.explained_share() > 0.5
        self.is_prepared, self._saved = True, None

    @property
    def scale(self) -> float:
        return 1.0 if self.probes is None else self.probes.scale

    def read(self, moment: Moment, tick: int) -> Reading:
        """The metrics of the weights as the user would get them now. If the model has diverged, there are none."""
        lockstep, lanes = self.lockstep, self.twins.lanes
        with self.learner.ranks.together():
            lockstep.settle(moment)
            tensors = self._averages.delivered()
        if not torch.stack([self.twins.tensors[name][0].isfinite().all() for name in self._names]).all():
            return Reading()
        tallies, broken = self._readout.tally(tensors, moment)
        self._trail.last = provenance.sample([self.twins.tensors[name][0] for name in self._names])
        if broken[0]:
            return Reading()
        failures = {int(number): "went to NaN" for number in np.flatnonzero(broken) if lanes[number].alive}
        self.curriculum.retire(lanes, failures, moment.epoch)
        reading = self._combine(tallies, tick)
        if self.probes is not None and (scale := self.probes.wanted_scale) < self.probes.scale:
            snapshots.shrink(lockstep, self.curriculum.lanes["probes"], scale / self.probes.scale)
            self.probes.scale = scale
        return reading

    @property
    def scores_own_loss(self) -> bool:
        return self.folds is not None and bool(self.survey.predictor.objective.terms)

    def delivered_weights(self) -> dict[str, Any]:
        """A snapshot of every lane's weights, or of their averages if the user will get an average."""
        return snapshots.weights_of(self._averages.delivered(), self.scale)

    def go_back(self, snapshot: dict[str, Any]) -> None:
        snapshots.go_back(self.lockstep, self.completed(snapshot)["tensors"])
        if self.probes is not None and self.scale != snapshot["scale"]:
            ratio = self.scale / snapshot["scale"]
            snapshots.shrink(self.lockstep, self.curriculum.lanes["probes"], ratio, optimizers_too=False)
        self.follower.changes()

    def completed(self, snapshot: dict[str, Any]) -> dict[str, Any]:
        """With the weights that were still frozen when it was taken."""
        frozen = {name: value[None] for name, value in self.twins.origins.items()}
        return snapshot | {"tensors": frozen | snapshot["tensors"]}

    def estimator_states(self) -> dict[str, Any]:
        return {estimator.name: estimator.state_dict() for estimator in self.curriculum.estimators}

    def load_estimator_states(self, states: dict[str, Any]) -> None:
        for estimator in self.curriculum.estimators:
            estimator.load_state_dict(states[estimator.name])

    def checksum(self) -> int | None:
        return provenance.checksum(self.learner, self._names)

    def state_dict(self, moment: Moment) -> dict[str, Any]:
        """It may be asked for at any moment, even from a signal in the middle of the model's step."""
        self.lockstep.settle_for_saving(moment)
        checksums = [self.checksum()]
        if (average := self.learner.average()) is not None and self._averages.tensors:
            # Such a checkpoint's state_dict holds the average.
            averaged = [average.tensors[name] for name in self._names if name in average.tensors]
            checksums.append(provenance.fingerprint(averaged))
        self._trail.checksums.update(checksums)
        return {
            "identity": self._identity,
            "models_dependence": self._models_dependence,
            "sample_keys": self._trail.sample_keys,
            "global_step": moment.global_step,
            "module": id(self.learner.module),
            "names": self._names,
            "initial_weights": self._initial_weights,
            "weights": checksums,
            "scale": self.scale,
            "estimators": self.estimator_states(),
            "twins": snapshots.save(self.lockstep),
        }

    def _combine(self, tallies: list[Tally], tick: int) -> Reading:
        metrics: dict[str, float] = {}
        details: dict[str, Any] = {}
        for estimator, tally in zip(self.curriculum.estimators, tallies, strict=True):
            lanes = self.twins.lanes[self.curriculum.lanes[estimator.name]]
            own = estimator.read(tally, np.array([lane.alive for lane in lanes]), tick)
            metrics |= own.metrics
            details |= own.details
        objective = self.survey.predictor.objective
        if "held_out" in details:
            details["held_out"] = replace(details["held_out"], predicts_targets=objective.is_regression)
        metrics.setdefault("train_loss", metrics.get("train_mse", math.nan))
        rows_are_linked = self.census.roll.groups is not None or (self.folds and self.folds.cases.in_time)
        metrics["smoothed_risk"] = stopping_score(metrics, not (objective.terms or rows_are_linked))
        return Reading({name: value for name, value in metrics.items() if math.isfinite(value)}, details)

    def _start_from_model(self, initial: dict[int, Tensor]) -> None:
        """What the hooks have done so far is the same for every twin."""
        self.follower.pending = []
        self.follower.survey_weights()
        self.follower.changes()
        for name, tensor in self.twins.model_tensors().items():
            self.twins.adopt(name, self.twins.slots[name], initial.get(id(tensor), tensor))

    def _saved_on_disk(self, survey: Survey) -> dict[str, Any] | None:
        """Weights that already fit may have been loaded from one of our own checkpoints."""
        if not self._trails and survey.explained_share() < 0.05:
            return None
        state = self.learner.earlier_state(lambda state: provenance.belongs(state, self.learner))
        self._saved_checksum = state and provenance.checksum_for(state, self.learner)
        return state

    def _assemble(self, saved: dict[str, Any] | None) -> None:
        settings = self.settings
        if saved is not None:
            settings = resuming.with_saved_twins(settings, saved["identity"])
        self.curriculum, plan = assemble(self.survey, settings, self._models_dependence)
        estimators = self.curriculum.estimators
        self.probes = next((estimator for estimator in estimators if isinstance(estimator, Probes)), None)
        self.folds = next((estimator for estimator in estimators if isinstance(estimator, Folds)), None)
        self._identity = resuming.identity_of(settings, plan, [self.census.size, int(self._keys.sum())])
        if saved is not None:
            resuming.check_same(self._identity, saved["identity"])
        self.twins.grow(self.curriculum.num_twins)

    def _load(self, saved: dict[str, Any], moment: Moment) -> None:
        self.resumed = moment.global_step == saved["global_step"]
        self._initial_weights = saved["initial_weights"] if saved["names"] == self._names else None
        self.load_estimator_states(saved["estimators"])
        if self.probes is not None:
            self.probes.scale = saved["scale"]
        own = saved["twins"]
        if self._saved_checksum != saved["weights"][0]:
            own = own | {"tensors": own["tensors"] | own["averages"]}
        snapshots.load(self.lockstep, own, self.resumed)
        self.twins.origins |= {
            name: t[0].cpu().clone() for name, t in self.twins.tensors.items() if name not in own["tensors"]
        }
