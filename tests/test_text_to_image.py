"""Stable Diffusion's families, on tiny pipelines with random weights."""

import json
import shutil
from pathlib import Path

import diffusers
import pytest
import safetensors.torch
import torch
from torch.testing import assert_close

import leftmod
from leftmod.adapters import adapted_part
from leftmod.formats import lora
from leftmod.formats.captions import read_captions
from leftmod.formats.pipelines import from_pipeline
from leftmod.models.text_to_image import TextToImage
from leftmod.recipes.text_to_image import DreamBooth
from leftmod.settings import TrainSettings
from tests.helpers import assert_same, learned, run, snapshot, tiny_unet, trainable
from tests.pipelines import FAMILIES, tiny_text_to_image

TEXT = {"prompt": "a cat", "negative_prompt": "a dog", "guidance": 3}
QUICK = {"steps": 3, "dtype": torch.float32}


@pytest.fixture(autouse=True)
def few_steps(monkeypatch):
    forward = TextToImage.forward
    monkeypatch.setattr(forward, "__defaults__", (None, None, None, 2, *forward.__defaults__[4:]))
    monkeypatch.setattr(lora, "STEPS", 3)


def own_images(pipeline, seeds, **options):
    options |= {"num_images_per_prompt": len(seeds), "num_inference_steps": 3, "output_type": "pt"}
    options["generator"] = [torch.Generator().manual_seed(seed) for seed in seeds]
    return 2 * pipeline("a cat", negative_prompt="a dog", guidance_scale=3, **options).images - 1


@pytest.mark.parametrize("family", FAMILIES)
def test_with_no_adapter_the_images_are_the_pipelines_own(family):
    (pipeline := tiny_text_to_image(family)).save_pretrained("base")
    generator = leftmod.wrap(leftmod.load_generator("base"))
    images = leftmod.generate(generator, [3, 4], **TEXT, **QUICK)
    assert_close(images, own_images(pipeline, [3, 4]), atol=1e-4, rtol=0)

    restyler = diffusers.AutoPipelineForImage2Image.from_pipe(pipeline)
    expected = own_images(restyler, [5], image=(images[:1] + 1) / 2, strength=0.7)
    noised = leftmod.project(generator, images[0], steps=3, strength=0.7, seed=5, **TEXT)
    noised.options["dtype"] = torch.float32
    assert_close(noised.draw(generator), expected[0], atol=1e-4, rtol=0)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_loss_is_the_schedulers_own_objective(family, shots):
    pipeline, images = tiny_text_to_image(family), leftmod.load_images(shots, 16)[:2]
    generator = leftmod.wrap(from_pipeline(pipeline))
    recipe = DreamBooth(generator, images, TrainSettings(prompt="a cat"))
    config, clean = pipeline.vae.config, recipe.data.tensors[0][:, 0]
    latents = pipeline.vae.encode(images / 127.5 - 1).latent_dist.mean
    assert_close(clean, (latents - (config.shift_factor or 0)) * config.scaling_factor)

    noise, levels = torch.randn_like(clean), torch.tensor([100, 800])
    embedded = {name: x.repeat_interleave(2, 0) for name, x in generator.embed("a cat").items()}
    if family == "sd3":
        times, sigmas = pipeline.scheduler.timesteps[levels], pipeline.scheduler.sigmas[levels]
        noisy, target = pipeline.scheduler.scale_noise(clean, times, noise), noise - clean
    else:
        scheduler = diffusers.DDPMScheduler.from_config(pipeline.scheduler.config)
        noisy, times, sigmas = scheduler.add_noise(clean, noise, levels), levels, 1
        target = scheduler.get_velocity(clean, noise, levels) if family == "sd2" else noise
    errors = (generator.predict(noisy, times, embedded) - target).square().mean((1, 2, 3))
    assert_close(recipe.errors(clean, noise, levels, embedded), sigmas**2 * errors)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("sd1", {"prior_prompt": ["a dog", "a fox"], "prior_images": 2}),
        ("sd2", {"base_precision": "fp8", "gradient_checkpointing": True}),
        ("sdxl", {"base_precision": "bf16"}),
        ("sd3", {"flip": True, "gradient_checkpointing": True}),
    ],
)
def test_a_pipeline_in_memory_gains_the_task_and_keeps_its_parts(family, options, shots):
    pipeline, seen = tiny_text_to_image(family), []
    before, state = own_images(pipeline, [0]), snapshot(from_pipeline(pipeline))

    def note(progress):
        seen.append(progress.losses)
        with progress.generator() as student:
            assert not any("encoder" in name for name in student.networks)

    options = options | {"prompt": "a cat", "steps": 3, "batch_size": 2, "callback": note}
    generator = leftmod.train("t", shots, pipeline, **options)
    assert ("prior" in seen[0]) == (family == "sd1")
    after = own_images(pipeline, [0])
    assert not torch.allclose(after, before, atol=1e-3)
    drawn = leftmod.generate(generator, [0], negative_prompt="a dog", guidance=3, **QUICK)
    assert_close(drawn, after, atol=1e-4, rtol=0)
    fresh = leftmod.load_adapter(tiny_text_to_image(family), "adapters/t")
    assert_close(own_images(fresh, [0]), after)
    leftmod.set_adapter(fresh, None)
    assert_close(own_images(fresh, [0]), before)
    assert_same(snapshot(leftmod.unwrap(generator)), state)


