"""The playground: a web page for blending tasks and restyling a picture."""

import html
import os
import re
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from importlib.metadata import entry_points
from typing import TYPE_CHECKING, Any

import torch
from PIL import Image
from torch import Tensor, nn

from leftmod.adapters import list_adapters, use_adapter
from leftmod.images import to_picture
from leftmod.inference.sampling import generate
from leftmod.inference.view import GeneratorView
from leftmod.jobs.project import Noised, Projection, project
from leftmod.models.text_to_image import TextToImage
from leftmod.settings import MAX_SEED
from leftmod.utils.extras import optional
from leftmod.utils.origin import base_name

if TYPE_CHECKING:
    from gradio import Blocks

TABS = "leftmod.playground"  # The entry points of other packages' tabs.
SLOTS, SHOWN, LEAST_SIDE = 3, 8, 256
MAX_UPLOAD = "100mb"


def playground(generator: nn.Module) -> "Blocks":
    """Build a web page for blending tasks and restyling a picture.

    Args:
        generator: A generator, with the tasks to offer.

    Returns:
        A Gradio app, which `leftmod.interface.serve` starts.

    Raises:
        ImportError: The `playground` extra is not installed.

    Examples:
        >>> app = leftmod.playground(generator)
    """
    gr = gradio()
    studio, tasks = _Studio(generator), list_adapters(generator)
    hour = 3600  # For which uploads and results are kept.
    with gr.Blocks(title="leftmod", analytics_enabled=False, delete_cache=(hour, hour)) as app:
        gr.HTML(f"<h1>leftmod</h1>The base is <b>{html.escape(base_name(generator))}</b>.")
        with gr.Tab("Blend"), gr.Row():
            with gr.Column(scale=1):
                if not tasks:
                    gr.Markdown("There is no task yet. Run `leftmod-train --task sketches`.")
                blend = [
                    each for slot in range(min(SLOTS, len(tasks))) for each in _slot(tasks, slot)
                ]
                seed = gr.Number(0, label="Seed", precision=0, minimum=0, maximum=MAX_SEED - SHOWN)
                text = _text_controls() if studio.prompted else []
            with gr.Column(scale=2):
                samples, choices = gallery("samples", "Samples"), [*text, *blend]
                changes = [*(c.change for c in blend), *(c.submit for c in text)]
                _follow([app.load, seed.change, *changes], studio.sample, [seed, *choices], samples)
                photo, found = gr.File(label="Restyle a picture", height=110), gr.State()
                searched = photo.change(studio.find, photo, found)
                restyled = gallery("restyled", "Your picture, the base and the blend")
                searched.then(studio.restyle, [found, *choices], restyled)
                if changes:
                    _follow(changes, studio.restyle, [found, *choices], restyled)
        for tab in entry_points(group=TABS):
            with gr.Tab(tab.name):
                tab.load()(app)
    return app


def serve(app: Any, port: int | None = None, *, host: str = "127.0.0.1", **options: Any) -> Any:
    """Start an app with no public link and no fonts from the web, whatever the environment says.

    Args:
        app: What `leftmod.playground` returned.
        port: The port. By default Gradio finds a free one.
        host: The address to listen on.
        **options: Arguments of Gradio's `launch`.

    Returns:
        What Gradio's `launch` returns.

    Raises:
        OSError: The port is in use.

    Examples:
        >>> leftmod.interface.serve(leftmod.playground(generator))  # doctest: +SKIP
    """
    theme = gradio().themes.Default(font=["system-ui", "sans-serif"], font_mono=["monospace"])
    private = {
        "share": False,
        "ssr_mode": False,
        "mcp_server": False,
        "enable_monitoring": False,
        "run_history": False,
    }
    looks = {"theme": theme, "footer_links": [], "max_file_size": MAX_UPLOAD}
    guard: dict[str, Any] = {"app_kwargs": {"middleware": [(_without_relay, (), {})]}}
    return app.launch(server_name=host, server_port=port, **private | looks | guard | options)


def _without_relay(app: Any) -> Any:
    """Gradio would fetch any public address for a visitor, and pass on the answer."""

    async def guarded(scope: dict[str, Any], receive: Any, send: Any) -> None:
        if re.search(r"/(file|proxy)[=/]\s*https?:", scope.get("path", ""), re.IGNORECASE):
            scope = scope | {"path": "/gradio_api/file=nothing"}  # Which it refuses.
        await app(scope, receive, send)

    return guarded


