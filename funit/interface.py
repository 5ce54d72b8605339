"""FUNIT's tab in `leftmod playground`."""

from collections.abc import Iterator
from functools import cache
from typing import Any

import funit
from funit.builtin import CONTENT, LOOKS
from funit.translating import paths_in
from leftmod.images import read_whole, to_float
from leftmod.interface.parts import SHOWN, files, follow, gallery
from leftmod.interface.server import gradio
from leftmod.utils.devices import best_device


def tab(app: Any) -> None:
    gr, translator = gradio(), cache(lambda: funit.load().to(best_device()))

    def translate(
        look: str | None, shots: list[str] | None, pictures: list[str] | None
    ) -> Iterator[Any]:
        if not (chosen := LOOKS[look] if look else shots):
            return (yield [])
        sources, examples = paths_in(pictures or CONTENT)[:SHOWN], paths_in(chosen)
        side, name, images = translator().resolution, look or examples[0].stem, []
        example = to_float(read_whole(examples[0], side))
        for source, drawn in zip(
            sources, funit.translate(translator(), sources, examples), strict=True
        ):
            images += [
                (source.stem, to_float(read_whole(source, side))),
                (name, example),
                (f"{source.stem[:24]}-{name}", drawn),
            ]
        yield files(images)

    with gr.Row():
        with gr.Column(scale=2):
            results = gallery("translations", "A picture, the look, and the translation")
        with gr.Column(scale=1):
            gr.Markdown("The built-in translator knows Open Peeps avatars, and no photos.")
            look = gr.Dropdown(list(LOOKS), label="Look")
            many = {"file_count": "multiple", "height": 140}
            shots = gr.File(label="Or pictures of a look of your own", elem_id="look", **many)
            pictures = gr.File(
                label=f"Up to {SHOWN} pictures to translate", elem_id="content", **many
            )
    # The page shows only the choice that counts.
    look.select(lambda: None, None, shots, api_visibility="private")
    shots.upload(lambda: None, None, look, api_visibility="private")
    controls = {"look": look, "shots": shots, "pictures": pictures}
    follow([app.load, *(each.change for each in controls.values())], translate, controls, results)
