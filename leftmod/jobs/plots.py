"""Charts, by matplotlib."""

from pathlib import Path
from typing import Any

from leftmod.utils.extras import optional
from leftmod.utils.files import replacing


def require_plotting() -> Any:
    return optional("matplotlib.figure")


def plot_forgetting(methods: Any, path: Path) -> None:
    """Draw each method's distances over the tasks: dashed when learned, and solid at the end."""
    figure = require_plotting().Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for index, (method, rows) in enumerate(methods.items()):
        for when, style in (("learned", "o--"), ("final", ".-")):
            distances = [row[when]["frechet_distance"] for row in rows.values()]
            axes.plot(
                distances, style, color=f"C{index}", fillstyle="none", label=f"{method}, {when}"
            )
    axes.set_xticks(range(len(rows)), list(rows), parse_math=False)
    name = next(iter(rows.values()))["final"]["distance_name"]
    axes.set(xlabel="Tasks, in the order learned", ylabel=f"{name} (lower is better)", ylim=0)
    axes.legend()
    with replacing(path) as scratch:
        figure.savefig(scratch, dpi=120)
