//! A GGUF file's tensors, under the names and in the shapes that transformers has for them.

use std::sync::Arc;

use moeloom_ops::{DType, QuantizedTensor, Tensor, Weights};

use super::{Gguf, config::head_width, encoding::Encoding};
use crate::{Error, Result, loader::Source};

type Bytes = Arc<dyn AsRef<[u8]> + Send + Sync>;

const OUTER_NAMES: [(&str, &str); 3] = [
    ("model.embed_tokens.weight", "token_embd.weight"),
    ("model.norm.weight", "output_norm.weight"),
    ("lm_head.weight", "output.weight"),
];

/// Names within a layer, without any `.weight`.
const LAYER_NAMES: [(&str, &str); 29] = [
    ("input_layernorm", "attn_norm"),
    ("post_attention_layernorm", "ffn_norm"),
    ("self_attn.q_proj", "attn_q"),
    ("self_attn.k_proj", "attn_k"),
    ("self_attn.v_proj", "attn_v"),
    ("self_attn.o_proj", "attn_output"),
    ("self_attn.q_norm", "attn_q_norm"),
    ("self_attn.k_norm", "attn_k_norm"),
    ("linear_attn.in_proj_qkv", "attn_qkv"),
    ("linear_attn.in_proj_z", "attn_gate"),
    ("linear_attn.in_proj_a", "ssm_alpha"),
    ("linear_attn.in_proj_b", "ssm_beta"),
    ("linear_attn.conv1d", "ssm_conv1d"),
    ("linear_attn.A_log", "ssm_a"),
    ("linear_attn.dt_bias", "ssm_dt"),
    ("linear_attn.norm", "ssm_norm"),
    ("linear_attn.out_proj", "ssm_out"),
    ("mlp.gate_proj", "ffn_gate"),
    ("mlp.up_proj", "ffn_up"),
    ("mlp.down_proj", "ffn_down"),
    ("mlp.gate", "ffn_gate_inp"),
    ("mlp.experts.gate_up_proj", "ffn_gate_up_exps"),
    ("mlp.experts.gate_proj", "ffn_gate_exps"),
    ("mlp.experts.up_proj", "ffn_up_exps"),
    ("mlp.experts.down_proj", "ffn_down_exps"),
    ("mlp.shared_expert.gate_proj", "ffn_gate_shexp"),
    ("mlp.shared_expert.up_proj", "ffn_up_shexp"),
    ("mlp.shared_expert.down_proj", "ffn_down_shexp"),
    ("mlp.shared_expert_gate", "ffn_gate_inp_shexp"),
];

/// Where a tensor is.
struct Place {
    name: String,
    /// If it is a run of rows in a matrix that the converter fused: its first row, and the rows in all.
    within: Option<[usize; 2]>,
    /// Whether the two halves of each head's rows were interleaved, to turn neighbouring channels.
    is_interleaved: bool,
}

impl Gguf {
    fn place(&self, name: &str) -> Option<Place> {
        if let Some(&(_, own)) = OUTER_NAMES.iter().find(|names| names.0 == name) {
            return Some(Place { name: own.into(), within: None, is_interleaved: false });
        }
        let (layer, inner) = name.strip_prefix("model.layers.")?.split_once('.')?;
        let inner = inner.strip_suffix(".weight").unwrap_or(inner);
        let &(_, part) = LAYER_NAMES.iter().find(|names| names.0 == inner)?;
        let full = |part: &str| match part {
            "ssm_a" => format!("blk.{layer}.ssm_a"),
            "ssm_dt" => format!("blk.{layer}.ssm_dt.bias"),
            "ffn_norm" if self.is_hybrid() => format!("blk.{layer}.post_attention_norm.weight"),
            _ => format!("blk.{layer}.{part}.weight"),
        };
        let fused = self.fused(part).filter(|(whole, _)| self.tensors.contains_key(&full(whole)));
        Some(Place {
            name: full(fused.map_or(part, |(whole, _)| whole)),
            within: fused.map(|(_, rows)| rows),
            is_interleaved: self.config["model_type"] == "granitemoe"
                && ["attn_q", "attn_k"].contains(&part),
        })
    }

    fn is_hybrid(&self) -> bool {
        self.config["model_type"].as_str().is_some_and(|name| name.starts_with("qwen3_5"))
    }

