import logging

import pytest
from toys import Dot, sgd

from fpharness import AMPOptimizer, FP16Optimizer, LossScaler


def trace(outcomes, **options):
    scaler, scales = LossScaler(init_scale=8, growth_interval=2, **options), []
    for outcome in outcomes:
        scaler.update(overflow=outcome == "x")
        scales.append(scaler.scale)
    return scales


def test_a_skip_backs_off_and_resets_the_streak():
    assert trace(".x...x") == [8, 4, 4, 8, 8, 4]


def test_a_static_scale_never_moves():
    assert trace("x....", policy="static") == [8] * 5


def test_hysteresis_spends_credits_and_growth_refills_them():
    assert trace("x.xx..xx", policy="hysteresis") == [8, 8, 4, 2, 2, 4, 4, 2]


def test_the_cap_limits_growth_only():
    assert trace("..x..", max_scale=2) == [8, 8, 4, 4, 4]


@pytest.mark.parametrize(
    ("kind", "start", "cap"), [(FP16Optimizer, 2048, 8192), (FP16Optimizer, 2**15, 2**15), (AMPOptimizer, 2**22, 2**24)]
)
def test_default_caps_and_a_change_is_logged_only_when_there_is_one(kind, start, cap, caplog):
    wrapper = kind(Dot(), loss_scale=start, dls_upscale_interval=1)
    with caplog.at_level(logging.INFO, "fpharness"):
        for _ in range(5):
            assert wrapper.step(wrapper.model(1, 1) * 1e-4, sgd(wrapper)).applied
    assert (wrapper.loss_scale, len(caplog.messages)) == (cap, 0 if start == cap else 2)


@pytest.mark.parametrize("options", [{"init_scale": 0}, {"backoff_factor": 2}, {"growth_interval": 0}, {"policy": "x"}])
def test_settings_that_make_no_sense_are_refused(options):
    with pytest.raises(ValueError, match="must"):
        LossScaler(**options)
