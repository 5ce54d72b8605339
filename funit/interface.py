"""FUNIT's tab in `leftmod playground`."""

from functools import cache
from typing import Any

from PIL import Image

from funit.builtin import CONTENT, LOOKS
from funit.loading import load
from funit.translating import paths_in, translate
from leftmod.interface import SHOWN, explained, gallery, gradio, shown
from leftmod.utils.devices import best_device


def tab(app: Any) -> None:
    gr, translator = gradio(), cache(lambda: load().to(best_device()))

    def draw(look: str, shots: list[str] | None, pictures: list[str] | None) -> list[Image.Image]:
        with explained():
            chosen = paths_in(pictures or CONTENT)[:SHOWN]
            return shown(list(translate(translator(), chosen, shots or LOOKS[look])))

    with gr.Row():
        with gr.Column(scale=1):
            gr.Markdown("The built-in translator knows Open Peeps avatars, and no photos.")
            controls = [
                gr.Dropdown(list(LOOKS), label="Look"),
                gr.File(label="Or pictures of a look of your own", file_count="multiple"),
                gr.File(label=f"Up to {SHOWN} pictures to translate", file_count="multiple"),
            ]
        with gr.Column(scale=2):
            results = gallery("translations", "Translations")
    gr.on([app.load, *(each.change for each in controls)], draw, controls, results)
