"""Says in words what the advised plan is, what it should cost, and what that prediction rests on."""

from collections import defaultdict
from collections.abc import Iterable

from fpharness.advice.limits import USUAL_REACH
from fpharness.advice.question import Choice, Question
from fpharness.advice.result import AdvisedPlan, rounded
from fpharness.advice.terms import percent
from fpharness.errors import counted
from fpharness.numerics.modes import FP32, UNQUANTIZED, Mode
from fpharness.numerics.targets import SMALL_LAYER, TARGETS
from fpharness.precision.linear_layers import linear_shape, obstacle


def answer_to(question: Question, choice: Choice, plan: AdvisedPlan) -> str:
    margin, unit, whole = question.margin, question.terms.unit, plan.forecast
    rise, low, high = (rounded(value, margin) for value in (whole.predicted_difference, whole.low, whole.high))
    prediction = (
        f"Compared with fp32, training under it is predicted to raise the held-out loss by about {rise}{unit} "
        f"({low} to {high}). That interval is within the margin of {margin:g}."
    )
    shares = ", ".join(f"{share:.1%} at {bits} bits" for bits, share in plan.share_by_bits.items())
    bits = f"The plan's matmuls average {plan.average_bits:.2f} bits: {shares}."
    if plan.mode == FP32.name:
        sentences = [f"Even {UNQUANTIZED.name} may exceed a margin of {margin:g}{unit}. Keep fp32."]
    elif question.horizon:
        sentences = [_outline(question, choice, plan), prediction, _about_reach(question), bits]
        sentences.append(_about_time(question, plan))
    else:
        sentences = [bits, prediction, "The interval covers the noise of the batches and the method's usual error."]
    if not question.horizon:
        sentences.append(_about_length(question.updates))
    sentences.append(_about_speed(question, choice) if question.target else _about_gpus(question, choice))
    return " ".join(filter(None, sentences))


def caveat_for(question: Question) -> str:
    basis = "This is a prediction, from a few batches at the run's last weights."
    if not question.horizon:
        return f"{basis} Train under the plan to confirm it."
    return (
        f"{basis} It assumes that the harm grows with the length, and shrinks after a switch, as it does in small "
        "language models. It is not a verdict, and it cannot foresee a late collapse. Test the plan before you rely "
        "on it."
    )


def _format_of(mode: Mode) -> str:
    return mode.name.removeprefix("amp-").upper()


def _formats(modes: Iterable[tuple[Mode, float]]) -> str:
    """Return a phrase such as "NVFP4", or "NVFP4 (86%) and BF16 (14%)"."""
    shares = defaultdict[str, float](float)
    for mode, share in modes:
        shares[_format_of(mode)] += share
    *others, last = (f"{name} ({percent(shares[name])})" for name in sorted(shares, key=lambda name: -shares[name]))
    return f"{', '.join(others)} and {last}" if others else next(iter(shares))


def _outline(question: Question, choice: Choice, plan: AdvisedPlan) -> str:
    forward = _formats((choice[group].forward, share) for group, share in question.shares.items())
    backward = _formats((choice[group].backward, share) for group, share in question.shares.items())
    parts = [f"{backward} in the backward pass", f"{forward} in the forward pass"]
    if not any(mode.pair for mode in choice.values()):
        parts = [f"{forward} in both passes"]
    if plan.switch_at:
        parts.append(f"{_format_of(UNQUANTIZED)} for the last {1 - plan.switch_at:.0%}")
    return f"The plan for a run of {counted(question.horizon or 0, 'update')} is {', '.join(parts)}."


def _about_reach(question: Question) -> str:
    if question.updates >= (enough := (question.horizon or 0) // USUAL_REACH):
        return ""
    return (
        f"But treat it as a guess: this run has only {counted(question.updates, 'update')}, and the method is untested "
        f"beyond {USUAL_REACH} times the measured length. Ask again after {enough:,} updates."
    )


def _about_time(question: Question, plan: AdvisedPlan) -> str:
    basis = f"At {question.target.name}'s published rates" if question.target else "If time is proportional to bits"
    return (
        f"{basis}, they take an estimated {percent(plan.matmul_time)} of the time that they would take in BF16. "
        "That leaves out the time to quantize, and the rest of each update."
    )


def _about_length(updates: int) -> str:
    length = f"of {counted(updates, 'update')}" if updates else "as long as the one that trained these weights"
    return (
        f"This holds for a run {length}. Low precision usually costs a longer run more, so for a run of N updates, "
        "ask with --horizon N (in Python, horizon=N)."
    )


def _quantized_layers(choice: Choice) -> dict[str, list[str]]:
    """Return the quantized modes of each layer that has any, by the layer's name."""
    modes = {group: [each.name for each in mode.passes if each.operands] for group, mode in choice.items()}
    return {name: names for group, names in modes.items() if names for name in group.names}


def _about_speed(question: Question, choice: Choice) -> str:
    quantized = _quantized_layers(choice)
    shapes = [shape for name, module in question.modules if name in quantized and (shape := linear_shape(module))]
    small = sum(outputs <= SMALL_LAYER[0] or inputs <= SMALL_LAYER[1] for outputs, inputs in shapes)
    if not (question.target and small):
        return ""
    return (
        f"{small} of its {len(shapes)} quantized layers are too small to run faster on {question.target.name}: on an "
        f"H100, torchao finds FP8 no faster unless a layer has over {SMALL_LAYER[0]:,} outputs and "
        f"{SMALL_LAYER[1]:,} inputs."
    )


def _about_gpus(question: Question, choice: Choice) -> str:
    quantized = _quantized_layers(choice)
    used = dict.fromkeys(mode for modes in quantized.values() for mode in modes)
    obstacles = (
        f"{f'the layer {name}' if name else 'the model'} cannot be in {mode} ({reason})"
        for name, module in question.modules
        for mode in quantized.get(name, ())
        if (reason := obstacle(module, mode))
    )
    available = any(used.keys() <= set(target.modes) for target in TARGETS.values())
    cause = next(obstacles, "" if available else f"none has all of {', '.join(used)}")
    return cause and f"No GPU can run this plan with today's libraries: {cause}. For one that runs, give a target."
