import json
import math

import numpy as np
import pytest

from torchsure._estimators.stopping import StopRule


def reading(score, df=40.0, stderr=2.0):
    return {"smoothed_risk": score, "df": df, "df_stderr": stderr}


def follow(rule, scores, epochs=None):
    """The best epoch and the one at which the rule first asks to stop."""
    best = None
    for epoch, score in zip(epochs or range(len(scores)), scores, strict=True):
        best = epoch if rule.observe(epoch, reading(score)) else best
        if rule.reason_to_stop():
            return best, epoch
    return best, None


def valley(best, epochs):
    return [1 + abs(epoch - best) for epoch in epochs]


@pytest.mark.parametrize("every", [1, 5])
@pytest.mark.parametrize("patience", [1, 3, 40])
def test_a_given_patience_counts_readings(patience, every):
    epochs = range(0, 500, every)
    assert follow(StopRule(400, patience), valley(20, epochs), epochs) == (20, 20 + patience * every)


@pytest.mark.parametrize(("best", "stop"), [(0, 21), (9, 39), (999, 2019)])
def test_the_default_patience_grows_with_the_run(best, stop):
    assert follow(StopRule(400), valley(best, range(5000))) == (best, stop)


@pytest.mark.parametrize(("every", "stop"), [(5, 69), (25, 99)])
def test_the_default_patience_counts_epochs_but_wants_three_readings(every, stop):
    epochs = range(every - 1, 500, every)
    assert follow(StopRule(400), valley(24, epochs), epochs) == (24, stop)


def test_a_second_fit_that_numbers_its_epochs_from_zero_goes_on_counting():
    rule = StopRule(400)
    assert follow(rule, valley(9, range(30))) == (9, None)
    assert follow(rule, [5.0] * 30) == (None, 9)


def test_an_improvement_withdraws_the_request_to_stop():
    rule = StopRule(400, patience=2)
    assert follow(rule, [1, 2, 2]) == (0, 2)
    assert rule.observe(3, reading(0.5))
    assert rule.reason_to_stop() is None


def test_gains_within_min_delta_do_not_count():
    assert follow(StopRule(400, 2, min_delta=0.1), [1.0, 0.8, 0.75, 0.71]) == (1, 3)


def test_a_reading_without_a_score_is_never_the_best():
    assert follow(StopRule(400, 2), [math.nan] * 9) == (None, None)
    assert follow(StopRule(400, 2), [math.nan, math.nan, 1.0, math.nan, math.nan]) == (2, 4)
    assert StopRule(400).doubt() is None


@pytest.mark.parametrize(
    ("df", "stderr", "words"),
    [(330, 1, "interpolates"), (450, 1, "interpolates"), (100, 40, "too noisy"), (-30, 2, "too noisy")],
)
def test_a_doubtful_best_is_called_so_until_a_sound_one_replaces_it(df, stderr, words):
    rule = StopRule(400)
    rule.observe(0, reading(1.0, df, stderr))
    rule.observe(1, reading(2.0))
    assert words in rule.doubt()
    rule.observe(2, reading(0.5, stderr=math.nan))
    assert rule.doubt() is None


@pytest.mark.parametrize("patience", [None, 4])
def test_resuming_from_plain_numbers_is_exact(patience):
    rng = np.random.default_rng(0)
    straight = StopRule(400, patience)
    for epoch in range(120):
        resumed = StopRule(400, patience)
        resumed.load_state_dict(json.loads(json.dumps(straight.state_dict(), allow_nan=False)))
        metrics = reading(*rng.uniform([epoch / 50, 0], [1 + epoch / 50, 400]), rng.choice([1, 50, math.nan]))
        assert resumed.observe(epoch, metrics) is straight.observe(epoch, metrics)
        assert (resumed.reason_to_stop(), resumed.doubt()) == (straight.reason_to_stop(), straight.doubt())
        assert "np." not in repr(straight.state_dict())
    assert straight.reason_to_stop()
