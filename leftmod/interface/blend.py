"""The tab that draws samples and restyles a picture, under a blend of tasks."""

import html
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from leftmod.inference.sampling import generate
from leftmod.interface.parts import SHOWN, files, follow, gallery, progress
from leftmod.interface.server import gradio
from leftmod.interface.studio import Studio
from leftmod.jobs.project import Noised, UnlikeBaseError, project
from leftmod.settings import MAX_SEED

SLOTS = (1, 2, 3)
TEXT = ("prompt", "negative_prompt", "guidance")
# It is given what starts an event, and perhaps a control that names the task to put first.
Offer = Callable[..., None]


def blend_tab(app: Any, studio: Studio) -> Offer:
    gr = gradio()
    with gr.Row():
        with gr.Column(scale=2):
            samples = gallery("samples", "Samples")
            photo, status = (
                gr.File(label="Restyle a picture", height=110, elem_id="photo"),
                gr.HTML(),
            )
            restyled = gallery("restyled", "Your picture, the base and the blend")
        with gr.Column(scale=1):
            note, blend = gr.HTML(), _slots(studio.tasks())
            seed = gr.Number(0, label="Seed", precision=0, minimum=0, maximum=MAX_SEED - SHOWN)
            text = _text_controls() if studio.prompted else {}
    visit = gr.State({})  # A visitor's latest upload, and what was found for it.

    def sample(seed: int | None, **choices: Any) -> Iterator[list[str]]:
        seeds, weights = range(seed or 0, (seed or 0) + SHOWN), _weights(choices)
        with studio.blending(weights) as generator:
            images = generate(generator, seeds, **_text(choices))
        yield files(zip((f"seed{n}-{_name(weights)}" for n in seeds), images, strict=True))

    def restyle(picture: str | None, visit: dict[str, Any], **choices: Any) -> Iterator[Any]:
        uploaded(picture, visit)
        if picture is None:
            return (yield [], "")
        if visit.get("searched") != picture:
            yield [], progress(f"Looking for {Path(picture).name} among what the base draws.")
            try:
                visit.update(found=project(studio.base(), picture), searched=picture)
            except UnlikeBaseError as error:
                visit.update(found=error.reason, searched=picture)
            except (ValueError, OSError):
                yield [], ""
                raise
        if visit["latest"] != picture:  # It was replaced meanwhile.
            return (yield gr.skip())
        if isinstance(found := visit["found"], str):
            return (yield [], html.escape(found))
        if isinstance(found, Noised):
            found = replace(found, options=found.options | _text(choices))
        images = [(source := Path(picture).stem[:24], found.picture)]
        for weights in ({}, _weights(choices)):
            with studio.blending(weights) as generator:
                images.append((f"{source}-{_name(weights)}", found.draw(generator)))
        yield files(images), ""

    def offered(first: str | None = None) -> list[Any]:
        tasks = sorted(studio.tasks(), key=lambda task: task != first)
        return [_advice(studio) * (not tasks), *_slots(tasks).values()]

    def offer(start: Any, *first: Any) -> None:
        done = start(offered, [*first], [note, *blend.values()], api_visibility="private")
        done.then(lambda count: count + 1, offers, offers, api_visibility="private")

    def uploaded(picture: str | None, visit: dict[str, Any]) -> None:
        visit["latest"] = picture

    offers = gr.Number(0, visible="hidden")  # A task may have changed under the same name.
    changes = [
        offers.change,
        *(c.input for c in blend.values()),
        *(c.submit for c in text.values()),
    ]
    follow([seed.change, *changes], sample, {"seed": seed} | blend | text, samples)
    photo.change(uploaded, [photo, visit], trigger_mode="multiple", api_visibility="private")
    controls = {"picture": photo, "visit": visit} | blend | text
    follow([photo.change, *changes], restyle, controls, restyled, status)
    offer(app.load)
    return offer


def _slots(tasks: list[str]) -> dict[str, Any]:
    """The first task starts at full weight, and the others at none."""
    gr, controls = gradio(), {}
    for number in SLOTS:
        task = tasks[number - 1] if number <= len(tasks) else None
        shown = {"visible": bool(task) or "hidden", "interactive": True}
        controls[f"task_{number}"] = gr.Dropdown(
            tasks, value=task, label=f"Task {number}", allow_custom_value=True, **shown
        )
        controls[f"weight_{number}"] = gr.Slider(
            -1, 2, float(number == 1), step=0.05, label=f"Weight {number}", **shown
        )
    return controls


def _text_controls() -> dict[str, Any]:
    gr = gradio()
    controls = [
        gr.Textbox("", label="Prompt", placeholder="The task's own. Press Enter.", max_lines=1),
        gr.Textbox("", label="Negative prompt", max_lines=1),
        gr.Number(None, label="Guidance", placeholder="The pipeline's own", minimum=0),
    ]
    return dict(zip(TEXT, controls, strict=True))


def _advice(studio: Studio) -> str:
    if studio.store is None:
        return "There is no task."
    where = html.escape(studio.store.path.name)
    return f"There is no task of this base in <code>{where}</code> yet. Train one in the next tab."


def _text(choices: dict[str, Any]) -> dict[str, Any]:
    return {name: choices[name] or None for name in TEXT if name in choices}


def _weights(choices: dict[str, Any]) -> dict[str, float]:
    weights: dict[str, float] = {}
    for task, weight in ((choices[f"task_{n}"], choices[f"weight_{n}"]) for n in SLOTS):
        if task and weight:
            weights[task] = weights.get(task, 0) + weight
    return weights


def _name(weights: dict[str, float]) -> str:
    return "-".join(t if w == 1 else f"{t}_{w:g}" for t, w in weights.items()) or "base"
