"""Real model classes on the meta device. Each case lists what is not Muon's, and what is split."""

import pytest
import torch

from tests.routing.common import check

LM = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "pad_token_id": 0}
GQA = {**LM, "num_key_value_heads": 2}
SEQ2SEQ = {"encoder_layers": 1, "decoder_layers": 2}
GATE_UP = {"gate_up": 2}
TRANSFORMERS = [
    ("LlamaForCausalLM", GQA, "embed lm_head", {}),
    ("LlamaForCausalLM", {**GQA, "num_hidden_layers": 1, "vocab_size": 64}, "embed lm_head", {}),
    ("LlamaModel", GQA, "embed", {}),
    (
        "GPT2LMHeadModel",
        {**LM, "add_cross_attention": True},
        "wte wpe",
        {"ion.c_attn": 2, "c_attn": 3},
    ),
    ("BertForPreTraining", LM, "embeddings pooler cls", {}),
    ("T5ForConditionalGeneration", {"num_layers": 2}, "shared attention_bias", {}),
    ("ViTForImageClassification", LM, "embeddings classifier", {}),
    ("Dinov2Model", LM, "embeddings", {}),
    ("Phi3ForCausalLM", LM, "embed lm_head", {"qkv": 3, **GATE_UP}),
    ("Phi3ForCausalLM", GQA, "embed lm_head", GATE_UP),
    ("ModernBertModel", LM, "embeddings", {"Wqkv": 3, "Wi": 2}),
    ("GPTNeoXForCausalLM", LM, "embed|lm_head", {}),
    ("FalconForCausalLM", {**LM, "multi_query": False}, "embeddings", {}),
    ("BloomForCausalLM", LM, "embeddings", {}),
    ("CodeGenForCausalLM", LM, "wte lm_head", {}),
    ("MixtralForCausalLM", GQA, r"embed lm_head \.gate\.", GATE_UP),
    ("Qwen2MoeForCausalLM", GQA, r"embed lm_head gate\.", GATE_UP),
    ("GptOssForCausalLM", GQA, "embed lm_head router bias", {}),
    ("WhisperForConditionalGeneration", SEQ2SEQ, "embed conv1", {}),
    ("CLIPModel", {"text_config": LM, "vision_config": LM}, "embeddings _projection", {}),
]
FLUX = {"num_layers": 1, "num_single_layers": 2}
DIFFUSERS = [
    (
        "PixArtTransformer2DModel",
        {"num_layers": 2, "caption_channels": 4096},
        "pos_embed adaln caption table ^proj_out",
        {},
    ),
    ("SD3Transformer2DModel", {"num_layers": 2}, "embed norm ^proj_out", {}),
    ("FluxTransformer2DModel", FLUX, "embed norm ^proj_out", {}),
    ("WanTransformer3DModel", {"num_layers": 2}, "embed table ^proj_out", {}),
    ("CosmosTransformer3DModel", {"num_layers": 2}, "embed norm ^proj_out", {}),
    (
        "UNet2DConditionModel",
        {"layers_per_block": 1},
        "conv_in conv_out time_emb",
        {"net.0.proj": 2},
    ),
    (
        "AutoencoderKL",
        {"use_quant_conv": False, "use_post_quant_conv": False},
        "conv_in conv_out",
        {},
    ),
]
TIMM = [
    ("vit_tiny_patch16_224", "embed cls_token head", {"qkv": 3}),
    ("swin_tiny_patch4_window7_224", "patch_embed table head", {"qkv": 3}),
    ("convnext_atto", "stem head", {}),
    ("resnet18", "^conv1 ^fc", {}),
    ("efficientnet_b0", "conv_stem classifier", {}),
    ("mixer_s16_224", "stem head", {}),
    ("focalnet_tiny_srf", "stem head", {}),
]


def build_transformer(name, options):
    cls = getattr(pytest.importorskip("transformers"), name)
    with torch.device("meta"):
        return cls(cls.config_class(**options))


@pytest.mark.parametrize(("name", "options", "adamw", "splits"), TRANSFORMERS)
def test_transformers(name, options, adamw, splits):
    found = check(build_transformer(name, options), adamw, splits)
    for key, route in found.items():
        if route.use_muon:
            assert route.stacked == ("experts" in key)
            stored_in_out = name.startswith("GPT2") or (name.startswith("GptOss") and route.stacked)
            assert route.transposed == stored_in_out
            is_fused = any(word in key for word in ("qkv", "query_key_value", "gate_up"))
            assert ("left whole" in route.reason) == (is_fused and route.split == 1)


@pytest.mark.parametrize(("name", "options", "adamw", "splits"), DIFFUSERS)
def test_diffusers(name, options, adamw, splits):
    cls = getattr(pytest.importorskip("diffusers"), name)
    with torch.device("meta"):
        model = cls(**options)
    check(model, adamw, splits)


@pytest.mark.parametrize(("name", "adamw", "splits"), TIMM)
def test_timm(name, adamw, splits):
    timm = pytest.importorskip("timm")
    with torch.device("meta"):
        model = timm.create_model(name)
    check(model, adamw, splits)
