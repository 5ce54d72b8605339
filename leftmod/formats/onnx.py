"""A GAN generator as one ONNX file."""

import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from leftmod.inference.view import GeneratorView
from leftmod.utils.extras import optional


class _Graph(nn.Module):
    def __init__(self, generator: nn.Module) -> None:
        super().__init__()
        self.generator, self.view = generator, GeneratorView(generator)

    def forward(self, z: Tensor, labels: Tensor | None = None) -> Tensor:
        return self.view.images(z, **({} if labels is None else {"labels": labels})).clamp(-1, 1)


def write_onnx(generator: nn.Module, path: Path) -> None:
    """`z` [batch, z_dim], and `labels` [batch] if it has classes -> `images` in [-1, 1]."""
    optional("onnxscript")
    graph = _Graph(generator).eval()
    inputs = {"z": torch.ones(3, graph.view.z_dim)}
    if graph.view.classes:
        inputs["labels"] = torch.zeros(3, dtype=torch.long)
    with warnings.catch_warnings(action="ignore"):  # The exporter warns of its own internals.
        program: Any = torch.onnx.export(
            graph,
            tuple(inputs.values()),
            input_names=list(inputs),
            output_names=["images"],
            dynamic_shapes=[{0: "batch"} for _ in inputs],
            verbose=False,
        )
    for node in program.model.graph.all_nodes():  # Their stack traces name this machine's folders.
        node.metadata_props.clear()
    program.save(path, external_data=False)
