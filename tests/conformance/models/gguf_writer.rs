//! Writing GGUF files. The command's tests use this too.

use serde_json::{Value, json};

pub const F32_TYPE: u32 = 0;
pub const Q8_0_TYPE: u32 = 8;

pub struct GgufTensor {
    pub name: String,
    /// Outermost dimension first.
    pub shape: Vec<usize>,
    pub kind: u32,
    pub bytes: Vec<u8>,
}

pub struct GgufFile {
    pub metadata: Value,
    pub tensors: Vec<GgufTensor>,
}

fn count(count: usize) -> Vec<u8> {
    (count as u64).to_le_bytes().into()
}

fn string(text: &str) -> Vec<u8> {
    [count(text.len()), text.into()].concat()
}

/// A value's type and its bytes.
fn typed(value: &Value) -> (u32, Vec<u8>) {
    match value {
        Value::Bool(flag) => (7, vec![u8::from(*flag)]),
        Value::String(text) => (8, string(text)),
        Value::Array(items) => {
            let kind = items.first().map_or(8, |item| typed(item).0);
            let head = [kind.to_le_bytes().into(), count(items.len())];
            (9, head.into_iter().chain(items.iter().map(|item| typed(item).1)).flatten().collect())
        }
        _ if value.is_u64() => (4, (value.as_u64().unwrap() as u32).to_le_bytes().into()),
        _ => (6, (value.as_f64().unwrap() as f32).to_le_bytes().into()),
    }
}

impl GgufFile {
    /// Null metadata is left out.
    pub fn bytes(&self) -> Vec<u8> {
        let mut entries = self.metadata.as_object().unwrap().clone();
        entries.retain(|_, value| !value.is_null());
        let mut file =
            [b"GGUF\x03\0\0\0".into(), count(self.tensors.len()), count(entries.len())].concat();
        for (key, value) in &entries {
            let (kind, bytes) = typed(value);
            file.extend([string(key), kind.to_le_bytes().into(), bytes].concat());
        }
        let (mut data, pad) =
            (Vec::new(), |bytes: &mut Vec<u8>| bytes.resize(bytes.len().next_multiple_of(32), 0));
        for GgufTensor { name, shape, kind, bytes } in &self.tensors {
            pad(&mut data);
            file.extend([string(name), (shape.len() as u32).to_le_bytes().into()].concat());
            file.extend(shape.iter().rev().flat_map(|&extent| count(extent)));
            file.extend([kind.to_le_bytes().into(), count(data.len())].concat());
            data.extend(bytes);
        }
        pad(&mut file);
        [file, data].concat()
    }

    /// A granite model in Q8_0 that answers each token with the next in its vocabulary.
    pub fn counting_model() -> Self {
        let tokens =
            ["<u>", "a", "Ã", "©", "ab", "<e>", "b", "1", "Ġ", "ĠĠ", "<t>", "<", "u", "11"];
        let metadata = json!({
            "general.architecture": "granitemoe", "granitemoe.block_count": 1,
            "granitemoe.context_length": 16, "granitemoe.embedding_length": 32,
            "granitemoe.feed_forward_length": 64, "granitemoe.attention.head_count": 2,
            "granitemoe.expert_count": 4, "granitemoe.expert_used_count": 3,
            "granitemoe.rope.freq_base": 10.0, "granitemoe.residual_scale": 1e-3,
            "tokenizer.ggml.model": "gpt2", "tokenizer.ggml.pre": "refact",
            "tokenizer.ggml.tokens": tokens, "tokenizer.ggml.merges": ["a b", "Ġ Ġ", "1 1"],
            "tokenizer.ggml.token_type": [3, 1, 1, 1, 1, 3, 1, 1, 1, 1, 4, 1, 1, 1],
            "tokenizer.ggml.bos_token_id": 0, "tokenizer.ggml.eos_token_id": 5,
            "tokenizer.chat_template": "{{ bos_token }}{{ messages[0].content }}{{ eos_token }}a",
        });
        let tensor = |name: &str, shape: &[usize], kind, value: fn(usize) -> i8| {
            let values: Vec<i8> = (0..shape.iter().product()).map(value).collect();
            let bytes = if kind == F32_TYPE {
                values.iter().flat_map(|&value| (f32::from(value) / 256.0).to_le_bytes()).collect()
            } else {
                // Each block's scale is 1/256, in f16.
                let scaled = |block: &[i8]| [&[0, 0x1C], block].concat();
                values.chunks(32).flat_map(scaled).map(i8::cast_unsigned).collect()
            };
            GgufTensor { name: format!("{name}.weight"), shape: shape.into(), kind, bytes }
        };
        let noise = |index: usize| (index * index % 251 * (index % 13 + 1) % 127) as i8 - 63;
        let table = &[tokens.len(), 32];
        let mut tensors = vec![
            tensor("token_embd", table, Q8_0_TYPE, |at| 127 * i8::from(at / 32 == at % 32)),
            tensor("output", table, Q8_0_TYPE, |at| 127 * i8::from(at / 32 == at % 32 + 1)),
            tensor("blk.0.ffn_gate_inp", &[4, 32], F32_TYPE, noise),
            tensor("blk.0.ffn_gate_exps", &[4, 64, 32], Q8_0_TYPE, noise),
            tensor("blk.0.ffn_up_exps", &[4, 64, 32], Q8_0_TYPE, |at| (at * at % 101) as i8 - 50),
            tensor("blk.0.ffn_down_exps", &[4, 32, 64], Q8_0_TYPE, noise),
        ];
        for norm in ["output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"] {
            tensors.push(tensor(norm, &[32], F32_TYPE, |_| 127));
        }
        for part in ["q", "k", "v", "output"] {
            tensors.push(tensor(&format!("blk.0.attn_{part}"), &[32, 32], Q8_0_TYPE, noise));
        }
        Self { metadata, tensors }
    }
}
