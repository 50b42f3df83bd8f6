from importlib import import_module
from types import SimpleNamespace

import pytest
import torch
from support import assert_close, in_fp8, plain_experts
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.integrations.finegrained_fp8 import ALL_FP8_EXPERTS_FUNCTIONS, FP8Experts
from transformers.integrations.moe import use_experts_implementation

import moeloom.transformers  # noqa: F401

COMMON = dict(
    vocab_size=64,
    hidden_size=32,
    intermediate_size=24,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    num_experts_per_tok=2,
    initializer_range=0.15,
    pad_token_id=0,
    bos_token_id=1,
    eos_token_id=2,
)
FINE = dict(num_experts=6, moe_intermediate_size=16, head_dim=8)
MODELS = {
    "mixtral": dict(num_local_experts=4),
    "granitemoe": dict(num_local_experts=4),
    "olmoe": dict(num_experts=6),
    "qwen3_moe": FINE,
    "qwen3_5_moe_text": FINE
    | dict(
        shared_expert_intermediate_size=16,
        layer_types=["linear_attention", "full_attention"],
        linear_num_key_heads=2,
        linear_num_value_heads=4,
        linear_key_head_dim=8,
        linear_value_head_dim=8,
    ),
    "deepseek_v3": dict(
        n_routed_experts=8,
        n_group=2,
        topk_group=1,
        moe_intermediate_size=16,
        first_k_dense_replace=0,
        num_key_value_heads=4,
        q_lora_rank=16,
        kv_lora_rank=16,
        qk_rope_head_dim=4,
        qk_nope_head_dim=8,
        v_head_dim=8,
    ),
    "gpt_oss": dict(num_local_experts=4, head_dim=8),
    "gemma4_text": FINE
    | dict(
        enable_moe_block=True,
        top_k_experts=2,
        global_head_dim=8,
        hidden_size_per_layer_input=0,
    ),
    "nemotron_h": dict(
        layers_block_type=["moe", "full_attention", "moe"],
        num_hidden_layers=3,
        n_routed_experts=6,
        moe_intermediate_size=16,
        moe_shared_expert_intermediate_size=16,
        head_dim=8,
    ),
}


def load_both(kind, options, folder, device):
    config = AutoConfig.for_model(kind, **COMMON | options)
    model = AutoModelForCausalLM.from_config(config)
    for name, parameter in model.named_parameters():
        # Biases start at 0. These are large enough to reach gpt-oss's clamp.
        if name.endswith("proj_bias"):
            torch.nn.init.normal_(parameter, std=5 if "gate_up" in name else 1)
    model.save_pretrained(folder)
    return [
        AutoModelForCausalLM.from_pretrained(folder, experts_implementation=name).to(device)
        for name in ("moeloom", "eager")
    ]


@pytest.mark.parametrize("kind", MODELS)
def test_logits_and_gradients_match_eager(kind, device, tmp_path):
    ours, eager = models = load_both(kind, MODELS[kind], tmp_path, device)
    ids = torch.randint(3, 64, (2, 11), device=device)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        results = [model(ids, labels=ids) for model in models]
    assert sum(event.name == "moeloom::experts_training" for event in profile.events()) >= 2
    assert_close(results[0].logits, results[1].logits)
    for result in results:
        result.loss.backward()
    # Both sides are f32 here, and the error of each grows through the layers.
    for actual, expected in zip(ours.parameters(), eager.parameters(), strict=True):
        assert_close(actual.grad, expected.grad, 1e-4)


def experts_module(model, name, **options):
    """A model's experts alone, with weights that reach past any clamp."""
    sizes = dict(hidden_size=32, intermediate_size=24, moe_intermediate_size=24)
    counts = dict(num_local_experts=4, num_experts=4, n_routed_experts=4)
    others = dict(hidden_act="silu", swiglu_alpha=1.3, swiglu_limit=2.0, moe_latent_size=None)
    config = SimpleNamespace(_experts_implementation="moeloom", **sizes | counts | others | options)
    module = getattr(import_module(f"transformers.models.{model}.modeling_{model}"), name)(config)
    for parameter in module.parameters():
        torch.nn.init.normal_(parameter)
    return module