def test_the_commands_take_a_repo_and_a_prompt(shots, hub, embedded, vgg):
    tiny_text_to_image().save_pretrained("base")
    assert run("push", "base", "me/sd", "--prompt", "a cat").exit_code == 0
    repo = hub.repos["me/sd"]
    assert not any(str(Path.cwd()).encode() in content for content in repo.files().values())
    repo.commit("main", {"unet/diffusion_pytorch_model.fp16.safetensors": b"?", "all.ckpt": b"?"})
    text = "--prompt fox --negative-prompt dog --guidance 2"
    for command in (
        f"train --task t --data {shots} --base me/sd --prompt cat --steps 2",
        "generate --task t --count 1 --out own",
        "generate --task t --count 1 --prompt cat --out same",
        f"generate --task t --count 1 {text} --out other",
        f"compare --count 1 {text}",
        f"morph --count 1 --frames 1 {text}",
        f"evaluate --task t --count 2 {text}",
        f"restyle {shots}/00000.png --strength 0.5 --steps 2 {text}",
        f"push t me/t {text}",
    ):
        result = run(*command.split())
        assert result.exit_code == 0, (command, result.stderr)
    own, same, other = (Path(f"{n}/seed000000.png").read_bytes() for n in ("own", "same", "other"))
    assert own == same != other
    assert not any("fp16" in name or "ckpt" in name for name in hub.fetched)
    assert b"prompt='fox'" in hub.repos["me/t"].files()["README.md"]
    assert "Pass a --prompt" in run("generate", "--base", "base", "--out", "none").stderr


def test_an_adapter_names_the_checkpoint_that_diffusers_loaded(hub):
    tiny_text_to_image().save_pretrained("base")
    leftmod.push_to_hub(leftmod.load_generator("base"), "me/sd", prompt="a cat")
    store = leftmod.AdapterStore()
    for task, source in {"local": "base", "remote": "me/sd"}.items():
        store.save(
            leftmod.wrap(diffusers.DiffusionPipeline.from_pretrained(source), task=task), task
        )
    assert (store.config("local").base, store.base_of("local")) == (
        "base",
        str(Path("base").resolve()),
    )
    assert store.base_of("remote") == f"me/sd@{hub.repos['me/sd'].sha('main')}"


def test_the_playground_takes_a_prompt(shots):
    app = leftmod.playground(learned(from_pipeline(tiny_text_to_image()), "t"))
    events = {each.api_name: each.fn for each in app.fns.values()}
    blend = ("t", 1, None, 0, None, 0)
    (cat,), (dog,) = (events["sample"](0, *blend, prompt, "", None) for prompt in ("cat", "dog"))
    assert Path(cat[0]).read_bytes() != Path(dog[0]).read_bytes()
    *_, (images, _) = events["restyle"](str(shots / "00000.png"), {}, *blend, "cat", "", 2)
    assert len(images) == 3


