import copy
import json
from pathlib import Path
from types import SimpleNamespace

import diffusers
import pytest
import safetensors.torch
import torch

import leftmod
from leftmod.formats.pipelines import from_pipeline
from leftmod.models.diffusion import Diffusion
from leftmod.recipes.diffusion import Denoising, FewShotDenoising
from leftmod.settings import TrainSettings
from tests.helpers import assert_same, tiny_pipeline, tiny_unet, trainable
from tests.toy import interrupted_at


def from_diffusers(pipeline, seeds, steps):
    pipeline.set_progress_bar_config(disable=True)
    generators = [torch.Generator().manual_seed(seed) for seed in seeds]
    images = pipeline(len(seeds), generators, num_inference_steps=steps, output_type="np").images
    return torch.from_numpy(images).permute(0, 3, 1, 2) * 2 - 1


def ours(generator, seeds=(3, 4), **options):
    return leftmod.generate(generator, seeds, steps=4, dtype=torch.float32, **options)


def edit(path, **changes):
    entries = json.loads(Path(path).read_text()) | changes
    Path(path).write_text(json.dumps({k: v for k, v in entries.items() if v is not ...}))


@pytest.mark.parametrize("autoencoder", ["VQModel", "AutoencoderKL"])
@pytest.mark.parametrize("scheduler", ["DDIM", "PNDM", "EulerDiscrete", "DPMSolverMultistep"])
def test_with_no_adapter_an_ldm_samples_as_its_pipeline_does(autoencoder, scheduler):
    pipeline = tiny_pipeline(autoencoder, scheduler)
    pipeline.save_pretrained("ldm", safe_serialization=scheduler != "DDIM")
    generator, expected = leftmod.load_generator("ldm"), from_diffusers(pipeline, [3, 4], 4)
    assert (generator.resolution, generator.training) == (16, False)
    torch.testing.assert_close(ours(generator), expected, atol=1e-4, rtol=0)
    torch.testing.assert_close(ours(generator, [4]), expected[1:], atol=2e-3, rtol=0)


def test_a_ddpm_is_sampled_by_ddim():
    diffusers.DDPMPipeline(tiny_unet(), diffusers.DDPMScheduler()).save_pretrained("ddpm")
    expected = from_diffusers(diffusers.DDIMPipeline.from_pretrained("ddpm"), [3, 4], 4)
    torch.testing.assert_close(ours(leftmod.load_generator("ddpm")), expected, atol=1e-4, rtol=0)


def test_a_vq_model_that_names_no_scale_is_unscaled():
    tiny_pipeline("VQModel").save_pretrained("ldm")
    edit("ldm/vqvae/config.json", scaling_factor=...)
    assert leftmod.load_generator("ldm").autoencoder.config.scaling_factor == 1


@pytest.mark.parametrize("focused", [False, True])
@pytest.mark.parametrize("prediction", ["epsilon", "v_prediction", "sample"])
def test_the_objective_is_the_one_that_the_scheduler_names(prediction, focused):
    scheduler, clean = diffusers.DDPMScheduler(prediction_type=prediction), torch.randn(64, 3, 4, 4)

    def oracle(kind):
        def unet(noisy, times):
            signal = scheduler.add_noise(clean, 0 * clean, times)
            noise = (noisy - signal) / scheduler.add_noise(0 * clean, clean**0, times)
            velocity = scheduler.get_velocity(clean, noise, times)
            answer = {"epsilon": noise, "v_prediction": velocity, "sample": clean}[kind]
            return answer

        return SimpleNamespace(predict=unet)

    loss = Denoising(Diffusion(tiny_unet(), scheduler), focused)
    for kind in ("epsilon", "v_prediction", "sample"):
        assert (loss(oracle(kind), clean)["denoising"] < 1e-6) == (kind == prediction)


