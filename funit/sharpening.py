"""Teaching a trained translator one new class, with a LeFT adapter on its decoder.

The frozen translator disguises each shot as some other class. That makes a true pair, and the
adapter learns to translate the disguise back into the shot. No discriminator is needed.
"""

import copy
from pathlib import Path
from typing import Unpack

import torch
from torch import Tensor
from torch.utils.data import TensorDataset

from funit.builtin import CONTENT, DEFAULT_MODEL
from funit.loading import load
from funit.losses import reconstruction_losses
from funit.networks import Translator
from funit.settings import SharpenOptions, SharpenSettings
from funit.translating import Pictures, class_codes, paths_in, shots_in
from leftmod.adapters import copy_adapter, list_adapters, unwrap, wrap
from leftmod.images import read_images, to_float
from leftmod.store import DEFAULT_STORE, AdapterStore
from leftmod.training import Losses, Recipe, Step, fit
from leftmod.training.model_folders import training_task
from leftmod.training.processes import from_main, leaving_no_state, processes
from leftmod.training.schedules import trapezoid
from leftmod.utils import rng
from leftmod.utils.digest import digest
from leftmod.utils.origin import origin_of
from leftmod.utils.seeding import seeded

MAX_DISGUISES = 256
RATE = 0.005


@leaving_no_state()
def sharpen(
    task: str,
    like: Pictures,
    model: str | Path | Translator = DEFAULT_MODEL,
    *,
    content: Pictures | None = None,
    store: str | Path | AdapterStore = DEFAULT_STORE,
    overwrite: bool = False,
    **options: Unpack[SharpenOptions],
) -> Translator:
    """Teach a translator one class with a LeFT adapter, and store that.

    The same call resumes an interrupted run.

    Args:
        task: The name to store the task under.
        like: Pictures of the target class, or the name of a built-in look.
        model: A translator, or a source that `funit.load` opens.
        content: Pictures of the kind that will be translated. The built-in model has its own.
        store: The store of adapters, or its folder.
        overwrite: Whether to replace a task of that name.
        **options: The fields of `SharpenSettings`.

    Returns:
        The translator, with the task active.

    Raises:
        FileExistsError: The store has this task, and `overwrite` is False.
        ValueError: `content` is missing, or a picture cannot be read.

    Examples:
        >>> translator = funit.sharpen("martian", like="martian")
    """
    settings, state = SharpenSettings(**options), processes()
    store = store if isinstance(store, AdapterStore) else AdapterStore(store)
    translator = load(model) if isinstance(model, str | Path) else model
    if not overwrite:
        from_main(lambda: store.require_free(task))
        if task in list_adapters(translator):
            raise ValueError(f"The translator already has a task {task!r}. Pass overwrite=True.")
    if content is None and origin_of(translator) != DEFAULT_MODEL:
        raise ValueError("Pass --content: a folder of pictures of the kind that you translate.")
    paths, others = shots_in(like), paths_in(CONTENT if content is None else content, True)
    others = others[:: -(-len(others) // MAX_DISGUISES)]
    shots, examples = (read_images(each, translator.resolution) for each in (paths, others))

    base = unwrap(copy.deepcopy(translator)).to(state.device).requires_grad_(False)
    with seeded(settings.seed, device=state.device, shared=False):
        student = wrap(copy.deepcopy(base), settings.rank, task=task, include="decoder.*")
    code = class_codes(base, paths, torch.float32).mean(0, keepdim=True)
    recipe = Sharpening(base, student, code, class_codes(base, others, torch.float32), examples)
    identity = settings.identity() | {
        "images": digest(shots, examples),
        "base": digest(*base.state_dict().values()),
    }
    data = TensorDataset(torch.cat([shots, shots.flip(3)]) if settings.flip else shots)

    def save() -> None:
        training = settings.identity() | {"images": len(shots), "translator": True}
        store.save(student, task, overwrite, training=training)
        if len(folders := {path.parent for path in paths}) == 1 and paths == paths_in(folders):
            store.note_shots(task, *folders)

    with training_task(store, task, overwrite, save):
        fit(recipe, data, settings.steps, settings, store.run_folder(task), identity, overwrite)
    copy_adapter(student, translator, task)
    return translator


class Sharpening(Recipe):
    """Batches are uint8 shots. `code` is their mean code, and `disguises` other classes' codes."""

    code: Tensor
    disguises: Tensor
    examples: Tensor

    def __init__(
        self,
        base: Translator,
        student: Translator,
        code: Tensor,
        disguises: Tensor,
        examples: Tensor,
    ) -> None:
        super().__init__()
        self.base, self.student = base, student
        for name, tensor in (("code", code), ("disguises", disguises), ("examples", examples[:10])):
            self.register_buffer(name, tensor, persistent=False)
        factors = [p for p in student.parameters() if p.requires_grad]
        self.optimizers = [torch.optim.Adam(factors, RATE, (0.8, 0.99), fused=True)]

    def step(self, step: Step) -> None:
        step.descend(lambda batch: self.losses(to_float(batch[0])), *self.optimizers)

    def losses(self, shots: Tensor) -> Losses:
        chosen = rng.randint(len(self.disguises), (len(shots),), device=shots.device)
        with torch.no_grad():
            disguised = self.base.translate(shots, self.disguises[chosen])
        return reconstruction_losses(self.student.translate(disguised, self.code), shots)

    def lr_schedule(self, progress: float) -> float:
        return trapezoid(progress, warm_up=0.01, decay=0.8)

    def samples(self) -> dict[str, Tensor]:
        content = to_float(self.examples)
        before, after = (each.translate(content, self.code) for each in (self.base, self.student))
        return {"content": content, "before": before, "after": after}
