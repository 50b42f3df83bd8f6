import pytest
import torch
from support import assert_close
from transformers import AutoConfig, AutoModelForCausalLM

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
}


def load_both(kind, options, folder, device):
    config = AutoConfig.for_model(kind, **COMMON | options)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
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


@pytest.mark.parametrize(
    ("kind", "options", "feature"),
    [
        ("gpt_oss", dict(num_local_experts=4, head_dim=8), "biases"),
        ("mixtral", dict(num_local_experts=4, hidden_act="gelu"), "GELU"),
    ],
)
def test_other_experts_are_refused(kind, options, feature, tmp_path):
    ours, _ = load_both(kind, options, tmp_path, "cpu")
    with pytest.raises(NotImplementedError, match=feature):
        ours(torch.tensor([[3, 4]]))
