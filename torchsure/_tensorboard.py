"""Writing readings to a TensorBoard ``SummaryWriter``."""

import math
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.custom_scalar import layout_pb2 as layout
from tensorboard.plugins.custom_scalar import metadata
from tensorboard.util.tensor_util import make_tensor_proto

from torchsure.history import History

# Filed apart, so that TensorBoard's first page shows the curves that are read by themselves.
_APART = ("df_lower", "df_upper", "new_risk_stderr", "chosen_epoch", "chosen_top")


class Board:
    """``unit`` is what the curves are drawn against: ``"epoch"`` or ``"step"``."""

    def __init__(self, writer: Any, unit: str, prefix: str = "") -> None:
        self._writer, self._unit, self._prefix = writer, unit, prefix
        self._has_layout = False

    def add(self, metrics: Mapping[str, float], at: int) -> None:
        known = {name: value for name, value in metrics.items() if not math.isnan(value)}
        if not self._has_layout and known:
            self._write(self._layout(metrics, has_choice=False), 0)
            self._has_layout = True
        self._add_scalars(known, at)

    def conclude(self, history: History, summary: str) -> None:
        """Shade the score's chart up to the chosen reading, and leave the summary as text."""
        last = int(history[self._unit][-1])
        # Indented, it is a code block, so that no name of the user's is taken for Markdown.
        lines = ["    " + sentence for sentence in re.split(r"(?<=\.) (?=[A-Z])", " ".join(summary.split()))]
        self._writer.add_text(self._tag("summary"), "\n".join(lines), last)
        if history.best_epoch is not None:
            best = history.best_step if self._unit == "step" and history.best_step else history.best_epoch
            reading = history.at(history.best_epoch)
            # TensorBoard keeps one point a step and smooths any line but a level one, so it can draw no
            # upright line. The edge of a level band serves as one. A band is drawn only if its top is in
            # view, and the view leaves out the highest twentieth of the values.
            top = np.nanquantile(history["smoothed_risk"], 0.9, method="lower")
            band = {"chosen_epoch": reading["smoothed_risk"], "chosen_top": float(top)}
            for at in sorted({0, best}):
                self._add_scalars(band, at)
            self._add_scalars({f"best_{self._unit}": best}, best)
            self._write(self._layout(reading, has_choice=True), 0)
        self._writer.flush()

    def _add_scalars(self, values: Mapping[str, float], at: int) -> None:
        # One event for all tags: writing an event costs more than a small network's step.
        scalars = [Summary.Value(tag=self._tag(name), simple_value=value) for name, value in values.items()]
        self._write(Summary(value=scalars), at)

    def _write(self, summary: Any, at: int) -> None:
        self._writer._get_file_writer().add_summary(summary, at)

    def _tag(self, name: str) -> str:
        return f"{self._prefix}{'sure_charts' if name in _APART else 'sure'}/{name}"

    def _layout(self, metrics: Mapping[str, float], has_choice: bool) -> Any:
        """TensorBoard gives all of a run's lines one colour, so no chart has two that could be confused."""

        def lines(title: str, *names: str) -> Any:
            tags = [f"^{re.escape(self._tag(name))}$" for name in names]
            return layout.Chart(title=title, multiline=layout.MultilineChartContent(tag=tags))

        def bands(title: str, *triples: tuple[str, str, str]) -> Any:
            series = [
                layout.MarginChartContent.Series(value=value, lower=lower, upper=upper)
                for value, lower, upper in (map(self._tag, names) for names in triples)
            ]
            return layout.Chart(title=title, margin=layout.MarginChartContent(series=series))

        # A band of no width, because TensorBoard does not smooth these, and smoothing delays a minimum.
        score = ("smoothed_risk", "smoothed_risk", "smoothed_risk")
        shade = ("chosen_epoch", "chosen_epoch", "chosen_top")
        chosen = f"Score, shaded up to the chosen {self._unit}"
        charts = [bands(chosen, score, shade) if has_choice else bands("Score to stop on", score)]
        if not math.isnan(metrics["new_risk"]):
            charts.append(lines("New rows (above), training rows (below)", "new_risk", "train_loss"))
        if not math.isnan(metrics["df"]):
            charts.append(lines("SURE (above), training error (below)", "risk", "train_mse"))
            charts.append(bands("Degrees of freedom, with 95% interval", ("df", "df_lower", "df_upper")))
        category = layout.Category(title=f"torchsure, by {self._unit}", chart=charts)
        # The writer's own add_custom_scalars allows only one band in a chart.
        tensor = make_tensor_proto(layout.Layout(category=[category]).SerializeToString())
        about = metadata.create_summary_metadata()
        return Summary(value=[Summary.Value(tag=metadata.CONFIG_SUMMARY_TAG, tensor=tensor, metadata=about)])
