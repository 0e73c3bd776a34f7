import math
from statistics import fmean

import pytest
import torch
import torch.nn.functional as F
from scipy import stats
from torch import nn

from fpharness import Run, wrap
from fpharness.advice.cost_model import Sensitivity, predicted_rise, rise_interval
from fpharness.advice.result import rounded
from fpharness.advice.sensitivity import SensitivityMeter, Subject
from fpharness.numerics.plans import Plan

NO_MODEL_ERROR = (1, 1)


def classification(rows):
    """Return a model, inputs, and labels that are drawn from the model's own probabilities."""
    torch.manual_seed(0)
    model, inputs = nn.Linear(32, 10), 3 * torch.randn(rows, 32)
    return model, inputs, model(inputs).softmax(1).multinomial(1)[:, 0]


def sensitivities(mode, reduction, size, draws):
    """Return the sensitivity on all of the data, and on each of several separate draws of four batches."""
    model, inputs, labels = classification(4 * size * draws)
    wrapper, plan, rows = wrap(model, "fp32"), Plan.parse(mode), torch.arange(len(inputs))

    def measured(batches, reduction):
        subject = Subject(
            [wrapper], lambda rows: F.cross_entropy(model(inputs[rows]), labels[rows], reduction=reduction), {}
        )
        return SensitivityMeter(subject, batches).measure(plan)

    return measured(rows.split(size), "none"), [measured(draw.split(size), reduction) for draw in rows.split(4 * size)]


@pytest.mark.parametrize("reduction", ["none", "mean"])
@pytest.mark.parametrize("mode", ["fp8", "nvfp4"])
def test_the_intervals_of_independent_draws_hold_the_prediction_from_all_the_data(mode, reduction):
    whole, draws = sensitivities(mode, reduction, size=64, draws=20)
    truth = predicted_rise(whole, 0.1)
    of_noise = [rise_interval(draw, 0.1, NO_MODEL_ERROR) for draw in draws]
    assert sum(low <= truth <= high for low, high in of_noise) >= 17
    assert all(low <= truth <= high for low, high in (rise_interval(draw, 0.1) for draw in draws))
    width = math.exp(fmean(math.log(high / low) for low, high in of_noise))
    assert width < (2.5 if reduction == "none" else 40)


def test_the_means_of_large_batches_give_a_steady_forward_loss():
    whole, draws = sensitivities("mxfp4", "mean", size=4096, draws=8)
    assert [draw.forward for draw in draws] == pytest.approx([whole.forward] * 8, rel=0.3)


@pytest.mark.parametrize("degrees", [1, 3, 100])
def test_the_interval_of_the_forward_loss_is_that_of_a_variance(degrees):
    found = rise_interval(Sensitivity(1, 0, 0, 0, forward_se=math.sqrt(2 / degrees)), 1, NO_MODEL_ERROR)
    assert found == pytest.approx(degrees / stats.chi2.ppf([0.975, 0.025], degrees), rel=0.02)


def test_without_noise_the_interval_is_the_cost_models_error_and_an_overflow_has_no_bound():
    assert rise_interval(Sensitivity(0.6, 0, 0, 0), 1) == pytest.approx((0.2, 1.2))
    assert rise_interval(Sensitivity(math.nan, 0, 0, 0, math.nan), 1) == (math.inf, math.inf)


def test_a_figure_has_one_digit_and_none_far_below_the_margin():
    values = (0, 4e-5, 0.00037, 0.0096, 0.0234, 270.0, math.inf)
    assert [rounded(value, 0.01) for value in values] == ["0", "0", "0.0004", "0.01", "0.02", "300", "overflow"]


@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_a_plan_is_advised_only_if_its_interval_is_within_the_margin(reduction):
    model, inputs, labels = classification(512)
    batches, optimizer = torch.arange(512).split(64), torch.optim.Adam(model.parameters())

    def losses(rows):
        return F.cross_entropy(model(inputs[rows]), labels[rows], reduction=reduction)

    with Run("run") as run:
        wrapper = run.wrap(model)
        for rows in batches[:5]:
            wrapper.step(losses(rows).mean(), optimizer)
        loose = run.advise(losses, batches, loss_margin=100, modes=["nvfp4"])
        low, high = loose.interval
        strict = run.advise(losses, batches, loss_margin=0.999 * high, modes=["nvfp4"])
    assert loose.precision == "nvfp4" and 0 < low < loose.predicted_rise < 0.999 * high / 2
    assert strict.precision == "amp-bf16" and strict.interval[1] < high
    assert loose.updates == 5 and "a run of 5 updates" in loose.details.answer and "--horizon" in str(loose)


class OnMps(torch.Tensor):
    """A tensor that has no float64 until it is moved to the CPU, as on Apple's MPS."""

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        result = super().__torch_function__(function, types, args, kwargs)
        if isinstance(result, OnMps) and function is torch.Tensor.cpu:
            return result.as_subclass(torch.Tensor)
        if isinstance(result, OnMps) and function is not torch.Tensor.dtype.__get__ and result.dtype == torch.float64:
            raise TypeError("The MPS framework doesn't support float64.")
        return result


def test_the_losses_may_be_on_a_device_without_float64():
    model, inputs, labels = classification(64)
    wrapper = wrap(model, "fp32")

    def measured(kind):
        def losses(rows):
            return F.cross_entropy(model(inputs[rows]), labels[rows], reduction="none").as_subclass(kind)

        return SensitivityMeter(Subject([wrapper], losses, {}), torch.arange(64).split(16)).measure(Plan.parse("fp8"))

    assert measured(OnMps) == measured(torch.Tensor)


class CudnnLSTM(nn.LSTM):
    def forward(self, inputs):
        if not self.training and torch.is_grad_enabled():
            raise RuntimeError("cudnn RNN backward can only be called in training mode")
        return super().forward(inputs)[0]


def test_an_lstm_in_eval_mode_is_measured_without_dropout_and_stays_in_eval_mode():
    def measured(dropout, training):
        torch.manual_seed(0)
        model, batches = CudnnLSTM(16, 16, 2, dropout=dropout), torch.randn(2, 3, 4, 16)
        subject = Subject([wrap(model, "fp32")], lambda batch: model.train(training)(batch).square().sum(2), {})
        found = SensitivityMeter(subject, list(batches)).measure(Plan.parse("fp8"))
        assert (model.training, model.dropout) == (training, dropout)
        return found

    assert measured(0.5, training=False) == measured(0.0, training=True) != measured(0.5, training=True)
