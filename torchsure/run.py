"""One monitored fit: the twins, the readings that they give, and the state that carries them on."""

import math
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch.nn.parameter import is_lazy

from torchsure.data.hashing import fingerprint
from torchsure.data.perturbation import NoiseUnits, Perturbation
from torchsure.data.picture import picture_variances
from torchsure.errors import UnsupportedSetupError
from torchsure.history import Leverages
from torchsure.ranks import Ranks
from torchsure.risk import RiskEstimator, Targets, default_num_probes
from torchsure.settings import Settings
from torchsure.twins import choosing, preflight, snapshots, tuning
from torchsure.twins.lockstep import Lockstep
from torchsure.twins.readout import Readout
from torchsure.twins.shrinking import shrink
from torchsure.twins.survey import Survey

_SAMPLE_KEYS = 64  # enough of the rows' keys to tell whether two training sets overlap
_RECHECK_FACTOR = 8

_FINISHED: WeakKeyDictionary[torch.nn.Module, dict[str, Any]] = WeakKeyDictionary()
"""Each module's last run, so that a new callback on a trained module does not count from zero."""


class Run:
    def __init__(self, trainer: Any, settings: Settings, saved: dict[str, Any] | None) -> None:
        """``saved`` is the state that a checkpoint or an earlier fit left, if any."""
        self.trainer, self.settings = trainer, settings
        module = trainer.lightning_module
        ranks = Ranks(trainer.global_rank, trainer.world_size, trainer.strategy.root_device)
        self.initial_weights = weights_fingerprint(module)
        saved = self._applicable(saved)
        preflight.check_memory(module, settings.num_probes or 1, ranks.device)
        self.survey = survey = Survey(trainer, ranks, settings.fields, settings.predict_mode, settings.seed)
        self.size = survey.census.size
        num_probes = settings.num_probes or default_num_probes(self.size)
        preflight.check_memory(module, num_probes, ranks.device)
        units = NoiseUnits(survey.census, settings.noise_std)
        self.estimator = RiskEstimator(self._targets(units))
        perturbation = Perturbation(units, num_probes, settings.seed, self.estimator.step_scale)
        self.lockstep = Lockstep(trainer, ranks, perturbation, *self._path(num_probes))
        self.readout = Readout(perturbation, settings.predict_mode)
        self.resumed = False
        """Whether this continues the saved run's epochs, and not merely its weights."""
        self._readings, self._next_recheck, self._changes_seen = 0, 1, 0
        self._identity = {
            "noise_std": settings.noise_std if survey.layout.error_bars is None else "error bars",
            "num_probes": num_probes,
            "seed": settings.seed,
            "training set": [self.size, int(survey.census.keys.sum())],
        }
        if saved is not None and self._same_problem(saved):
            self.resumed = trainer.global_step == saved["global_step"]
            self.initial_weights = saved["initial_weights"]
            self.estimator.load_state_dict(saved["estimator"])
            snapshots.load(self.lockstep, saved["twins"], self.resumed)
        perturbation.check_resolution(survey.first)
        self._finest_scale = 4 * perturbation.finest_scale(survey.first)

    def read(self, epoch: int) -> tuple[dict[str, float], Leverages | None]:
        """The metrics of the weights as they are now. If the model has diverged, there are none."""
        lockstep, follower = self.lockstep, self.lockstep.follower
        preflight.check_no_averaging(self.trainer)
        self._readings += 1
        if self._readings >= self._next_recheck or follower.unfollowed_changes > self._changes_seen:
            self._changes_seen = follower.unfollowed_changes
            self._next_recheck = self._readings * _RECHECK_FACTOR
            self.survey.recheck(lockstep.lanes[0], compare=not follower.hooks_move_weights)
        sums, leverages = self.readout(lockstep.lanes, self.survey.traits)
        if not np.isfinite(sums.rss).all():
            return {}, None
        if not np.isfinite(sums.df_squares).all():
            alive = [number for number, lane in enumerate(lockstep.lanes) if number and lane.alive]
            for number in np.array(alive)[~np.isfinite(sums.df_squares)]:
                lockstep.retire(number, "went to NaN")
            sums, leverages = self.readout(lockstep.lanes, self.survey.traits)
        if not len(sums.df):
            return {"train_mse": float(sums.rss.sum()) / self.size}, None
        metrics = self.estimator.update(epoch, sums)
        self._shrink()
        return {name: value for name, value in metrics.items() if math.isfinite(value)}, leverages

    def _shrink(self) -> None:
        scale = max(self.estimator.step_scale, self._finest_scale)
        if scale < self.lockstep.perturbation.scale:
            shrink(self.lockstep, scale)

    def state_dict(self) -> dict[str, Any] | None:
        """None if an interrupt has left the model and the twins at different steps."""
        lockstep = self.lockstep
        if not lockstep.settle_for_saving():
            return None
        return {
            "identity": self._identity,
            "sample_keys": torch.from_numpy(self.survey.census.keys[:_SAMPLE_KEYS].view(np.int64).copy()),
            "global_step": self.trainer.global_step,
            "module": id(self.trainer.lightning_module),
            "initial_weights": self.initial_weights,
            "weights": weights_fingerprint(self.trainer.lightning_module),
            "estimator": self.estimator.state_dict(),
            "twins": snapshots.save(lockstep),
        }

    def finish(self) -> dict[str, Any] | None:
        """The state from which a later fit goes on. A ``fast_dev_run`` is too short to count."""
        state = None if self.trainer.fast_dev_run else self.state_dict()
        if state is not None:
            _FINISHED[self.trainer.lightning_module] = state
        return state

    def _applicable(self, saved: dict[str, Any] | None) -> dict[str, Any] | None:
        """The saved state if it belongs to these weights, or None if they start a new count."""
        for state in (saved, _FINISHED.get(self.trainer.lightning_module)):
            if state is not None and state["weights"] == self.initial_weights:
                return state
        if self.trainer.global_step > 0:
            raise UnsupportedSetupError(
                "This run resumes from weights whose twins were not saved with them, so df would restart at "
                "zero for a model that has already spent some. Resume from a checkpoint that was written "
                "with this same callback, or train from the start."
            )
        same_module = saved is not None and saved["module"] == id(self.trainer.lightning_module)
        if saved is not None and same_module and saved["initial_weights"] != self.initial_weights:
            raise UnsupportedSetupError(
                "The module's weights have changed since this callback last trained it, so its twins no longer "
                "match. To go on from a checkpoint, pass ckpt_path= to fit. If the weights were initialised "
                "afresh, use a new callback."
            )
        return None

    def _same_problem(self, saved: dict[str, Any]) -> bool:
        """False for a second fit on other rows, on which the weights so far have spent nothing."""
        different = [name for name, value in self._identity.items() if saved["identity"][name] != value]
        overlap = np.isin(saved["sample_keys"].cpu().numpy().view(np.uint64), self.survey.census.keys).any()
        if different and (overlap or self.trainer.global_step > 0):
            raise UnsupportedSetupError(
                f"The twins were trained with another {' and '.join(different)}, so they cannot go on. "
                "Use the same arguments and data as before, or train from the start."
            )
        return not different

    def _targets(self, units: NoiseUnits) -> Targets:
        census = self.survey.census
        # Every rank must score the readings alike.
        pilot = self.survey.ranks.gather(picture_variances(census))[0]
        squares = (units(self.survey.first) / math.sqrt(units.variance or 1)) ** 2
        evenness = float(squares.mean() ** 2 / (squares**2).mean()) if units.variance else 1.0
        return Targets(census.groups.count, census.groups.std, units.variance, pilot, evenness)

    def _path(self, num_probes: int) -> tuple[str | None, tuning.Tuning]:
        """Why the twins are not to be stacked, if they are not, and how else to speed them up."""
        vectorize, survey, trainer = self.settings.vectorize, self.survey, self.trainer
        device = survey.ranks.device
        obstacle = "vectorize=False" if vectorize is False else choosing.obstacle(trainer)
        faster = None
        if not (
            obstacle or vectorize or choosing.stacking_pays(survey.work, survey.weights, num_probes, device)
        ):
            obstacle = "stacking would be slower for this network"
            if device.type == "cpu" and not any(map(is_lazy, trainer.lightning_module.parameters())):
                faster = tuning.candidate(trainer.lightning_module, trainer.optimizers[0])
                faster = faster if survey.same_when_tuned(faster) else None
        return survey.ranks.gather((obstacle, faster))[0]


def weights_fingerprint(module: torch.nn.Module) -> int:
    return fingerprint([parameter for parameter in module.parameters() if not is_lazy(parameter)])