@pytest.mark.parametrize("recipe", ["fast", "paper"])
def test_only_the_unet_learns_the_shots_are_encoded_once_and_a_run_resumes(
    shots, recipe, monkeypatch
):
    tiny_pipeline().save_pretrained("ldm")
    counts, encode = [], Diffusion.encode
    monkeypatch.setattr(Diffusion, "encode", lambda s, x: counts.append(len(x)) or encode(s, x))
    options = {"recipe": recipe, "steps": 6, "checkpoint_every": 3}
    generator = leftmod.train("t", shots, "ldm", store="whole", **options)
    assert sum(counts) == 20
    assert trainable(generator) == trainable(generator.unet) != []

    with interrupted_at(4):
        leftmod.train("t", shots, "ldm", **options)
    assert_same(ours(leftmod.train("t", shots, "ldm", **options)), ours(generator))

    pipeline = diffusers.LDMPipeline.from_pretrained("ldm")
    before = from_diffusers(pipeline, [3, 4], 4)
    leftmod.load_adapter(pipeline.unet, "adapters/t")
    after = from_diffusers(pipeline, [3, 4], 4)
    torch.testing.assert_close(after, ours(generator), atol=1e-4, rtol=0)
    assert not torch.allclose(after, before, atol=1e-2)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_stable_diffusion_unet_wraps_learns_and_reloads(dtype):
    def build():
        torch.manual_seed(0)
        return diffusers.UNet2DConditionModel(
            block_out_channels=(8, 16),
            down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
            up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
            layers_per_block=1,
            cross_attention_dim=8,
            attention_head_dim=2,
            norm_num_groups=4,
        ).to(dtype)

    unet = build()
    inputs = torch.randn(2, 4, 8, 8, dtype=dtype), 500, torch.randn(2, 5, 8, dtype=dtype)
    before = unet(*inputs).sample
    assert_same(leftmod.wrap(unet)(*inputs).sample, before)
    assert unet.dtype == dtype
    unet(*inputs).sample.square().mean().backward()
    torch.optim.Adam(trainable(unet), 0.02).step()
    after = unet(*inputs).sample
    assert not torch.equal(after, before)
    leftmod.save_adapter(unet, "adapter")
    assert_same(leftmod.load_adapter(build(), "adapter")(*inputs).sample, after)


def test_what_cannot_be_a_base_is_refused_by_name():
    def broken(name):
        tiny_pipeline().save_pretrained(name)
        return name

    edit(f"{broken('text')}/model_index.json", unet=["diffusers", "UNet2DConditionModel"])
    edit(f"{broken('code')}/model_index.json", scheduler=["mine", "MyScheduler"])
    Path("code/scheduler/mine.py").write_text("import os; os.mkdir('ran')")
    weights = Path(broken("short"), "unet", "diffusion_pytorch_model.safetensors")
    state = safetensors.torch.load(weights.read_bytes())
    safetensors.torch.save_file({k: v for k, v in state.items() if k != "conv_in.bias"}, weights)
    for source, message in {
        "text": r"wrap\(pipeline\)",
        "code": "MyScheduler",
        "short": r"conv_in\.bias",
    }.items():
        with pytest.raises(ValueError, match=message):
            leftmod.load_generator(source)
    assert not Path("ran").exists()


def test_options_that_do_not_suit_the_base_are_refused(generator, shots):
    tiny_pipeline().save_pretrained("ldm")
    with pytest.raises(ValueError, match="takes no truncation"):
        ours(leftmod.load_generator("ldm"), truncation=0.7)
    with pytest.raises(ValueError, match="takes no steps"):
        ours(generator)
    with pytest.raises(ValueError, match="no discriminator"):
        leftmod.train("t", shots, "ldm", discriminator="portraits")
    with pytest.raises(ValueError, match="Leave --keep-shapes out"):
        leftmod.train("t", shots, "ldm", keep_shapes=True)


def test_the_published_ddpm_opens_by_its_repo_id(download):
    generator = download(lambda: leftmod.load_generator("google/ddpm-cifar10-32"))
    factors = leftmod.adapter_state_dict(leftmod.wrap(generator))
    assert sum(key.endswith(".m_in") for key in factors) == 113
    config = json.loads((leftmod.save_adapter(generator, "a") / "adapter_config.json").read_text())
    assert config["base"] == "google/ddpm-cifar10-32"


def test_a_pipeline_in_memory_gains_the_task(shots):
    pipeline = tiny_pipeline()
    generator = leftmod.train("t", shots, pipeline, steps=2)
    assert leftmod.list_adapters(pipeline.unet) == ["t"]
    torch.testing.assert_close(
        from_diffusers(pipeline, [3, 4], 4), ours(generator), atol=1e-4, rtol=0
    )


@pytest.mark.parametrize(("bias", "flip", "count"), [(0, None, 20), (9, None, 10), (9, True, 20)])
def test_shots_are_mirrored_unless_the_base_faces_one_way(bias, flip, count, monkeypatch):
    shots = torch.zeros(10, 3, 16, 16, dtype=torch.uint8)
    shots[..., :8] = 255
    monkeypatch.setattr(
        Denoising, "forward", lambda *call: {"denoising": 1 + bias * call[2][..., -1].relu().mean()}
    )
    model = leftmod.wrap(Diffusion(tiny_unet(), diffusers.DDPMScheduler()))
    assert len(FewShotDenoising(model, shots, TrainSettings(flip=flip)).data) == count


