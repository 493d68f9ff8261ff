"""Giving a run its estimators."""

from dataclasses import replace

import torch
from torch import Tensor

from torchsure._engine import audit, memory
from torchsure._engine.planning import Plan, choose_twins
from torchsure._engine.steps import Curriculum, Step
from torchsure._engine.survey import Survey
from torchsure._engine.twins import Lane
from torchsure._estimators.base import Estimator
from torchsure._estimators.fold_assignment import find_cases
from torchsure._estimators.folds import Folds
from torchsure._estimators.noise_model import NoiseModel
from torchsure._estimators.probes import Probes
from torchsure._settings import Settings
from torchsure._step.calls import map_tensors
from torchsure.errors import UnsupportedSetupError


def assemble(survey: Survey, settings: Settings, models_dependence: bool) -> tuple[Curriculum, Plan]:
    census, objective, ranks = survey.census, survey.predictor.objective, survey.twins.learner.ranks
    noise = NoiseModel(census, settings, models_dependence) if objective.is_regression else None
    inputs = [survey.first.leaves.get(path, survey.trials.held.get(path)) for path in objective.inputs]
    cases = find_cases(census, [tuple(tensor.shape) for tensor in inputs if isinstance(tensor, Tensor)])
    noise_is_known = noise is not None and noise.targets.noise_variance is not None
    plan = ranks.gather(
        choose_twins(settings, survey, cases, noise_is_known, memory.twins_that_fit(survey.twins))
    )[0]
    estimators: list[Estimator] = []
    if plan.num_folds:
        estimators.append(Folds(census, cases, plan.num_folds, settings.seed))
        if not all(ranks.gather(_holds_rows_out(survey, Curriculum(census, estimators, objective)))):
            if settings.folds or settings.fields.groups is not None or not objective.is_regression:
                raise UnsupportedSetupError(
                    "The step mixes the targets of several rows before they meet the network, so a fold cannot "
                    "be held out. Let each row's loss depend on its own target alone"
                    + (", or pass folds=0." if objective.is_regression else ".")
                )
            return assemble(survey, replace(settings, folds=0), models_dependence)
    if noise is not None:
        estimators.insert(0, probes := Probes(census, noise, plan.num_probes, settings.seed, survey.first))
        probes.moves_input = survey.sees_targets
    memory.check_memory(survey.twins, plan.num_probes + plan.num_folds)
    return Curriculum(census, estimators, objective), plan


def _holds_rows_out(survey: Survey, curriculum: Curriculum) -> bool:
    """Whether a fold twin's step stays the same when its held-out targets change."""
    twins, trials, rows = survey.twins, survey.trials, survey.first
    step = Step(trials.moment, rows.batch, trials.random, {})
    curriculum.assign([step])
    assert step.tasks.held_out is not None
    lane = 1 + int(step.tasks.held_out[1:].flatten(1).float().mean(dim=1).argmax())
    swapped = rows.targets.roll(1, dims=0 if len(rows) > 1 else 1)
    # A value that marks a gap must stay where it is.
    observed = torch.from_numpy(survey.alignment.observed).to(swapped.device)
    altered = step.tasks.held_out[lane] & observed & observed.roll(1, dims=0 if len(rows) > 1 else 1)
    outcomes = []
    with survey.backstage(trials.moment), torch.compiler.set_stance("force_eager"):
        for targets in (rows.targets, torch.where(altered, swapped, rows.targets)):
            step.tasks.targets[lane] = targets
            batch, held, around_loss = curriculum.lesson(step, lane)
            own = map_tensors(twins.of_lane(0), torch.clone)
            twins.enter(Lane([{} for _ in twins.learner.optimizers]), own, trials.moment, None, held)
            trials.random.restore()
            twins.learner.step(batch, replace(trials.moment, batch_idx=0), False, around_loss)
            tensors = twins.model_tensors().values()
            gradients = [t.grad.to_dense().clone() for t in tensors if t.is_leaf and t.grad is not None]
            outcomes.append(gradients or [t.detach().clone() for t in tensors])
            twins.rest()
    # Targets that are scaled by their own batch's spread leak a little, as they do in any cross-validation.
    is_scaled = survey.alignment.gain is not None
    return is_scaled or audit.agree(outcomes[0], outcomes[1], 100 * audit.tolerance(twins.learner))
