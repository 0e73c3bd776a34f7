"""Our Transformer's encoder and decoder step as ONNX graphs. They mirror ``models/transformer.py``."""

import math
from itertools import chain

import numpy as np

from fpharness.translation.export.writers.onnx_graph import FLOAT, SOURCE, TOKENS, Graph, Port
from fpharness.translation.export.writers.portable import PortableModel

_MASK = Port("source_mask", ["batch", 1, 1, "source_length"])
_PARTS = ("key", "value")


def _kv_ports(model: PortableModel, name: str, length: str | int) -> list[list[Port]]:
    """Return the ports of each decoder layer's keys and values."""
    heads = model.settings.heads
    shape = ("batch", heads, length, model.settings.hidden_size // heads)
    return [[Port(f"{name}_{part}_{n}", shape) for part in _PARTS] for n in range(model.settings.decoder_depth)]


class _Stack:
    """Builds the encoder or the decoder, and tracks its residual stream [B, T, H]."""

    def __init__(self, graph: Graph, model: PortableModel, ids: str, steps: str) -> None:
        self._graph, self._pre_norm = graph, model.settings.pre_norm
        size = model.settings.hidden_size
        self._size, self._heads = size, model.settings.heads
        half = (size + 1) // 2
        frequencies = np.exp(np.arange(half) * -math.log(10000) / max(1, half - 1))
        angles = graph("Mul", graph("Unsqueeze", graph("Cast", steps, to=FLOAT), [1]), frequencies)
        table = graph("Slice", graph("Concat", graph("Sin", angles), graph("Cos", angles), axis=1), [0], [size], [1])
        self._values = graph("Add", graph.embed(ids, size**0.5), table)

    def read(self, norm: str) -> str:
        """Return the residual stream, which in a pre-norm model first goes through ``norm``."""
        return self._graph.norm(self._values, norm) if self._pre_norm else self._values

    def add(self, output: str, norm: str) -> None:
        total = self._graph("Add", self._values, output)
        self._values = total if self._pre_norm else self._graph.norm(total, norm)

    def project(self, values: str, name: str) -> str:
        """Apply a linear layer, and split the result into heads: [B, heads, T, H / heads]."""
        split = self._graph("Reshape", self._graph.linear(values, name), [0, 0, self._heads, self._size // self._heads])
        return self._graph("Transpose", split, perm=[0, 2, 1, 3])

    def attend(self, inputs: str, name: str, keys: str, values: str, mask: str | None) -> str:
        graph = self._graph
        queries = graph("Mul", self.project(inputs, f"{name}.query"), (self._size // self._heads) ** -0.5)
        scores = graph("MatMul", queries, graph("Transpose", keys, perm=[0, 1, 3, 2]))
        mixed = graph("MatMul", graph("Softmax", graph("Add", scores, mask) if mask else scores), values)
        joined = graph("Reshape", graph("Transpose", mixed, perm=[0, 2, 1, 3]), [0, 0, self._size])
        return graph.linear(joined, f"{name}.output")

    def feed_forward(self, layer: str, norm: str) -> None:
        inner = self._graph("Relu", self._graph.linear(self.read(norm), f"{layer}.expand"))
        self.add(self._graph.linear(inner, f"{layer}.contract"), norm)


def encoder(model: PortableModel) -> Graph:
    graph = Graph(model, [SOURCE])
    mask = graph("Unsqueeze", graph.mask(SOURCE.name), [1, 2])
    steps = graph("Range", 0, graph("Gather", graph("Shape", SOURCE.name), 1), 1)
    stack = _Stack(graph, model, SOURCE.name, steps)
    for layer in model.layers("encoder"):
        inputs = stack.read(f"{layer}.norms.0")
        keys, values = (stack.project(inputs, f"{layer}.attention.{part}") for part in _PARTS)
        stack.add(stack.attend(inputs, f"{layer}.attention", keys, values, mask), f"{layer}.norms.0")
        stack.feed_forward(layer, f"{layer}.norms.1")
    memory = stack.read("encoder_norm")
    graph.output(_MASK, mask)
    sources, targets = _kv_ports(model, "source", "source_length"), _kv_ports(model, "target", 0)
    for number, layer in enumerate(model.layers("decoder")):
        for part, source, target in zip(_PARTS, sources[number], targets[number], strict=True):
            projected = stack.project(memory, f"{layer}.cross.{part}")
            graph.output(source, projected)
            graph.output(target, graph("Slice", projected, [0], [0], [2]))  # an empty KV cache
    return graph


def decoder(model: PortableModel) -> Graph:
    sources, targets = _kv_ports(model, "source", "source_length"), _kv_ports(model, "target", "steps")
    graph = Graph(model, [TOKENS, _MASK, *chain(*sources, *targets)])
    step = graph("Shape", targets[0][0].name, start=2, end=3)
    stack, extended = _Stack(graph, model, graph("Unsqueeze", TOKENS.name, [1]), step), list[str]()
    for number, layer in enumerate(model.layers("decoder")):
        inputs = stack.read(f"{layer}.norms.0")
        keys, values = (
            graph("Concat", past.name, stack.project(inputs, f"{layer}.attention.{part}"), axis=2)
            for part, past in zip(_PARTS, targets[number], strict=True)
        )
        extended += [keys, values]
        stack.add(stack.attend(inputs, f"{layer}.attention", keys, values, None), f"{layer}.norms.0")
        keys, values = (port.name for port in sources[number])
        attended = stack.attend(stack.read(f"{layer}.norms.1"), f"{layer}.cross", keys, values, _MASK.name)
        stack.add(attended, f"{layer}.norms.1")
        stack.feed_forward(layer, f"{layer}.norms.2")
    graph.output_log_probs(graph("Squeeze", stack.read("decoder_norm"), [1]), tied=True)
    for port, value in zip(chain(*_kv_ports(model, "next_target", "steps + 1")), extended, strict=True):
        graph.output(port, value)
    return graph
