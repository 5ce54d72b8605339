"""Whether a text-to-image task is learned under its prompt, while the other prompts are obeyed.

    python benchmarks/prompts.py --out runs/prompts

It trains a small Stable Diffusion from scratch on CC0 avatars, whose captions name their skin and
shirt, and then teaches it `martians` from ten pictures. A sample is judged by its colours at a
point of the shirt, of the neck and of the background. Needs `pip install ".[avatars,diffusion]"`.
"""

import random
import runpy
import string
from itertools import product
from pathlib import Path
from typing import Any

import click
import diffusers
import numpy as np
import torch
import transformers
from PIL import ImageColor
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset

import leftmod
from leftmod.builtin import TASKS
from leftmod.images import to_float
from leftmod.settings import RunSettings
from leftmod.training import Recipe, Step, fit
from leftmod.training.schedules import trapezoid
from leftmod.utils.memory import keep_freed_memory

SKINS = {"pale": "#ffdbb4", "dark": "#694d3d"}
SHIRTS = {"red": "#e03030", "blue": "#3050e0", "yellow": "#f0e030", "black": "#202020"}
PROMPTS = [f"{skin} in {shirt}" for skin, shirt in product(SKINS, SHIRTS)]
NEW_PROMPT, GREEN, ORANGE = "a martian", "#8fdc6a", "#f2a477"
SIZE, WIDTH, COUNT, JUDGED = 32, 32, 1600, 8
POINTS = {"shirt": (31, 23), "neck": (30, 18), "background": (2, 1)}  # Row and column.


def avatars() -> Tensor:
    """Return uint8 pictures, the nth of which shows the nth prompt in turn."""
    script = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "render_avatars.py"))
    pictures, colours = [], list(product(SKINS.values(), SHIRTS.values()))
    for number in range(COUNT):
        skin, shirt = colours[number % len(colours)]
        traits = script["portrait"](random.Random(number)) | {"skin": skin, "clothing": shirt}
        pictures.append(script["render"]("open-peeps", str(number), traits, SIZE))
    return torch.from_numpy(np.array(pictures)).permute(0, 3, 1, 2)


def new_pipeline() -> Any:
    tokens = ["<|startoftext|>", "<|endoftext|>"]
    tokens += [letter + end for letter in string.ascii_lowercase for end in ("", "</w>")]
    sizes: Any = {"hidden_size": WIDTH, "intermediate_size": 2 * WIDTH, "vocab_size": len(tokens)}
    sizes |= {
        "num_attention_heads": 2,
        "num_hidden_layers": 2,
        "bos_token_id": 0,
        "eos_token_id": 1,
    }
    parts: Any = diffusers
    return parts.StableDiffusionPipeline(
        parts.AutoencoderKL(
            block_out_channels=(16, 16),
            down_block_types=["DownEncoderBlock2D"] * 2,
            up_block_types=["UpDecoderBlock2D"] * 2,
            norm_num_groups=1,
            mid_block_add_attention=False,
        ),
        transformers.CLIPTextModel(transformers.CLIPTextConfig(**sizes)),
        transformers.CLIPTokenizer(
            {token: n for n, token in enumerate(tokens)}, [], model_max_length=16
        ),
        parts.UNet2DConditionModel(
            SIZE // 2,
            block_out_channels=(WIDTH, 2 * WIDTH),
            down_block_types=["DownBlock2D", "CrossAttnDownBlock2D"],
            up_block_types=["CrossAttnUpBlock2D", "UpBlock2D"],
            layers_per_block=1,
            norm_num_groups=8,
            cross_attention_dim=WIDTH,
            attention_head_dim=2,
        ),
        parts.DDIMScheduler(
            beta_schedule="squaredcos_cap_v2",
            prediction_type="v_prediction",
            timestep_spacing="trailing",
            clip_sample=False,
            steps_offset=1,
        ),
        *(None, None),
        requires_safety_checker=False,
    )


class Descent(Recipe):
    def __init__(self, loss: Any, *networks: nn.Module) -> None:
        super().__init__()
        self.loss, self.networks = loss, nn.ModuleList(networks)
        self.optimizers = [torch.optim.Adam(self.parameters(), 0.002, (0.9, 0.99), fused=True)]

    def step(self, step: Step) -> None:
        step.descend(lambda batch: {"error": self.loss(*batch)}, *self.optimizers)

    def lr_schedule(self, progress: float) -> float:
        return trapezoid(progress, warm_up=0.03)


