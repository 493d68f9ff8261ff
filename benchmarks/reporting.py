"""Means with standard errors, as Markdown tables."""

import pandas as pd


def mean_and_error(values: pd.Series, digits: int = 2) -> str:
    return f"{values.mean():.{digits}f}" + (f" ± {values.sem():.{digits}f}" if len(values) > 1 else "")


def markdown(table: pd.DataFrame) -> str:
    table = table.reset_index()
    rows = [table.columns, ["---"] * table.shape[1], *table.itertuples(index=False)]
    return "\n".join("| " + " | ".join(map(str, row)) + " |" for row in rows)


def means_by(results: pd.DataFrame, key: str, columns: list[str], digits: int = 2) -> str:
    means = results.groupby(key, sort=False)[columns].agg(mean_and_error, digits)
    return markdown(means)


def verdict(claim: str, met: bool) -> str:
    return f"- {'Met' if met else 'MISSED'}: {claim}"


def losses(results: pd.DataFrame, keys: list[str], ours: str, theirs: str) -> str:
    """Every group in which our mean is the worse, with the paired difference."""
    gaps = results.assign(gap=results[ours] - results[theirs]).groupby(keys, sort=False)["gap"]
    lost = [f"{' '.join(map(str, key))} ({mean_and_error(gap)})" for key, gap in gaps if gap.mean() > 0]
    return f"Lost to {theirs} in {len(lost)} of {gaps.ngroups}: {'; '.join(lost) or 'none'}."
