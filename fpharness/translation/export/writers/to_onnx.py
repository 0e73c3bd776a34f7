"""Writes one of our models as ``encoder.onnx`` and ``decoder.onnx``.

The decoder runs one step. Its initial state is the encoder's outputs, which are matched to its inputs by name. For each
part of the state that changes, the decoder returns ``next_NAME``.

We build the graphs by hand because, in torch 2.11, ``torch.onnx.export(dynamo=True)`` cannot keep GNMT's source length
dynamic. In 2.13 it can, but it takes 7 to 11 seconds for a tiny model, and this code takes 0.1 seconds.
"""

from pathlib import Path

import onnx

from fpharness.translation.export.writers import onnx_gnmt, onnx_transformer
from fpharness.translation.export.writers.portable import PortableModel

LARGEST_INLINE = 2**31 - 2**26  # in bytes. A protobuf holds at most 2 GB, so larger weights get their own file


def write_onnx(model: PortableModel, folder: Path) -> None:
    graphs = onnx_gnmt if model.settings.arch == "gnmt" else onnx_transformer
    for name, build in (("encoder", graphs.encoder), ("decoder", graphs.decoder)):
        proto = build(model).finish(name)
        external = sum(tensor.ByteSize() for tensor in proto.graph.initializer) > LARGEST_INLINE
        onnx.save_model(proto, folder / f"{name}.onnx", save_as_external_data=external, location=f"{name}.onnx.data")
