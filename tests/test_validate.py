import dataclasses
import math

import pytest

from torchsure import divergence, smoothers, validate


def test_every_smoother_and_the_callback_pass(capsys):
    assert validate.main([]) == 0
    table = capsys.readouterr().out
    concrete = set(smoothers.__all__) - {"Criteria", "LinearSmoother", "TunableSmoother", "Tuning"}
    assert all(f"divergence: {name}(" in table for name in concrete)
    assert table.count("SUREMonitor") == len(validate.STEPS)
    assert "10 of 10" in table


def test_an_estimate_that_is_off_by_a_tenth_fails_the_command(capsys, monkeypatch):
    def inflated(*args, **kwargs):
        result = divergence(*args, **kwargs)
        return dataclasses.replace(result, df=1.1 * result.df)

    monkeypatch.setattr(validate, "divergence", inflated)
    monkeypatch.setattr(validate, "check_callback", lambda *_: [])
    assert validate.main([]) == 1
    assert capsys.readouterr().out.count("MISS") == 6


@pytest.mark.parametrize("stderr", [math.nan, 5.0])
def test_a_vague_estimate_does_not_pass(stderr):
    assert not validate.Check("vague", 20.0, 20.0, stderr).passed


def test_a_negative_seed_is_refused(capsys):
    with pytest.raises(SystemExit):
        validate.main(["--seed", "-1"])
    assert "must not be negative" in capsys.readouterr().err
