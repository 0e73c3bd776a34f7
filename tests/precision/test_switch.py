import copy
import json

import pytest
import torch
from toys import flat, mlp, mse

import fpharness
from fpharness.errors import InputError

PAIRS = [("fp32", "fp8"), ("mxfp4", "bf16"), ("fp32", "fp16"), ("amp", "amp-bf16"), ("bf16", "fp8-delayed")]


def train(model, wrapper, optimizer, updates, plain=False):
    for update in updates:
        if plain:
            optimizer.zero_grad()
            mse(model, update).backward()
            optimizer.step()
        else:
            wrapper.step(mse(model, update), optimizer)


def switched_by_hand(first, second, **layers):
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for mode, updates in ((first, range(3)), (second, range(3, 6))):
        wrapper = fpharness.wrap(model, mode, layers=layers.get(mode))
        train(model, wrapper, optimizer, updates)
        wrapper.unwrap()
    return flat(model.parameters())


@pytest.mark.parametrize(("first", "second"), PAIRS)
def test_a_switch_equals_wrapping_the_model_again(first, second):
    model = mlp()
    wrapper = fpharness.wrap(model, first, switch_at=3, switch_to=second)
    train(model, wrapper, torch.optim.Adam(model.parameters(), 0.01), range(6))
    assert torch.equal(flat(model.parameters()), switched_by_hand(first, second))
    assert wrapper.loss_scale == (8192 if second == "fp16" else 1)


def test_a_plain_loop_switches_even_if_it_drops_the_wrapper():
    model = mlp()
    fpharness.wrap(model, "fp32", switch_at=3, switch_to="fp8")
    train(model, None, torch.optim.Adam(model.parameters(), 0.01), range(6), plain=True)
    assert torch.equal(flat(model.parameters()), switched_by_hand("fp32", "fp8"))


@pytest.mark.parametrize(("first", "second"), [("fp32", "fp16"), ("fp16", "mxfp4")])
def test_a_plain_loop_in_a_run_switches_and_logs_it(first, second):
    with fpharness.Run("r", precision=first, switch_at=3, switch_to=second) as run:
        run.wrap(model := mlp())
        train(model, None, torch.optim.Adam(model.parameters(), 0.01), range(6), plain=True)
    assert torch.equal(flat(model.parameters()), switched_by_hand(first, second))
    events = map(json.loads, (run.folder / "events.jsonl").read_text().splitlines())
    assert [(event["update"], event["precision"]) for event in events if event["event"] == "switch"] == [(3, second)]


@pytest.mark.parametrize(("first", "second"), [("fp32", "mxfp4"), ("mxfp4", "fp32"), ("fp16", "bf16")])
def test_a_copy_of_the_model_switches_with_it(first, second):
    model = mlp()
    wrapper = fpharness.wrap(model, first, switch_at=2, switch_to=second)
    average, other_wrapper = copy.deepcopy(model), copy.deepcopy(wrapper)
    before = mse(other_wrapper.model)
    train(model, wrapper, torch.optim.Adam(model.parameters(), 0.01), range(3))
    average.load_state_dict(model.state_dict())
    fpharness.wrap(expected := mlp(), second)
    expected.load_state_dict(model.state_dict())
    assert mse(average) == mse(expected) and mse(other_wrapper.model) == before


@pytest.mark.parametrize("unfrozen_at", [2, 99])
def test_all_models_of_a_run_switch_together(unfrozen_at):
    with fpharness.Run("r", switch_at=8, switch_to="fp8") as run:
        encoder, head = torch.nn.Linear(4, 4).requires_grad_(False), mlp()
        wrappers, modes = (run.wrap(encoder), run.wrap(head)), []
        model = torch.nn.Sequential(encoder, head)
        optimizer = torch.optim.Adam(model.parameters(), 0.01)
        for update in range(10):
            encoder.requires_grad_(update >= unfrozen_at)
            modes.append({wrapper.plan.mode.name for wrapper in wrappers})
            train(model, None, optimizer, [update], plain=True)
    assert modes == [{"fp32"}] * 8 + [{"fp8"}] * 2
    assert 0.1 < json.loads((run.folder / "evidence.json").read_text())["coverage"]["share"] < 0.35


