"""Teaching a trained translator one new class, with a LeFT adapter on its decoder.

The frozen translator disguises each shot as some other class. That makes a true pair, and the
adapter learns to translate the disguise back into the shot. No discriminator is needed.
"""

import copy
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import TensorDataset

from funit.builtin import CONTENT, DEFAULT_MODEL
from funit.loading import load
from funit.losses import redrawing
from funit.networks import Translator
from funit.settings import SharpenSettings
from funit.translating import Pictures, class_codes, paths_in, shots_in
from leftmod.adapters import copy_adapter, list_adapters, unwrap, wrap
from leftmod.images import read_images, to_float
from leftmod.recipes.pretrain.warm_up import rise_hold_fall
from leftmod.store import DEFAULT_STORE, AdapterStore
from leftmod.training import Losses, Recipe, Step, fit
from leftmod.training.checkpoint import FILE_NAME as CHECKPOINT_NAME
from leftmod.training.order import seeded
from leftmod.training.processes import from_main, held_by_main, processes
from leftmod.utils.digest import digest
from leftmod.utils.origin import origin_of

MAX_DISGUISES = 256
RATE = 0.005


def sharpen(
    task: str,
    like: Pictures,
    model: str | Path | Translator = DEFAULT_MODEL,
    *,
    content: Pictures | None = None,
    store: str | Path | AdapterStore = DEFAULT_STORE,
    overwrite: bool = False,
    **options: Any,
) -> Translator:
    """Learn the class that `like` shows, store it, and return the translator with it active.

    `content` is pictures of the kind that will be translated. The built-in model has its own.
    `options` are the fields of `SharpenSettings`. The same call resumes an interrupted run.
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
    paths, others = shots_in(like), paths_in(CONTENT if content is None else content)
    others = others[:: -(-len(others) // MAX_DISGUISES)]
    shots, examples = (read_images(each, translator.resolution) for each in (paths, others))

    base = unwrap(copy.deepcopy(translator)).to(state.device).requires_grad_(False)
    with seeded(settings.seed, device=state.device):
        student = wrap(copy.deepcopy(base), settings.rank, task=task, include="decoder.*")
    code = class_codes(base, paths, torch.float32).mean(0, keepdim=True)
    recipe = Sharpening(base, student, code, class_codes(base, others, torch.float32), examples)
    identity = settings.identity() | {
        "images": digest(shots, examples),
        "base": digest(*base.state_dict().values()),
    }
    folder = store.run_folder(task)
    data = TensorDataset(torch.cat([shots, shots.flip(3)]) if settings.flip else shots)
    with held_by_main(store.training(task, overwrite)):
        fit(recipe, data, settings.steps, settings, folder, identity, overwrite)
        if state.is_main_process:
            store.save(
                student,
                task,
                overwrite,
                training=settings.identity() | {"images": len(shots), "translator": True},
            )
            if len(folders := {path.parent for path in paths}) == 1 and paths == paths_in(folders):
                store.note_shots(task, *folders)
            (folder / CHECKPOINT_NAME).unlink(missing_ok=True)
    state.wait_for_everyone()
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
        chosen = torch.randint(len(self.disguises), (len(shots),), device=shots.device)
        with torch.no_grad():
            disguised = self.base.translate(shots, self.disguises[chosen])
        return redrawing(self.student.translate(disguised, self.code), shots)

    def pace(self, progress: float) -> float:
        return rise_hold_fall(progress)

    def samples(self) -> dict[str, Tensor]:
        content = to_float(self.examples)
        before, after = (each.translate(content, self.code) for each in (self.base, self.student))
        return {"content": content, "before": before, "after": after}