def test_a_single_file_goes_to_its_familys_loader(monkeypatch):
    for family, key in {
        "sd1": "middle_block.1.transformer_blocks.0.norm1.weight",
        "sdxl": "label_emb.0.0.weight",
        "sd3": "joint_blocks.0.x_block.attn.qkv.weight",
    }.items():
        pipeline = tiny_text_to_image(family)
        monkeypatch.setattr(type(pipeline), "from_single_file", lambda _, own=pipeline: own)
        safetensors.torch.save_file(
            {f"model.diffusion_model.{key}": torch.ones(1)}, "a.safetensors"
        )
        assert leftmod.load_generator("a.safetensors").vae is pipeline.vae


@pytest.mark.parametrize("library", ["mine", "diffusers"])
def test_a_pipelines_own_code_is_not_run(library):
    tiny_text_to_image().save_pretrained("base")
    index = json.loads((path := Path("base/model_index.json")).read_text())
    path.write_text(json.dumps(index | {"unet": [library, "UNet2DConditionModel"]}))
    Path(f"base/unet/{library}.py").write_text("open('ran', 'w')")
    with pytest.raises(ValueError, match="never run"):
        leftmod.load_generator("base")
    assert not Path("ran").exists()


def test_captions_come_from_text_files_then_the_table_then_the_prompt(shots):
    pictures = sorted(Path(shutil.copytree(shots, "own")).iterdir())[:3]
    Path("own/00000.txt").write_bytes("\ufeffa café,\r\nat night\r\n".encode())
    rows = [{"file_name": f"./{each.name}", "text": "listed"} for each in pictures[:2]]
    Path("own/metadata.jsonl").write_text("\r\n".join(map(json.dumps, rows)) + "\r\n\r\n")
    assert read_captions(pictures, "given") == ["a café, at night", "listed", "given"]
    with pytest.raises(ValueError, match=r"00002\.png has no caption"):
        read_captions(pictures, None)
    Path("own/metadata.jsonl").write_text('{"file_name": "a.png"}')
    with pytest.raises(ValueError, match="Line 1 of"):
        read_captions(pictures, "given")


def test_prompts_are_refused_where_there_is_no_text(base, shots, generator):
    with pytest.raises(ValueError, match="takes no --prompt"):
        leftmod.train("t", shots, base, prompt="a cat")
    with pytest.raises(ValueError, match="takes no negative prompt"):
        leftmod.generate(generator, [0], negative_prompt="a cat")
    with pytest.raises(ValueError, match="takes no --strength"):
        leftmod.project(generator, shots / "00000.png", strength=0.5)


@pytest.mark.parametrize("family", ["sd1", "sdxl", "sd3"])
def test_diffusers_alone_draws_the_task_from_its_lora(family):
    generator = learned(from_pipeline(tiny_text_to_image(family)))
    task, plain = leftmod.generate(generator, [9], **TEXT, **QUICK), tiny_text_to_image(family)
    before = own_images(plain, [9])
    plain.load_lora_weights(leftmod.export(generator, "t.safetensors", rank=64, **TEXT))
    assert (own_images(plain, [9]) - task).norm() < 0.2 * (before - task).norm()
    keys = safetensors.torch.load_file("t.safetensors").keys()
    assert len(trainable(adapted_part(plain).requires_grad_())) > len(keys) > 20
    if family != "sd3":  # The spellings that ComfyUI's comfy/lora.py maps.
        block = "unet.mid_block.attentions.0.transformer_blocks.0"
        layers = ["attn1.processor.to_q_lora", "attn2.processor.to_out_lora", "ff.net.2.lora"]
        assert {f"{block}.{layer}.up.weight" for layer in layers} < keys


def test_the_command_finds_the_least_rank_and_prints_the_error():
    diffusers.DDIMPipeline(tiny_unet(), diffusers.DDIMScheduler()).save_pretrained("base")
    generator = leftmod.wrap(leftmod.load_generator("base"), task="t", include="conv_out")
    leftmod.AdapterStore().save(learned(leftmod.unwrap(generator), "t", include="conv_out"), "t")
    result = json.loads(run("export", "--task", "t", "--out", "t.safetensors", "--json").stdout)
    assert result["rank"] == 4 and result["missed"] < 1e-3
    assert safetensors.torch.load_file("t.safetensors")["unet.conv_out.lora_B.weight"].ndim == 4
    assert "Pass a --task" in run("export", "--base", "base", "--out", "b.safetensors").stderr
