"""Choosing the axis of rows and the fields that identify one, by reading the same samples twice."""

from dataclasses import replace
from typing import Any

import numpy as np

from torchsure._data.identity import Column, RowIdentity, possible_columns
from torchsure._data.layout import Layout
from torchsure.errors import UnsupportedSetupError


def identify_rows(layout: Layout, batch: Any, regrouped: Any, one_sample: bool) -> None:
    """Set the layout's axis and identity. ``regrouped`` has samples of ``batch`` in another order, or is None.

    A field that differs between the two, such as an augmented input, cannot identify a row.
    """
    identity = layout.identity
    if layout.holds_targets:
        identity.by_position = True
        return

    def is_stable(trial: RowIdentity) -> bool:
        layout.identity = trial
        return regrouped is None or bool(np.isin(layout.read(regrouped).keys, layout.read(batch).keys).all())

    leaves = layout.read(batch).leaves
    axes = 1 if layout.one_row or layout.mixture else min(leaves[path].ndim for path in layout.targets)
    for axis in range(axes):
        layout.axis = axis
        if is_stable(identity):
            break
    else:
        raise UnsupportedSetupError(
            "A sample's targets change each time that it is read, as with random crops, flips or padding. "
            "SURE needs fixed targets. Let the data set return whole samples, or a fixed list of tiles, "
            "and augment only the inputs. Mark padding with mask=<field> or missing_value=<value>."
        )
    count = len(layout.read(batch))
    if layout.sample_id is not None:
        identity = replace(identity, columns=[Column(layout.sample_id)])
        if not identity.entries(leaves, count):
            raise UnsupportedSetupError(
                f"sample_id={layout.fields.sample_id!r} must hold one number or name for each row of the batch."
            )
    else:
        others = {path: leaf for path, leaf in leaves.items() if path not in layout.targets}
        for ways in possible_columns(others, count, layout.one_row):
            for column in ways:
                # Without a second reading, an axis can have the right size by chance.
                credible = regrouped is not None or column.axis == layout.axis
                trial = replace(identity, columns=[*identity.columns, column])
                if credible and trial.entry(column, leaves, count) is not None and is_stable(trial):
                    identity = trial
                    break
        identity.by_position = one_sample and count > 1
    layout.identity = identity