def gradio() -> Any:
    os.environ["GRADIO_ANALYTICS_ENABLED"] = "False"
    os.environ.setdefault("GRADIO_TEMP_DIR", _uploads().name)  # Gradio serves all that is in it.
    return optional("gradio")


@cache
def _uploads() -> tempfile.TemporaryDirectory[str]:
    """Return a folder that only this user can read, and that goes when the process ends."""
    return tempfile.TemporaryDirectory(prefix="leftmod-")


def gallery(name: str, label: str) -> Any:
    looks = {"columns": 4, "format": "png", "height": "auto", "object_fit": "contain"}
    return gradio().Gallery(label=label, elem_id=name, interactive=False, **looks)


def shown(images: Tensor | list[Tensor]) -> list[Image.Image]:
    """Enlarge small images by a whole factor, which a browser would blur."""
    pictures = []
    for picture in map(to_picture, images):
        zoom = max(1, LEAST_SIDE // max(picture.size))
        size = (zoom * picture.width, zoom * picture.height)
        pictures.append(picture.resize(size, Image.Resampling.NEAREST))
    return pictures


@contextmanager
def explained() -> Iterator[None]:
    """Show a user's mistake on the page, as text."""
    try:
        yield
    except (ValueError, OSError) as error:
        raise gradio().Error(html.escape(str(error)), print_exception=False) from error


def _slot(tasks: list[str], slot: int) -> tuple[Any, Any]:
    """The first task starts at full weight, and the others at none."""
    gr, number = gradio(), slot + 1
    with gr.Group():
        task = gr.Dropdown(tasks, value=tasks[slot], label=f"Task {number}")
        return task, gr.Slider(-1, 2, float(slot == 0), step=0.05, label=f"Weight {number}")


def _text_controls() -> list[Any]:
    gr = gradio()
    return [
        gr.Textbox(label="Prompt", placeholder="The task's own. Press Enter to draw.", max_lines=1),
        gr.Textbox(label="Negative prompt", max_lines=1),
        gr.Number(None, label="Guidance", placeholder="The pipeline's own", minimum=0),
    ]


def _follow(events: list[Any], draw: Callable[..., Any], inputs: list[Any], output: Any) -> None:
    gradio().on(events, draw, inputs, output, trigger_mode="always_last", show_progress="minimal")


class _Studio:
    """What the page's events do. Its visitors share the generator."""

    def __init__(self, generator: nn.Module) -> None:
        self.generator = generator
        self.prompted = isinstance(GeneratorView(generator).model, TextToImage)

    def sample(self, seed: int | None, *choices: Any) -> list[Image.Image]:
        text, blend = self._split(choices)
        with self._blending(blend):
            return shown(generate(self.generator, range(seed or 0, (seed or 0) + SHOWN), **text))

    def find(self, photo: str | None) -> Projection | Noised | None:
        with self._blending(()):
            return project(self.generator, photo) if photo else None

    def restyle(self, found: Projection | Noised | None, *choices: Any) -> list[Image.Image]:
        if found is None:
            return []
        (text, blend), images = self._split(choices), [found.picture]
        if isinstance(found, Noised):
            found = replace(found, options=found.options | text)
        for each in ((), blend):
            with self._blending(each):
                images.append(found.draw(self.generator))
        return shown(torch.stack(images))

    def _split(self, choices: tuple[Any, ...]) -> tuple[dict[str, Any], tuple[Any, ...]]:
        """Part the values of a text-to-image base's controls, which come first, from the blend."""
        names = ("prompt", "negative_prompt", "guidance") if self.prompted else ()
        text = {name: value or None for name, value in zip(names, choices, strict=False)}
        return text, choices[len(names) :]

    @contextmanager
    def _blending(self, blend: tuple[Any, ...]) -> Iterator[None]:
        """`blend` is each slot's task and weight in turn."""
        weights: dict[str, float] = {}
        for task, weight in zip(blend[::2], blend[1::2], strict=True):
            if task and weight:
                weights[task] = weights.get(task, 0) + weight
        with explained(), use_adapter(self.generator, weights):
            yield
