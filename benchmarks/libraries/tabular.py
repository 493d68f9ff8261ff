"""pytorch-tabular: data frames in, a dict for a batch, and a loss summed over the target columns."""

from functools import partial

import numpy as np
import pandas as pd
from pytorch_tabular import TabularModel
from pytorch_tabular.config import DataConfig, OptimizerConfig, TrainerConfig
from pytorch_tabular.models import CategoryEmbeddingModelConfig

from benchmarks.libraries.case import EPOCHS, Case, noisy, table

X, Y = table()
NUMBERS = [f"x{column}" for column in range(X.shape[1])]
FRAME = pd.DataFrame(X, columns=NUMBERS).assign(site=np.resize(["north", "south", "east"], len(X)))


def fit(targets, callbacks, names, categories):
    frame = FRAME.assign(**dict(zip(names, targets.T, strict=True)))
    model = TabularModel(
        data_config=DataConfig(target=names, continuous_cols=NUMBERS, categorical_cols=categories),
        model_config=CategoryEmbeddingModelConfig(task="regression", layers="32-16", learning_rate=0.01),
        optimizer_config=OptimizerConfig(),
        # By default the library stops on a validation split, and reloads the epoch that was best there.
        trainer_config=TrainerConfig(
            batch_size=32,
            max_epochs=EPOCHS,
            accelerator="cpu",
            early_stopping=None,
            checkpoints=None,
            load_best=False,
            progress_bar="none",
            trainer_kwargs={"enable_model_summary": False},
        ),
        verbose=False,
    )
    # Without a validation frame it would take a fifth of the rows for one.
    model.fit(train=frame, validation=frame.head(8), callbacks=callbacks)
    return model.predict(frame, progress_bar=None)[[f"{name}_prediction" for name in names]].to_numpy()


CASES = [
    Case("category embedding", Y, partial(fit, names=["y"], categories=["site"])),
    Case(
        "two targets, no categories",
        noisy(X[:, :2] + np.sin(X[:, 2:4])),
        partial(fit, names=["y", "z"], categories=[]),
    ),
]
