"""A map of the class codes."""

from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from leftmod.jobs.plots import require_plotting
from leftmod.utils.extras import optional
from leftmod.utils.files import replacing

MARKERS = "os^Dv"


def plot_codes(codes: Mapping[str, Tensor], path: Path, seed: int) -> None:
    """Draw each class's codes [n, code_dim] in two dimensions, by t-SNE."""
    points = torch.cat(list(codes.values())).cpu().numpy()
    perplexity = min(30, (len(points) - 1) / 3)
    tsne = optional("sklearn.manifold").TSNE(perplexity=perplexity, random_state=seed)
    flat = torch.from_numpy(tsne.fit_transform(points)).split([*map(len, codes.values())])
    figure = require_plotting().Figure(figsize=(7, 6), layout="constrained")
    axes = figure.subplots()
    for index, (name, spots) in enumerate(zip(codes, flat, strict=True)):
        marker = MARKERS[index // 10 % len(MARKERS)]
        axes.scatter(*spots.T, s=8, color=f"C{index}", marker=marker, alpha=0.6, linewidths=0)
        axes.text(*spots.median(0).values.tolist(), name, size=7, ha="center", parse_math=False)
    axes.set(title="Class codes of unseen classes (t-SNE)", xticks=[], yticks=[])
    with replacing(path) as scratch:
        figure.savefig(scratch, dpi=110)
