"""A tiny text-to-image pipeline of each family, with random weights. Each draws 16 px."""

import string

import diffusers
import transformers

from leftmod.utils.seeding import seeded

FAMILIES = ["sd1", "sd2", "sdxl", "sd3"]
BLOCKS = {
    "block_out_channels": (8, 8),
    "down_block_types": ("DownBlock2D", "CrossAttnDownBlock2D"),
    "up_block_types": ("CrossAttnUpBlock2D", "UpBlock2D"),
    "layers_per_block": 1,
    "norm_num_groups": 4,
    "attention_head_dim": 2,
}


def text_parts(suffix="", projected=False):
    tokens = ["<|startoftext|>", "<|endoftext|>"]
    tokens += [letter + end for letter in string.ascii_lowercase for end in ("", "</w>")]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    sizes = {
        "hidden_size": 8,
        "intermediate_size": 8,
        "projection_dim": 8,
        "vocab_size": len(tokens),
    }
    marks = {"bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 1}
    config = transformers.CLIPTextConfig(
        num_attention_heads=2, num_hidden_layers=2, **sizes, **marks
    )
    kind = transformers.CLIPTextModelWithProjection if projected else transformers.CLIPTextModel
    tokenizer = transformers.CLIPTokenizer(vocabulary, [], model_max_length=77)
    return {f"text_encoder{suffix}": kind(config).eval(), f"tokenizer{suffix}": tokenizer}


@seeded(0)
def tiny_text_to_image(family="sd1"):
    vae = diffusers.AutoencoderKL(
        block_out_channels=(8, 8),
        down_block_types=("DownEncoderBlock2D",) * 2,
        up_block_types=("UpDecoderBlock2D",) * 2,
        norm_num_groups=4,
        scaling_factor=0.7,
        shift_factor=0.1 if family == "sd3" else None,
    )
    if family == "sd3":
        sizes = {"attention_head_dim": 4, "num_attention_heads": 2, "caption_projection_dim": 8}
        sizes |= {"joint_attention_dim": 16, "pooled_projection_dim": 16, "out_channels": 4}
        pipeline = diffusers.StableDiffusion3Pipeline(
            diffusers.SD3Transformer2DModel(8, 2, 4, num_layers=2, **sizes),
            diffusers.FlowMatchEulerDiscreteScheduler(shift=3),
            vae,
            **text_parts(projected=True) | text_parts("_2", projected=True),
            text_encoder_3=None,
            tokenizer_3=None,
        )
    elif family == "sdxl":
        added = {"addition_embed_type": "text_time", "addition_time_embed_dim": 4}
        added["projection_class_embeddings_input_dim"] = 6 * 4 + 8
        pipeline = diffusers.StableDiffusionXLPipeline(
            vae,
            **text_parts() | text_parts("_2", projected=True),
            unet=diffusers.UNet2DConditionModel(8, cross_attention_dim=16, **BLOCKS, **added),
            scheduler=diffusers.EulerAncestralDiscreteScheduler(steps_offset=1),
        )
    else:
        second, options = family == "sd2", {"steps_offset": 1, "clip_sample": False}
        pipeline = diffusers.StableDiffusionPipeline(
            vae,
            **text_parts(),
            unet=diffusers.UNet2DConditionModel(
                8, cross_attention_dim=8, use_linear_projection=second, **BLOCKS
            ),
            scheduler=diffusers.DDIMScheduler(prediction_type="v_prediction", **options)
            if second
            else diffusers.PNDMScheduler(steps_offset=1, skip_prk_steps=True),
            safety_checker=None,
            feature_extractor=None,
            requires_safety_checker=False,
        )
    pipeline.set_progress_bar_config(disable=True)
    return pipeline
