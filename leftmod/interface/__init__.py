"""The playground: a web page for training and blending tasks, and restyling a picture."""

import html
from collections.abc import Iterable
from importlib.metadata import entry_points
from typing import TYPE_CHECKING

from torch import nn

from leftmod.interface.blend import blend_tab
from leftmod.interface.server import gradio as gradio
from leftmod.interface.server import serve as serve
from leftmod.interface.studio import Studio
from leftmod.interface.train import train_tab
from leftmod.store import AdapterStore
from leftmod.utils.origin import base_name

if TYPE_CHECKING:
    from gradio import Blocks

TABS = "leftmod.playground"  # The entry points of other packages' tabs.
KEPT_FOR = 3600  # Seconds, of uploads and results.


def playground(
    generator: nn.Module, store: AdapterStore | None = None, *, hidden: Iterable[str] = ()
) -> "Blocks":
    """Build a web page for blending tasks and restyling a picture.

    Args:
        generator: A generator, with the tasks to offer.
        store: If given, the page follows its tasks of this base, and visitors can train into it.
        hidden: Tasks of the store that are not offered.

    Returns:
        A Gradio app, which `leftmod.interface.serve` starts.

    Raises:
        ImportError: The `playground` extra is not installed.

    Examples:
        >>> app = leftmod.playground(generator)
    """
    gr, studio = gradio(), Studio(generator, store, set(hidden))
    with gr.Blocks(title="leftmod", analytics_enabled=False, delete_cache=(KEPT_FOR,) * 2) as app:
        gr.HTML(f"<b>leftmod</b>, on the base <b>{html.escape(base_name(generator))}</b>")
        with gr.Tab("Blend"):
            offer = blend_tab(app, studio)
        if store:
            with gr.Tab("Train"):
                train_tab(studio, store, offer)
        for tab in entry_points(group=TABS):
            with gr.Tab(tab.name):
                tab.load()(app)
    return app