    /// The matrix that the converter may have fused `part` into, and the part's rows there.
    fn fused(&self, part: &str) -> Option<(&'static str, [usize; 2])> {
        let size = |key: &str| u32::try_from(self.config[key].as_u64()?).ok().map(u128::from);
        let (whole, parts): (_, &[(&str, u128)]) = match part {
            "attn_q" | "attn_k" | "attn_v" => {
                let (heads, width) = (size("num_attention_heads")?, head_width(&self.config)?);
                let keys = size("num_key_value_heads").unwrap_or(heads) * u128::from(width);
                let queries = heads * u128::from(width) * (1 + u128::from(self.is_hybrid()));
                ("attn_qkv", &[("attn_q", queries), ("attn_k", keys), ("attn_v", keys)])
            }
            "attn_qkv" | "attn_gate" => {
                let keys = size("linear_num_key_heads")? * size("linear_key_head_dim")?;
                let values = size("linear_num_value_heads")? * size("linear_value_head_dim")?;
                ("attn_qkv_gate", &[("attn_qkv", 2 * keys + values), ("attn_gate", values)])
            }
            "ssm_beta" | "ssm_alpha" => {
                let heads = size("linear_num_value_heads")?;
                ("ssm_beta_alpha", &[("ssm_beta", heads), ("ssm_alpha", heads)])
            }
            _ => return None,
        };
        let rows =
            |parts: &[(&str, u128)]| parts.iter().map(|part| part.1).sum::<u128>().try_into();
        let index = parts.iter().position(|known| known.0 == part)?;
        Some((whole, [rows(&parts[..index]).ok()?, rows(parts).ok()?]))
    }
}

impl Source for Gguf {
    fn contains(&mut self, name: &str) -> Result<bool> {
        Ok(self.place(name).is_some_and(|place| self.tensors.contains_key(&place.name)))
    }

    fn weights(&mut self, name: &str, shape: &[usize]) -> Result<Weights> {
        let missing = |name: &str| Error::MissingTensor {
            place: self.path().display().to_string(),
            name: name.into(),
        };
        let Place { name, within, is_interleaved } =
            self.place(name).ok_or_else(|| missing(name))?;
        let (file, info) = self.tensors.get(&name).ok_or_else(|| missing(&name))?;
        let (&width, outer) = shape.split_last().unwrap_or((&1, &[]));
        let implied = within.map_or_else(|| shape.to_vec(), |[_, rows]| vec![rows, width]);
        // The converter drops dimensions of 1.
        let squeezed =
            |shape: &[usize]| shape.iter().copied().filter(|&n| n != 1).collect::<Vec<_>>();
        if squeezed(&info.shape) != squeezed(&implied) {
            let problem =
                format!("has shape {:?}, but the metadata implies {implied:?}", info.shape);
            return Err(Error::Tensor { name, problem });
        }

        let row = info.encoding.row_bytes(width)?;
        let (mut owner, mut start): (Bytes, _) =
            (file.clone(), info.bytes.start + within.map_or(0, |[first, _]| first * row));
        if is_interleaved {
            let stored =
                Tensor::from_shared_bytes(owner, start, &[outer, &[row]].concat(), DType::U8)?;
            let head = head_width(&self.config).unwrap_or(0) as usize;
            (owner, start) = (Arc::new(separate_halves(&stored, head)?), 0);
        }
        Ok(match info.encoding {
            Encoding::Plain(dtype) => Tensor::from_shared_bytes(owner, start, shape, dtype)?.into(),
            Encoding::Blocks(format) => {
                let rows = if outer.is_empty() { &[1] } else { outer };
                let blocks =
                    Tensor::from_shared_bytes(owner, start, &[rows, &[row]].concat(), DType::U8)?;
                QuantizedTensor::from_blocks(format, blocks)?.into()
            }
        })
    }
}

/// In each head of `head` rows, the even rows and then the odd ones.
fn separate_halves(matrix: &Tensor, head: usize) -> moeloom_ops::Result<Vec<u8>> {
    let [rows, bytes] = matrix.dims("matrix")?;
    matrix.reshape(&[rows / head.max(1), head / 2, 2, bytes])?.transpose(1, 2)?.to_bytes()
}
