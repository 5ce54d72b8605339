"""The tab that trains a task from uploaded pictures."""

import html
import shutil
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future, wait
from pathlib import Path
from typing import Any

from torch import Tensor

from leftmod.images import read_images
from leftmod.inference.sampling import generate
from leftmod.interface.blend import Offer
from leftmod.interface.parts import SHOWN, files, follow, gallery, progress
from leftmod.interface.server import gradio
from leftmod.interface.studio import Studio
from leftmod.jobs import train as training
from leftmod.store import AdapterStore
from leftmod.training import Progress

POLL = 0.5  # Seconds.
PATIENCE = 20  # A run goes on for this many times as long as its live samples took to draw.


class Run:
    """A task that trains in a thread. It goes on if the page is closed, and not past the server."""

    def __init__(self, studio: Studio, task: str, pictures: list[Path], **options: Any) -> None:
        self.step, self.steps, self.next_samples = 0, 0, 0.0
        self.samples: Tensor | None = None
        self.result: Future[None] = Future()

        def work() -> None:
            try:
                with tempfile.TemporaryDirectory(dir=gradio().utils.get_upload_folder()) as folder:
                    for number, path in enumerate(pictures):
                        shutil.copy(path, Path(folder, f"{number:06}.png"))  # Any format opens.
                    training.train(task, folder, studio.base(), callback=self.note, **options)
                self.result.set_result(None)
            except Exception as error:
                self.result.set_exception(error)

        threading.Thread(target=work, daemon=True).start()

    def note(self, progress: Progress) -> None:
        self.step, self.steps = progress.step, progress.steps
        if (start := time.monotonic()) >= self.next_samples or self.step == self.steps:
            with progress.generator() as generator:
                self.samples = generate(generator, range(SHOWN))
            self.next_samples = start + PATIENCE * (time.monotonic() - start)


def train_tab(studio: Studio, store: AdapterStore, offer: Offer) -> None:
    gr = gradio()

    def train(task: str, pictures: list[str] | None, **text: str) -> Iterator[Any]:
        if not (pictures and task.strip()):
            raise ValueError("Drop about ten pictures, and give the task a name.")
        if task in store or store.has_model(task):
            raise ValueError(f"There is a task {task!r} already. Choose another name.")
        read_images(paths := [*map(Path, pictures)], 1)  # So that an error names the upload.
        run, shown = Run(studio, task, paths, store=store, **text), None
        yield progress("Measuring the base and the pictures."), []
        while True:
            finished, images = wait([run.result], POLL).done, gr.skip()
            if (samples := run.samples) is not shown and samples is not None:
                shown, images = (
                    samples,
                    files((f"seed{n}-{task}", x) for n, x in enumerate(samples)),
                )
            if finished:
                break
            if run.step:
                yield progress(f"Step {run.step} of {run.steps}", run.step, run.steps), images
        ready = f"<b>{html.escape(task)}</b> is ready in the Blend tab."
        yield "" if run.result.exception() else ready, images
        run.result.result()

    with gr.Row():
        with gr.Column(scale=1):
            controls = {"task": gr.Textbox(label="Name of the task", max_lines=1)}
            controls["pictures"] = gr.File(
                label="About ten pictures", file_count="multiple", height=160, elem_id="shots"
            )
            controls |= {"prompt": gr.Textbox(label="Their prompt")} if studio.prompted else {}
            button, status = gr.Button("Train", variant="primary"), gr.HTML()
        with gr.Column(scale=2):
            live = gallery("live", "Samples so far")
    trained = follow([button.click], train, controls, status, live, trigger_mode="once")
    offer(trained.success, controls["task"])
