"""The official networks' numbers, from files laid out as the official ones."""

import pytest
import torch

import funit
from funit import official
from funit.losses import terms
from funit.recipes import Adversarial
from funit.settings import FunitSettings


@pytest.fixture
def opened(shared, reference, tmp_path):
    def open_case(name):
        case = shared / "reference/funit" / name / "manifest.json"
        gen, dis = (reference.load_state_dict(case, part) for part in ("gen", "dis"))
        torch.save({"gen": {}, "gen_test": gen}, tmp_path / "gen_00100000.pt")
        torch.save({"gen": {}, "gen_test": {}}, tmp_path / "gen_00095000.pt")
        torch.save({"dis": dis}, tmp_path / "dis_00100000.pt")
        networks = funit.load(tmp_path), funit.load_discriminator(tmp_path / "dis_00100000.pt")
        return case, reference.load_io(case), *networks

    return open_case


@torch.no_grad()
def test_inference(opened, reference):
    case, io, translator, discriminator = opened("animals-128")
    content, shots = io["content"], io["class_images"]
    verdict = discriminator(content, io["labels"])
    for name, actual in {
        "content_code": translator.content_encoder(content),
        "class_codes": translator.class_encoder(shots)[..., None, None],
        "class_code_1": translator.class_code(shots[:1])[..., None, None],
        "class_code_k": (code := translator.class_code(shots))[..., None, None],
        "adain_params_k": translator.decoder.mlp(code),
        "translation_1": translator(content, shots[:1]),
        "translation_k": translator(content, shots),
        "d_logits": verdict.logits,
        "d_features": verdict.features,
    }.items():
        reference.assert_matches(case, name, actual)


def test_losses_and_gradients(opened, reference):
    case, io, translator, discriminator = opened("training-small")
    content, shots, labels = io["content"], io["class_images"], io["class_labels"]
    batch = content, shots, io["content_labels"], labels
    ours, theirs = terms(translator, discriminator, *batch)
    penalty = theirs["penalty"] / len(shots) ** 2
    settings = FunitSettings(preset="paper", penalty_weight=10 / len(shots) ** 2)
    weighted = Adversarial(translator, discriminator, settings, batch).losses(
        *((images + 1) * 127.5 for images in batch[:2]), *batch[2:]
    )
    gen, dis = (sum(losses.values()) for losses in weighted)

    def norms(loss, network, part, key_of):
        """In the official order. We have no bias before a norm, where its gradient is zero."""
        parameters = dict(network.named_parameters())
        found = torch.autograd.grad(loss, parameters, retain_graph=True, materialize_grads=True)
        found = {key_of(name): gradient.norm() for name, gradient in found.items()}
        keys = [key for key in reference.load_state_dict(case, part) if "running_" not in key]
        return torch.stack([found.get(key, torch.tensor(0.0)) for key in keys])

    gen_norms = norms(
        gen, translator, "gen", lambda n: official.translator_key(n, translator.config)
    )
    dis_norms = norms(dis, discriminator, "dis", official.discriminator_key)
    translation = translator.translate(content, translator.class_encoder(shots))
    redrawn = translator.translate(content, translator.class_encoder(content))
    real, fake = discriminator(shots, labels).logits, discriminator(translation, labels).logits
    fooled = torch.cat([fake, discriminator(redrawn, io["content_labels"]).logits]) >= 0
    for name, actual in {
        "translation": translation,
        "dis.real_logits": real,
        "dis.fake_logits": fake,
        "dis.accuracy": torch.cat([real >= 0, fake < 0]).float().mean(),
        "dis.real": theirs["real"],
        "dis.fake": theirs["fake"],
        "dis.penalty": penalty,
        "dis.total": dis,
        "dis.grad_norms": dis_norms,
        "dis.grad_norm": dis_norms.norm(),
        "dis.penalty_grad_norms": norms(penalty, discriminator, "dis", official.discriminator_key),
        **{f"gen.{name}": term for name, term in ours.items()},
        "gen.accuracy": fooled.float().mean(),
        "gen.total": gen,
        "gen.grad_norms": gen_norms,
        "gen.grad_norm": gen_norms.norm(),
    }.items():
        reference.assert_matches(case, name, actual.detach())
