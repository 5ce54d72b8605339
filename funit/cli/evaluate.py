"""`funit evaluate`."""

from pathlib import Path
from typing import Any

import click

import funit
from funit.cli import models
from funit.cli.train import data_option, list_option
from funit.settings import CONTENT_IMAGES, FEATURES, OTHER_FEATURES, SHOTS
from leftmod.cli import common
from leftmod.settings import MAX_SEED

COLUMNS = {
    "top1_all": "Top1-all",
    "top5_all": "Top5-all",
    "top1_test": "Top1-test",
    "top5_test": "Top5-test",
    "dipd": "DIPD",
    "is_all": "IS-all",
    "is_test": "IS-test",
}


@click.command(cls=common.Command)
@models.model_option
@data_option
@list_option
@click.option("--test", type=common.PATH, required=True, help="One folder for each unseen class.")
@click.option("--test-list", "test_listing", type=common.PATH, help="A file of the test pictures.")
@click.option(
    "--shots", type=int, multiple=True, default=SHOTS, help="The number of shots K. Repeatable."
)
@click.option("--count", default=CONTENT_IMAGES, help="Number of content images per class.")
@click.option(
    "--features",
    help="The feature network: resnet18, dinov2, dinov2-112, or inception for the standard mFID. "
    f"[default: {FEATURES}, or {OTHER_FEATURES} for a translator that uses that one itself]",
)
@click.option("--seed", type=click.IntRange(0, MAX_SEED), default=0, help="Picks the images.")
@click.option("--plot", type=common.PATH, help="Draw the class codes here.")
@common.overwrite_option
@common.json_option
def evaluate(
    model: str | None, plot: Path | None, overwrite: bool, as_json: bool, **options: Any
) -> None:
    """Score translations into unseen classes by the paper's measures.

    Example: funit evaluate --model my-translator --data seen/ --test unseen/ --plot codes.png
    """
    if plot:
        common.require_picture(plot, overwrite, "--plot")
    translator = models.on_best_device(models.translator_with(model))
    result = funit.evaluate(translator, plot=plot, **options)
    columns = COLUMNS | {"mfid": result["distance_name"]}
    rows = [
        [row["k"], *(_cell(key, row.get(key)) for key in columns)]
        for row in (*result["scores"], {"k": "real", **result["real"]})
    ]
    text = (
        "{content_images} pictures of {source_classes} source classes, into each of "
        "{test_classes} unseen classes.\nFeatures: {network}"
    ).format(**result)
    table = common.table([["K", *columns.values()], *rows])
    common.report(as_json, result | {"plot": plot}, f"{table}\n\n{text}")


def _cell(key: str, value: float | None) -> str:
    return "" if value is None else f"{value:.1%}" if key.startswith("top") else f"{value:.4g}"
