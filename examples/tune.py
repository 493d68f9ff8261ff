"""Tune a network with Optuna on best_score: one fit a trial, no validation split, and poor trials pruned."""

import argparse
import logging
import warnings

import lightning as L
import optuna
from diabetes import Diabetes, Network

from torchsure import SUREEarlyStopping


class Pruning(L.Callback):
    def __init__(self, trial, stop):
        self.trial, self.stop = trial, stop

    def on_train_epoch_end(self, trainer, pl_module):
        if self.stop.best_score is not None:
            self.trial.report(self.stop.best_score, trainer.current_epoch)
            if self.trial.should_prune():
                raise optuna.TrialPruned


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="fewer trials and epochs")
    trials, epochs = (5, 5) if parser.parse_args(argv).quick else (20, 200)
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module="lightning")
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    data, fits = Diabetes(), {}

    def objective(trial):
        L.seed_everything(0, verbose=False)
        network = Network(
            width=trial.suggest_int("width", 8, 128, log=True),
            weight_decay=trial.suggest_float("weight_decay", 1e-4, 0.3, log=True),
            lr=trial.suggest_float("lr", 1e-4, 0.03, log=True),
        )
        # Scores compare only if they are made alike, and by default a costly network would get no folds.
        stop = SUREEarlyStopping(folds=5, verbose=False)
        callbacks = [stop, Pruning(trial, stop)]
        L.Trainer(max_epochs=epochs, callbacks=callbacks, barebones=True, devices=1).fit(network, data)
        fits[trial.number] = network, stop.best_epoch
        return stop.best_score

    pruner = optuna.pruners.MedianPruner(n_startup_trials=trials // 4, n_warmup_steps=epochs // 20)
    study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=0), pruner=pruner)
    study.optimize(objective, n_trials=trials)

    network, epoch = fits[study.best_trial.number]  # it has trained on every row, so there is no refit
    chosen = ", ".join(f"{name} {value:.3g}" for name, value in study.best_params.items())
    print(f"{trials - len(fits)} of {trials} trials were pruned. The best has {chosen}, at epoch {epoch}.")
    print(
        f"Its score is {study.best_value:.3f}, and its error on unseen rows {data.unseen_error(network):.3f}."
    )


if __name__ == "__main__":
    main()