def test_a_wide_unet_trains_with_gradient_checkpointing():
    shape = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"]}
    unet = diffusers.UNet2DModel(16, block_out_channels=[96], layers_per_block=1, **shape)
    gradients = []
    for _ in range(2):
        model = leftmod.wrap(Diffusion(copy.deepcopy(unet), diffusers.DDIMScheduler()))
        model.predict(torch.ones(4, 3, 16, 16), torch.tensor(5)).square().mean().backward()
        gradients.append(model.unet.conv_in.weight_left.active[0].m_out.grad)
        unet.enable_gradient_checkpointing()
    torch.testing.assert_close(*gradients, rtol=1e-2, atol=1e-5)


def test_a_pipeline_in_memory_has_the_latent_scale_of_its_folder():
    tiny_pipeline("VQModel").save_pretrained("ldm")
    config = json.loads((path := Path("ldm/vqvae/config.json")).read_text())
    del config["scaling_factor"]
    path.write_text(json.dumps(config))
    pipeline = diffusers.DiffusionPipeline.from_pretrained("ldm")
    models = from_pipeline(pipeline), leftmod.load_generator("ldm")
    assert [model.autoencoder.config.scaling_factor for model in models] == [1, 1]
    assert pipeline.vqvae.config.scaling_factor != 1


def test_a_pixel_unet_of_four_channels_is_refused(shots):
    unet = diffusers.UNet2DModel.from_config(tiny_unet().config, in_channels=4, out_channels=4)
    with pytest.raises(ValueError, match="draws 4 channels"):
        leftmod.train("t", shots, diffusers.DDPMPipeline(unet, diffusers.DDPMScheduler()))


@pytest.mark.parametrize("prediction", ["epsilon", "v_prediction", "sample"])
@pytest.mark.parametrize("shape", [(3, 8, 8), (1, 8, 12)])
def test_the_spectral_sampler_converges_on_pictures_that_are_unlike_photos(prediction, shape):
    """For white noise around a mean, the best denoiser and the flow's end have closed forms."""
    scheduler, mean, variance = diffusers.DDPMScheduler(prediction_type=prediction), 0.4, 0.04
    model, z = Diffusion(tiny_unet(), scheduler), torch.randn(4, *shape)

    def oracle(noisy, time):
        signal, noise = (
            scheduler.alphas_cumprod[time].sqrt(),
            (1 - scheduler.alphas_cumprod[time]).sqrt(),
        )
        clean = mean + signal * variance / (signal**2 * variance + noise**2) * (
            noisy - signal * mean
        )
        added = (noisy - signal * clean) / noise
        velocity = signal * added - noise * clean
        return {"epsilon": added, "v_prediction": velocity, "sample": clean}[prediction]

    model.predict, model.latent_shape = oracle, shape
    with torch.autocast("cpu"):
        drawn = [model(z, steps, sampler="spectral") for steps in (1, 8, 50, 1000)]
    errors = [(each - mean - variance**0.5 * z).square().mean().sqrt() for each in drawn]
    assert (torch.stack(errors) < torch.tensor([0.3, 0.04, 0.004, 0.004])).all()


def test_the_spectral_sampler_is_chosen_by_name_and_only_for_pixels():
    diffusers.DDPMPipeline(tiny_unet(), diffusers.DDPMScheduler()).save_pretrained("ddpm")
    model = leftmod.load_generator("ddpm")
    images = ours(model, sampler="spectral")
    assert (images - ours(model)).abs().mean() > 0.01
    torch.testing.assert_close(ours(model, [4], sampler="spectral"), images[1:], atol=1e-3, rtol=0)
    with pytest.raises(ValueError, match="Choose base or spectral"):
        ours(model, sampler="ddim")
    with pytest.raises(ValueError, match="draws pixels"):
        ours(from_pipeline(tiny_pipeline()), sampler="spectral")


def test_an_unknown_prediction_is_neither_trained_nor_sampled_as_noise():
    scheduler = diffusers.DPMSolverMultistepScheduler(prediction_type="flow_prediction")
    model = Diffusion(tiny_unet(), scheduler)
    with pytest.raises(ValueError, match="prediction_type is 'flow_prediction'"):
        ours(model, sampler="spectral")
    with pytest.raises(ValueError, match="prediction_type is 'flow_prediction'"):
        Denoising(model, focused=False)
