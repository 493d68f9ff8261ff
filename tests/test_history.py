import json
import sys

import matplotlib.pyplot as plt
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from torchsure import History, Leverages
from torchsure.history import METRICS

VERSION_1 = {
    "torchsure_history": 1,
    "best_epoch": 4,
    "columns": {
        "epoch": [0, 4],
        "df": [1.5, 3.0],
        "df_stderr": [None, 0.5],
        "df_lower": [None, 2.0],
        "df_upper": [None, 4.0],
        "train_mse": [1.0, 0.5],
        "risk": [1.1, 0.7],
        "smoothed_risk": [1.1, 0.75],
        "signal_mse": [0.85, 0.45],
        "noise_std": [0.5, 0.5],
        "gcv": [1.2, 0.8],
    },
}


@pytest.fixture
def history(tmp_path):
    (tmp_path / "stored.json").write_text(json.dumps(VERSION_1))
    return History.load("stored.json")


def test_version_1_opens_whole(history):
    for name, values in VERSION_1["columns"].items():
        assert history[name] == pytest.approx(np.array(values, dtype=float), nan_ok=True)
    assert history.at(history.best_epoch)["risk"] == history["sure/risk"][1] == 0.7


@settings(max_examples=25, derandomize=True, database=None, deadline=None)
@given(st.lists(st.dictionaries(st.sampled_from(METRICS), st.floats(allow_infinity=False)), max_size=40))
def test_saving_and_loading_loses_nothing(readings):
    history = History(best_epoch=len(readings) or None)
    for epoch, reading in enumerate(readings):
        history.append(epoch, reading)
    history.save("history.json")
    assert History.load("history.json") == history


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_again_by_an_editor(history, encoding, tmp_path):
    (tmp_path / "edited.json").write_text(json.dumps(VERSION_1, indent=2), encoding, newline="\r\n")
    assert History.load("edited.json") == history


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("epoch,df\n0,1", "Expecting value"),
        ("{}", "torchsure_history"),
        ('{"torchsure_history": 3}', "newer"),
    ],
)
def test_other_files_are_refused(text, cause, tmp_path):
    (tmp_path / "other").write_text(text)
    with pytest.raises(ValueError, match=f"other is not a file from History.save.*{cause}"):
        History.load("other")


def test_unknown_names_and_epochs(history):
    with pytest.raises(KeyError, match="holds epoch, df"):
        history["loss"]
    with pytest.raises(KeyError, match="no reading for epoch 2"):
        history.at(2)


def test_dataframes(history):
    assert history.to_dataframe().set_index("epoch").loc[4, "df"] == 3.0
    leverages = Leverages(np.array([3, 7]), np.array([0.1, 0.9]), np.array([0.01, 0.02]))
    assert leverages.to_dataframe().loc[7].tolist() == [0.9, 0.02]


def test_plot_draws_on_the_given_axes(history):
    _, axes = plt.subplots(2)
    errors, freedom = history.plot(axes)
    assert errors is axes[0]
    assert [list(line.get_ydata()) for line in errors.lines[:2]] == [[1.1, 0.7], [1.0, 0.5]]
    assert list(freedom.lines[-1].get_xdata()) == [4, 4]


def test_a_missing_extra_names_the_command(history, monkeypatch):
    monkeypatch.setitem(sys.modules, "pandas", None)
    with pytest.raises(ImportError, match=r'pandas.*pip install "\.\[plot\]"'):
        history.to_dataframe()
