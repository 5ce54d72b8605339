"""What the playground's tabs are made of."""

import html
import inspect
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from leftmod.images import to_picture
from leftmod.interface.server import gradio

SHOWN, LONGEST_NAME = 8, 50
_UPLOAD_FOLDER = re.compile(r"[^\s'\"]*[/\\][0-9a-f]{64}[/\\]")


def gallery(name: str, label: str) -> Any:
    options = {"object_fit": "contain", "buttons": ["download"], "elem_classes": "pictures"}
    return gradio().Gallery(label=label, elem_id=name, interactive=False, **options)


def files(images: Iterable[tuple[str, Tensor]]) -> list[str]:
    """Write images where Gradio serves and later deletes them, under the names for a download."""
    gr = gradio()
    return [
        gr.processing_utils.save_pil_to_cache(
            to_picture(image), gr.utils.get_upload_folder(), _file_name(name), "png"
        )
        for name, image in images
    ]


def _file_name(name: str) -> str:
    return re.sub(r"[^\w.-]+", "_", name).strip("._")[:LONGEST_NAME] or "picture"


def progress(text: str, done: int | None = None, total: int = 1) -> str:
    value = "" if done is None else f' value="{done}" max="{total}"'
    return f'{html.escape(text)}<progress{value} style="width: 100%"></progress>'


@contextmanager
def explained() -> Iterator[None]:
    """Show a user's mistake on the page, as text, with uploads under their own names."""
    try:
        yield
    except (ValueError, OSError, FloatingPointError) as error:
        message = html.escape(_UPLOAD_FOLDER.sub("", str(error)))
        raise gradio().Error(message, duration=None, print_exception=False) from error


def follow(
    events: list[Any],
    steps: Callable[..., Iterator[Any]],
    controls: Mapping[str, Any],
    *outputs: Any,
    **options: Any,
) -> Any:
    """Run a generator on the controls' latest values. The API has the same names for them."""

    def run(*values: Any) -> Iterator[Any]:
        with explained():
            yield from steps(**dict(zip(controls, values, strict=True)))

    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    signature = inspect.Signature([inspect.Parameter(name, kind) for name in controls])
    vars(run).update(__signature__=signature)
    options = {"trigger_mode": "always_last", "show_progress": "hidden"} | options
    return gradio().on(
        events, run, [*controls.values()], [*outputs], api_name=steps.__name__, **options
    )
