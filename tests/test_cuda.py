import subprocess
import sys
from functools import partial

import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import funit
import leftmod
from funit.builtin import CONTENT
from leftmod.models.diffusion import Diffusion
from leftmod.settings import DEFAULT_STEPS
from tests.helpers import learned, tiny_generator, tiny_pipeline, tiny_swin, tiny_unet
from tests.test_any_generator import dcgan

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


def test_a_seed_gives_the_same_image_on_the_gpu():
    generator = leftmod.wrap(leftmod.load_generator("portraits"))
    expected = leftmod.generate(generator, range(8), dtype=torch.float32)
    for dtype in (torch.float32, torch.bfloat16):
        images = leftmod.generate(generator.cuda(), range(8), dtype=dtype)
        assert (images - expected).abs().mean() < 0.03


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_a_task_trained_on_the_gpu_loads_on_the_cpu(precision):
    leftmod.train("sketches", steps=120, precision=precision)
    generator = leftmod.load_generator("portraits")
    colour = leftmod.generate(generator, range(16)).std(1).mean()
    leftmod.AdapterStore("adapters").load(generator, "sketches")
    assert leftmod.generate(generator, range(16)).std(1).mean() < colour / 3


@pytest.mark.parametrize("build", [tiny_swin, tiny_pipeline, dcgan])
@pytest.mark.parametrize("recipe", ["fast", "paper"])
def test_every_backbone_trains_and_draws_on_the_gpu(build, recipe, shots, request):
    if recipe == "paper" and build is not tiny_pipeline:
        request.getfixturevalue("vgg")
    generator = leftmod.train("t", shots, build(), recipe=recipe, steps=5)
    expected = leftmod.generate(generator, range(4), dtype=torch.float32)
    images = leftmod.generate(generator.cuda(), range(4), dtype=torch.float32)
    assert (images - expected).abs().mean() < 0.03


@pytest.fixture
def replays(monkeypatch):
    seen, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda g: seen.append(replay(g)))
    return seen


@pytest.mark.parametrize(
    ("build", "recipe"),
    [(tiny_generator, name) for name in DEFAULT_STEPS]
    + [(build, name) for build in (tiny_swin, tiny_pipeline) for name in ("fast", "paper")],
)
def test_replayed_steps_are_those_that_python_takes(build, recipe, shots, replays, vgg):
    def losses(cuda_graphs):
        seen = []
        options = {"recipe": recipe, "steps": 20, "precision": "fp32", "checkpoint_every": 7}
        options |= {"learning_rate": 2e-4, "cuda_graphs": cuda_graphs, "overwrite": True}
        leftmod.train("t", shots, build(), callback=lambda now: seen.append(now.losses), **options)
        return seen

    expected = losses(cuda_graphs=False)
    assert not replays
    assert_close(losses(cuda_graphs=True), expected, rtol=0.02, atol=0.002)
    assert len(replays) >= 17


def test_a_replayed_run_resumes(shots, replays):
    def stop(progress):
        return 1 / (progress.step - 7)

    options = {"steps": 12, "precision": "fp32", "checkpoint_every": 4, "recipe": "styles"}
    whole = leftmod.train("whole", shots, tiny_generator(), **options)
    options["cuda_graphs"] = True
    with pytest.raises(ZeroDivisionError):
        leftmod.train("broken", shots, tiny_generator(), callback=stop, **options)
    resumed = leftmod.train("broken", shots, tiny_generator(), **options)
    assert len(replays) == 5 + 7
    assert_close(*map(leftmod.adapter_state_dict, (resumed, whole)), rtol=0, atol=0.005)


@pytest.mark.parametrize("paired", [False, True])
def test_a_replayed_translator_is_the_one_that_python_trains(classes, replays, paired):
    options = {"size": 16, "steps": 6, "precision": "fp32", "paired": paired, "workers": 0}
    options["preset"] = "small"
    content = torch.rand(4, 3, 16, 16, device="cuda")
    drawn = [
        funit.train(classes, str(each), cuda_graphs=each, **options)(content, content)
        for each in (False, True)
    ]
    assert len(replays) == 5
    assert (drawn[0] - drawn[1]).abs().mean() < 0.01


def test_idle_tasks_follow_the_model_to_the_gpu_and_a_picture_is_projected_there():
    store, trained = leftmod.AdapterStore(), tiny_generator()
    for task in "ba":
        store.save(learned(trained, task), task)
    served = store.load_all(tiny_generator()).cuda()
    picture = leftmod.generate(tiny_generator(), [123])[0]
    projection = leftmod.project(served, picture, steps=60, force=True)
    leftmod.set_adapter(served, "a")
    assert (projection.draw(served) - projection.draw(trained)).abs().mean() < 0.01


def test_tasks_are_scored_on_the_gpu(vgg):
    report = leftmod.lifelong(["sketches", "neon"], "out", steps=20, count=16)
    for row in report["methods"]["left"].values():
        assert abs(row["forgetting"]) < 1e-3 * row["final"]["frechet_distance"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_translation_on_the_gpu_is_that_of_the_cpu(dtype):
    expected, images = (
        torch.stack([*funit.translate(funit.load().to(device), CONTENT, "afro", dtype=precision)])
        for device, precision in (("cpu", torch.float32), ("cuda", dtype))
    )
    assert (images - expected).abs().mean() < 0.02


def test_funit_trains_under_torchrun_on_every_gpu(classes):
    """With one GPU too, the launcher starts an NCCL process group."""
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=gpu"]
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    job = ["-m", "funit", "train", f"--data={classes}", "--out=model", "--size=16", "--steps=200"]
    job.append("--preset=small")  # It downloads nothing.
    subprocess.run([*launcher, *loopback, *job], check=True, timeout=300)
    a, b = (leftmod.load_images(classes / name, 16) / 127.5 - 1 for name in "ab")
    assert (funit.load("model")(a, b) - b).abs().mean() < (a - b).abs().mean() / 2


def test_a_recomputation_in_the_devices_thread_keeps_its_task():
    model, z = learned(learned(tiny_generator(), "a"), "b").cuda(), torch.randn(2, 8).cuda()
    gradients = []
    for run in (model, partial(checkpoint, model, use_reentrant=False)):
        with leftmod.use_adapter(model, "a"):
            loss = run(z.requires_grad_()).square().mean()
        gradients += torch.autograd.grad(loss, z)
    assert_close(*gradients, rtol=1e-3, atol=1e-4)


def test_a_compiled_task_learns_as_a_plain_one_does(replays):
    images = leftmod.generate(leftmod.train("sketches", steps=120, compile=True), range(16))
    assert replays and images.std(1).mean() < 0.05


def test_the_spectral_sampler_draws_on_the_gpu_what_it_draws_on_the_cpu():
    model = Diffusion(tiny_unet(), pytest.importorskip("diffusers").DDPMScheduler())
    options = {"sampler": "spectral", "steps": 5, "dtype": torch.float32}
    expected = leftmod.generate(model, range(4), **options)
    assert (leftmod.generate(model.cuda(), range(4), **options) - expected).abs().mean() < 0.03
