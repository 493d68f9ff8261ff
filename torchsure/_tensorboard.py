"""Writing readings to a TensorBoard ``SummaryWriter``."""

import math
import re
from collections.abc import Mapping
from typing import Any

from tensorboard.compat.proto.summary_pb2 import Summary

from torchsure.history import History

# Filed apart, so that TensorBoard's first page shows the curves that are read by themselves.
_APART = ("df_lower", "df_upper", "new_risk_stderr")


class Board:
    """``unit`` is what the curves are drawn against: ``"epoch"`` or ``"step"``."""

    def __init__(self, writer: Any, unit: str, prefix: str = "") -> None:
        self._writer, self._unit, self._prefix = writer, unit, prefix
        self._has_layout = False

    def add(self, metrics: Mapping[str, float], at: int) -> None:
        known = {self._tag(name): value for name, value in metrics.items() if not math.isnan(value)}
        if not self._has_layout and known:
            self._writer.add_custom_scalars(self._layout(metrics))
            self._has_layout = True
        # One event for all tags: writing an event costs more than a small network's step.
        summary = Summary(value=[Summary.Value(tag=tag, simple_value=value) for tag, value in known.items()])
        self._writer._get_file_writer().add_summary(summary, at)

    def conclude(self, history: History, summary: str) -> None:
        """Mark the chosen reading with a level line that ends there, and leave the summary as text."""
        times = history[self._unit]
        # Indented, it is a code block, so that no name of the user's is taken for Markdown.
        lines = ["    " + sentence for sentence in re.split(r"(?<=\.) (?=[A-Z])", " ".join(summary.split()))]
        self._writer.add_text(f"{self._prefix}sure/summary", "\n".join(lines), int(times[-1]))
        if history.best_epoch is not None:
            best = history.best_step if self._unit == "step" and history.best_step else history.best_epoch
            score = history.at(history.best_epoch)["smoothed_risk"]
            # TensorBoard keeps one point a step, and smooths any line but a level one.
            for at in sorted({0, best}):
                self._writer.add_scalar(f"{self._prefix}sure_charts/chosen_epoch", score, at)
        self._writer.flush()

    def _tag(self, name: str) -> str:
        return f"{self._prefix}{'sure_charts' if name in _APART else 'sure'}/{name}"

    def _layout(self, metrics: Mapping[str, float]) -> dict[str, Any]:
        """TensorBoard gives all of a run's lines one colour, so no chart has two that could be confused."""

        def lines(*tags: str) -> list[Any]:
            return ["Multiline", [f"^{re.escape(tag)}$" for tag in tags]]

        tag, chosen = self._tag, f"{self._prefix}sure_charts/chosen_epoch"
        charts = {
            "smoothed_risk": (
                f"Score to stop on; level line ends at chosen {self._unit}",
                lines(tag("smoothed_risk"), chosen),
            ),
            "new_risk": ("New rows (above) and training rows", lines(tag("new_risk"), tag("train_loss"))),
            "risk": ("SURE (above) and training error", lines(tag("risk"), tag("train_mse"))),
            "df": (
                "Degrees of freedom, with 95% interval",
                ["Margin", [tag("df"), tag("df_lower"), tag("df_upper")]],
            ),
        }
        has_probes = not math.isnan(metrics["df"])
        shown = {
            "smoothed_risk": True,
            "new_risk": not math.isnan(metrics["new_risk"]),
            "risk": has_probes,
            "df": has_probes,
        }
        return {f"torchsure, by {self._unit}": dict(chart for name, chart in charts.items() if shown[name])}