def routed_tokens(width=32):
    return torch.randn(9, width).requires_grad_(), torch.randint(4, (9, 2)), torch.rand(9, 2)


GELUS = "gelu", "gelu_pytorch_tanh", "gelu_new", "gelu_fast", "gelu_accurate"


@pytest.mark.parametrize(
    ("model", "name", "options"),
    [
        ("gpt_oss", "GptOssExperts", {}),
        ("openai_privacy_filter", "OpenAIPrivacyFilterExperts", {}),
        ("minimax_m3_vl", "MiniMaxM3VLExperts", {}),
        ("lfm2_moe", "Lfm2MoeExperts", {}),
        ("nemotron_h", "NemotronHExperts", dict(mlp_hidden_act="relu2")),
        *(("mixtral", "MixtralExperts", dict(hidden_act=name)) for name in ("swish", *GELUS)),
    ],
)
def test_each_kind_of_experts_matches_eager_and_compiles(model, name, options):
    torch.manual_seed(0)
    torch.compiler.reset()
    module, routed, grad = (
        experts_module(model, name, **options),
        routed_tokens(),
        torch.randn(9, 32),
    )

    def step(function):
        output = function(*routed)
        return output, *torch.autograd.grad(output, [routed[0], *module.parameters()], grad)

    results = step(module), step(torch.compile(module, fullgraph=True, backend="aot_eager"))
    module.config._experts_implementation = "eager"
    for ours, compiled, eager in zip(*results, step(module), strict=True):
        assert_close(ours, eager)
        assert torch.equal(ours, compiled)


@pytest.mark.parametrize(
    ("model", "name", "options", "feature"),
    [
        ("deepseek_v4", "DeepseekV4Experts", {}, "gating function"),
        ("hy_v4", "HYV4Experts", {}, "gating function"),
        ("mixtral", "MixtralExperts", dict(hidden_act="relu2"), "ReLUSquared"),
        ("mixtral", "MixtralExperts", dict(hidden_act="quick_gelu"), "QuickGELU"),
        ("nemotron_h", "NemotronHExperts", dict(mlp_hidden_act="silu"), "no gate"),
    ],
)
def test_other_experts_are_refused(model, name, options, feature):
    with pytest.raises(NotImplementedError, match=feature):
        experts_module(model, name, **options)(*routed_tokens())


@pytest.mark.parametrize(
    ("attribute", "value"), [("_apply_gate", torch.tanh), ("is_concatenated", False)]
)
def test_patched_experts_are_refused(attribute, value):
    module = experts_module("mixtral", "MixtralExperts")
    setattr(module, attribute, value)
    with pytest.raises(NotImplementedError, match="gating function"):
        module(*routed_tokens())


def test_fp8_experts_are_read_in_place():
    class Experts(FP8Experts):
        pass

    torch.manual_seed(0)
    config = AutoConfig.for_model("mixtral", hidden_size=256, intermediate_size=128)
    config._experts_implementation = "moeloom"
    use_experts_implementation(Experts, experts_interface=ALL_FP8_EXPERTS_FUNCTIONS)
    module, exact = Experts(config, block_size=(128, 128)), []
    for name in ("gate_up_proj", "down_proj"):
        weights, scales = getattr(module, name), getattr(module, f"{name}_scale_inv")
        weights.data, scales.data, dequantised = in_fp8(torch.randn(weights.shape) / 16)
        exact.append(dequantised)
    routed = hidden, ids, weights = routed_tokens(256)
    outputs = module(*routed), plain_experts(hidden.double(), ids, weights.double(), *exact)
    assert_close(*outputs)
    assert_close(*(torch.autograd.grad(output.sum(), hidden)[0] for output in outputs))
    module.block_size = (64, 64)
    with pytest.raises(NotImplementedError, match="FP8 blocks"):
        module(*routed)