def test_stochastic_rounding_resumes_exactly_in_a_plain_loop():
    def begin():
        return (model := mlp()), fpharness.wrap(model, "nvfp4"), torch.optim.Adam(model.parameters(), 0.01)

    train(*(whole := begin()), range(6), plain=True)
    train(*(stopped := begin()), range(3), plain=True)
    for part, saved in zip(resumed := begin(), stopped, strict=True):
        part.load_state_dict(copy.deepcopy(saved.state_dict()))
    train(*resumed, range(3, 6), plain=True)
    assert torch.equal(flat(resumed[0].parameters()), flat(whole[0].parameters()))


def test_a_compiled_model_switches():
    model = mlp()
    wrapper = fpharness.wrap(model, "fp32", switch_at=3, switch_to="mxfp4")
    compiled, optimizer = torch.compile(model, backend="eager"), torch.optim.Adam(model.parameters(), 0.01)
    train(compiled, wrapper, optimizer, range(6))
    assert torch.allclose(flat(model.parameters()), switched_by_hand("fp32", "mxfp4"), atol=1e-4)


def test_a_skip_does_not_bring_the_switch_nearer():
    model = mlp()
    wrapper, optimizer = (
        fpharness.wrap(model, "fp16", switch_at=2, switch_to="bf16"),
        torch.optim.SGD(model.parameters()),
    )
    scales = [wrapper.step(mse(model) * factor, optimizer).loss_scale for factor in (1, torch.inf, 1, 1)]
    assert scales == [8192, 8192, 4096, 1]


def test_only_the_layers_that_are_at_least_as_precise_keep_their_modes():
    model, layers = mlp(), {"0": "mxfp4", "2": "fp32"}
    wrapper = fpharness.wrap(model, "bf16", layers=layers, switch_at=3, switch_to="fp8")
    train(model, wrapper, torch.optim.Adam(model.parameters(), 0.01), range(6))
    assert torch.equal(flat(model.parameters()), switched_by_hand("bf16", "fp8", bf16=layers, fp8={"2": "fp32"}))


@pytest.mark.parametrize("stop", [2, 3, 4])
@pytest.mark.parametrize(("first", "second"), [("fp32", "fp16"), ("nvfp4", "amp")])
def test_a_resume_is_exact_on_either_side_of_the_switch(first, second, stop):
    def begin():
        model = mlp()
        wrapper = fpharness.wrap(model, first, switch_at=3, switch_to=second, dls_upscale_interval=2, loss_scale=64)
        return model, wrapper, torch.optim.Adam(model.parameters(), 0.01)

    train(*(whole := begin()), range(8))
    train(*(stopped := begin()), range(stop))
    for part, saved in zip(resumed := begin(), stopped, strict=True):
        part.load_state_dict(copy.deepcopy(saved.state_dict()))
    train(*resumed, range(stop, 8))
    assert torch.equal(flat(resumed[0].parameters()), flat(whole[0].parameters()))
    assert resumed[1].loss_scale == whole[1].loss_scale > 64


@pytest.mark.parametrize(
    ("options", "fact"),
    [
        ({"switch_at": 3}, "both"),
        ({"switch_to": "fp8"}, "both"),
        ({"switch_at": 0.5, "switch_to": "fp8"}, "length is not known"),
        ({"switch_at": 1.0, "switch_to": "fp8"}, "between 0 and 1"),
        ({"switch_at": 0, "switch_to": "fp8"}, "between 0 and 1"),
        ({"switch_at": 3, "switch_to": "bf16-lean"}, "no master weights"),
    ],
)
def test_a_switch_that_makes_no_sense_is_refused(options, fact):
    for make in (lambda: fpharness.wrap(mlp(), "fp32", **options), lambda: fpharness.Run(**options)):
        with pytest.raises(InputError, match=fact):
            make()
