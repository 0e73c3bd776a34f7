"""One of our models as ``encoder.onnx`` and ``decoder.onnx``.

The encoder's outputs are the decoder's first inputs, by name. The decoder gives ``next_NAME`` for each that changes.

The graphs are written out because ``torch.onnx.export(dynamo=True)`` cannot keep GNMT's source length free in
torch 2.11. In 2.13 it can, but it takes 7 to 11 seconds for even a tiny model, which is written here in 0.1.
"""

from pathlib import Path

import onnx

from fpharness.translation.export.writers import onnx_gnmt, onnx_transformer
from fpharness.translation.export.writers.portable import PortableModel

LARGEST_INLINE = 2**31 - 2**26  # bytes of weights. A protobuf holds 2 GB, so more go into a file beside it


def write_onnx(model: PortableModel, folder: Path) -> None:
    graphs = onnx_gnmt if model.settings.arch == "gnmt" else onnx_transformer
    for name, build in (("encoder", graphs.encoder), ("decoder", graphs.decoder)):
        proto = build(model).finish(name)
        apart = sum(tensor.ByteSize() for tensor in proto.graph.initializer) > LARGEST_INLINE
        onnx.save_model(proto, folder / f"{name}.onnx", save_as_external_data=apart, location=f"{name}.onnx.data")
