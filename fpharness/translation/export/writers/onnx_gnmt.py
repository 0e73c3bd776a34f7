"""GNMT's encoder and decoder step as ONNX graphs. They mirror ``models/gnmt.py``."""

import numpy as np

from fpharness.translation.export.writers.onnx_graph import INT32, SOURCE, TOKENS, Graph, Port
from fpharness.translation.export.writers.portable import PortableModel

_MASK = Port("source_mask", ["batch", "source_length"])


def _source_ports(model: PortableModel) -> list[Port]:
    return [Port(name, ["batch", "source_length", model.settings.hidden_size]) for name in ("memory", "keys")]


def _state_ports(model: PortableModel, prefix: str = "") -> list[Port]:
    numbers, shape = range(model.settings.layers), ("batch", model.settings.hidden_size)
    return [Port(f"{prefix}{kind}_{number}", shape) for number in numbers for kind in ("hidden", "cell")]


def _lstm_weights(model: PortableModel, *directions: str) -> list[np.ndarray]:
    """Return the ONNX LSTM's inputs W, R and B, with the gates reordered from torch's i, f, c, o to i, o, f, c."""

    def stacked(kind: str) -> np.ndarray:
        gates = (np.split(model.weights[f"{name}.{kind}_l0"], 4) for name in directions)
        return np.stack([np.concatenate([i, o, f, c]) for i, f, c, o in gates])

    return [stacked("weight_ih"), stacked("weight_hh"), np.concatenate([stacked("bias_ih"), stacked("bias_hh")], 1)]


def encoder(model: PortableModel) -> Graph:
    graph, settings, size = Graph(model, [SOURCE]), model.settings, model.settings.hidden_size
    lengths = graph("ReduceSum", graph("Cast", graph("Not", graph.padding(SOURCE.name)), to=INT32), [1], keepdims=0)
    embedded = graph.embed(graph("Transpose", SOURCE.name), settings.embedding_scale)  # [S, B, H], as LSTM takes it
    weights = _lstm_weights(model, "encoder.rightward", "encoder.leftward")
    both = graph("LSTM", embedded, *weights, lengths, hidden_size=size, direction="bidirectional")  # [S, 2, B, H]
    right, left = (graph("Gather", both, direction, axis=1) for direction in (0, 1))
    values = graph("Concat", right, left, axis=2)
    for number in range(2, settings.layers + 1):  # the bidirectional layer is number 1
        weights = _lstm_weights(model, f"encoder.layers.{number - 2}")
        output = graph("Squeeze", graph("LSTM", values, *weights, lengths, hidden_size=size), [1])
        if number >= settings.first_residual:
            output = graph("Add", output, graph("Add", right, left) if number == 2 else values)
        values = output
    if settings.shortcuts:
        values = graph("Add", values, embedded)
    memory = graph("Transpose", values, perm=[1, 0, 2])
    graph.output(_MASK, graph.mask(SOURCE.name))
    for port, value in zip(_source_ports(model), (memory, graph.linear(memory, "decoder.attention.key")), strict=True):
        graph.output(port, value)
    zeros = graph("ConstantOfShape", graph("Concat", graph("Shape", SOURCE.name, end=1), [size], axis=0))
    for port in _state_ports(model):
        graph.output(port, zeros)
    return graph


def _attend(graph: Graph, model: PortableModel, name: str, states: str) -> tuple[str, str]:
    """Return the context vector [B, H] and the attention weights [B, S]."""
    memory, keys = (port.name for port in _source_ports(model))
    query = graph.linear(states, f"{name}.query")
    if f"{name}.v" in model.weights:
        v, gain, bias = (model.weights[f"{name}.{part}"] for part in ("v", "gain", "bias"))
        sums = graph("Add", keys, graph("Unsqueeze", graph("Add", query, bias), [1]))
        scores = graph("MatMul", graph("Tanh", sums), (gain * v / np.linalg.norm(v))[:, None])
    else:
        scores = graph("MatMul", keys, graph("Unsqueeze", graph("Mul", query, model.settings.hidden_size**-0.5), [2]))
    weights = graph("Softmax", graph("Add", graph("Squeeze", scores, [2]), _MASK.name))
    return graph("Squeeze", graph("MatMul", graph("Unsqueeze", weights, [1]), memory), [1]), weights


def decoder(model: PortableModel) -> Graph:
    settings, old_state, new_state = model.settings, _state_ports(model), list[str]()
    graph = Graph(model, [TOKENS, _MASK, *_source_ports(model), *old_state])

    def lstm_step(number: int, inputs: str) -> str:
        state = (port.name for port in old_state[2 * number : 2 * number + 2])
        step, hidden, cell = (graph("Unsqueeze", value, [0]) for value in (inputs, *state))
        weights = _lstm_weights(model, f"decoder.layers.{number}")
        results = graph.with_outputs(3, "LSTM", step, *weights, "", hidden, cell, hidden_size=settings.hidden_size)
        new_state.extend(graph("Squeeze", value, [0]) for value in results[1:])
        return new_state[-2]

    embedded = graph.embed(TOKENS.name, settings.embedding_scale)
    values = lstm_step(0, embedded)
    if settings.shortcuts:
        values = graph("Add", values, embedded)
    context, attention = _attend(graph, model, "decoder.attention", values)
    for number in range(1, settings.layers):
        output = lstm_step(number, graph("Concat", values, context, axis=1))
        values = graph("Add", output, values) if number + 1 >= settings.first_residual else output
    if settings.shortcuts:
        context, attention = _attend(graph, model, "decoder.second_attention", values)
    if settings.output_layer:
        values = graph.linear(graph("Concat", values, context, axis=1), "decoder.output")
    if settings.shortcuts:
        values = graph("Add", values, context)
    if settings.output_layer:
        values = graph.norm(values, "decoder.norm")
    graph.output_log_probs(values, settings.tie_classifier)
    graph.output(Port("attention", _MASK.shape), attention)
    for port, value in zip(_state_ports(model, "next_"), new_state, strict=True):
        graph.output(port, value)
    return graph
