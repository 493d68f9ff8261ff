"""Deciding which twins a run gets, how they step, and when they are read."""

import math
from dataclasses import dataclass

import torch
from torch import nn

from torchsure._data import trees
from torchsure._engine.learner import Learner
from torchsure._engine.stacked import optimizer as stacked_optimizer
from torchsure._engine.survey import Survey
from torchsure._estimators.fold_assignment import Cases
from torchsure._estimators.risk import default_num_probes
from torchsure._settings import Settings
from torchsure.errors import UnsupportedSetupError

_FOLDS, _FEW_FOLDS = 5, 3
_PROBES_BESIDE_FOLDS = 4
_MAX_CASES_FOR_FOLDS = 4096  # with more, a network seldom has df near n, and SURE does as well
_COSTLY_MICROSECONDS = 3000  # beyond this a twin costs about what the model does, stacked or not
_VALUES_FOR_ONE_PROBE = 4096


@dataclass(frozen=True)
class Plan:
    num_probes: int
    num_folds: int


def is_costly(survey: Survey) -> bool:
    return survey.work.microseconds > _COSTLY_MICROSECONDS


def choose_twins(
    settings: Settings, survey: Survey, cases: Cases, noise_is_known: bool, fitting: int
) -> Plan:
    """``fitting`` is how many twins the memory holds."""
    census, objective = survey.census, survey.predictor.objective
    costly = is_costly(survey)
    is_large = int((cases.cluster >= 0).sum()) > _MAX_CASES_FOR_FOLDS
    needs_folds = settings.fields.groups is not None or bool(objective.terms)
    problem = _why_no_folds(survey, cases, settings.folds or 2)
    folds = settings.folds
    if folds is None:
        helps = cases.are_new_inputs and not (noise_is_known or costly or is_large)
        helps |= cases.in_time and not noise_is_known
        folds = min(_FEW_FOLDS if costly or is_large else _FOLDS, cases.num_clusters)
        is_optional = objective.is_regression and settings.fields.groups is None
        if not (needs_folds or (helps and folds < fitting)) or (problem and is_optional):
            folds = 0
    if problem and (folds or (settings.folds is None and not objective.is_regression)):
        raise UnsupportedSetupError(problem)
    if not objective.is_regression:
        if not folds:
            raise UnsupportedSetupError(
                "This loss has no single prediction of each target, so df and SURE have no meaning, and only "
                "folds can score it. Leave folds=0 out."
            )
        return Plan(0, folds)
    probes = default_num_probes(census.size)
    if costly or census.picture is not None:
        probes = min(probes, 2 if costly else 8, math.ceil(_VALUES_FOR_ONE_PROBE / census.size))
    probes = max(min(probes, _PROBES_BESIDE_FOLDS if folds else probes, fitting - folds), 1)
    return Plan(settings.num_probes or probes, folds)


def _why_no_folds(survey: Survey, cases: Cases, count: int) -> str | None:
    if survey.sees_targets:
        return (
            "The network takes the targets as an input, so holding one out of the loss does not hide it. Pass "
            "folds=0, with a squared, L1 or Huber loss."
        )
    if others := survey.layout.other_targets:
        return (
            f"The loss also trains on {trees.name(others[0])}, which a held-out row would give away. Add it to "
            "target=, or pass folds=0."
        )
    if cases.num_clusters < count:
        return (
            f"{count} folds need as many independent rows or groups, and there are {cases.num_clusters}. Name "
            "smaller groups, or pass fewer folds."
        )
    return None


def obstacle_to_stacking(learner: Learner, settings: Settings, survey: Survey, num_twins: int) -> str | None:
    module = learner.module
    if settings.vectorize is False:
        return "vectorize=False"
    if cause := learner.obstacle() or stacked_optimizer.obstacle(learner.optimizers[0]):
        return cause
    if any(isinstance(part, nn.RNNBase | nn.RNNCellBase) for part in module.modules()):
        return "vmap has no recurrent layers"
    if any(getattr(part, "sparse", False) is True for part in module.modules()):
        return "gradients are sparse"
    if any(t.layout != torch.strided for t in module.buffers()) or any(
        p.is_complex() for p in module.parameters()
    ):
        return "the module has sparse tensors or complex weights"
    if survey.predictor.averaged is not None:
        return "the step keeps an average of its output"
    if not settings.vectorize and not survey.work.stacking_pays(num_twins, learner.ranks.device):
        return "stacking would be slower for this network"
    return None