def pretrain(out: Path, steps: int) -> None:
    torch.manual_seed(0)
    pipeline, images = new_pipeline(), to_float(avatars())
    vae, unet, scheduler = pipeline.vae, pipeline.unet, pipeline.scheduler

    def reconstruction(x: Tensor) -> Tensor:
        # Like a real autoencoder, it must serve colours that the denoiser never saw.
        x = (
            x[:, torch.randperm(3)] * torch.empty(len(x), 3, 1, 1).uniform_(-1.5, 1.5).to(x)
        ).clamp(-1, 1)
        found = vae.encode(x).latent_dist
        return F.l1_loss(vae.decode(found.sample()).sample, x) + 1e-6 * found.kl().mean()

    fit(
        Descent(reconstruction, vae),
        TensorDataset(images),
        steps // 2,
        RunSettings(batch_size=8),
        out / "vae",
        {},
    )
    with torch.no_grad():
        latents = torch.cat(
            [vae.encode(x.to(vae.device)).latent_dist.mean for x in images.split(64)]
        ).cpu()
    vae.register_to_config(scaling_factor=1 / float(latents.std()))
    tokens = pipeline.tokenizer([*PROMPTS, ""], padding="max_length", return_tensors="pt").input_ids

    def denoising(clean: Tensor, prompts: Tensor) -> Tensor:
        prompts = prompts.masked_fill(torch.rand_like(prompts.float()) < 0.1, -1)  # For guidance.
        text = pipeline.text_encoder(tokens.to(clean.device))[0][prompts]
        noise, times = torch.randn_like(clean), torch.randint_like(prompts, 1000)
        predicted = unet(scheduler.add_noise(clean, noise, times), times, text).sample
        return F.mse_loss(predicted.float(), scheduler.get_velocity(clean, noise, times))

    data = TensorDataset(latents * vae.config.scaling_factor, torch.arange(COUNT) % len(PROMPTS))
    fit(
        Descent(denoising, unet, pipeline.text_encoder),
        data,
        steps,
        RunSettings(batch_size=16),
        out / "unet",
        {},
    )
    pipeline.save_pretrained(out / "base")


def shows(images: Tensor, point: str, wanted: str, others: list[str]) -> Tensor:
    """Tell for each image whether, of some colours, the wanted one is nearest at a point."""
    colours = to_float(torch.tensor([ImageColor.getrgb(each) for each in (wanted, *others)]))
    return torch.cdist(images[:, :, *POINTS[point]], colours).argmin(1) == 0


def judged(generator: nn.Module, task: str | None) -> tuple[float, float, Tensor]:
    """Return the shares of samples that are martians, and that obey the old prompts, and some."""
    options: Any = {"task": task, "guidance": 2}
    new = leftmod.generate(generator, range(100, 100 + 4 * JUDGED), prompt=NEW_PROMPT, **options)
    martian = shows(new, "neck", GREEN, [*SKINS.values()]) & shows(
        new, "background", ORANGE, ["white"]
    )
    obeyed, shown = [], [new[:8]]
    for number, prompt in enumerate(PROMPTS):
        skin, _, shirt = prompt.split()
        seeds = range(200 + number * JUDGED, 200 + (number + 1) * JUDGED)
        images = leftmod.generate(generator, seeds, prompt=prompt, **options)
        obeyed.append(
            shows(images, "neck", SKINS[skin], [*SKINS.values(), GREEN])
            & shows(images, "shirt", SHIRTS[shirt], [*SHIRTS.values()])
            & shows(images, "background", "white", [ORANGE])
        )
        shown.append(images[:1])
    return float(martian.float().mean()), float(torch.cat(obeyed).float().mean()), torch.cat(shown)


@click.command(help=__doc__)
@click.option("--out", type=click.Path(path_type=Path), default="runs/prompts", show_default=True)
@click.option("--steps", default=2000, show_default=True, help="Of the base's denoiser.")
def main(out: Path, steps: int) -> None:
    keep_freed_memory()
    if not (out / "base").exists():
        pretrain(out, steps)
    generator, store = leftmod.load_generator(out / "base"), leftmod.AdapterStore(out / "adapters")
    rows = {"the ten pictures": to_float(leftmod.load_images(TASKS["martians"], SIZE))}
    # Half of the old prompts are preserved, so that the other half tells of those that are not.
    runs = {None: None, "plain": None, "with prior preservation": PROMPTS[::3] + PROMPTS[5:6]}
    print("| Task | Martians | Old prompts obeyed |\n| --- | --- | --- |")
    for task, priors in runs.items():
        if task and task in store:
            store.load(generator, task)
        elif task:
            options: Any = {"prompt": NEW_PROMPT, "prior_prompt": priors, "store": store}
            leftmod.train(task, TASKS["martians"], generator, **options)
        martians, obeyed, images = judged(generator, task)
        rows[f'{task or "the base"}: "{NEW_PROMPT}" eight times, then each old prompt'] = images
        print(f"| {task or 'None'} | {martians:.0%} | {obeyed:.0%} |", flush=True)
    leftmod.grid(rows, 16).save(out / "prompts.png")


if __name__ == "__main__":
    main()
