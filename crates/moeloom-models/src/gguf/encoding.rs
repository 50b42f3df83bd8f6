//! The types that GGUF stores tensors in.

use moeloom_ops::{DType, Quantization};

#[derive(Clone, Copy, Debug)]
pub(super) enum Encoding {
    Plain(DType),
    Blocks(Quantization),
}

/// The name of each type, by its id. A dash stands for one that was withdrawn.
const NAMES: &str = "F32 F16 Q4_0 Q4_1 - - Q5_0 Q5_1 Q8_0 Q8_1 Q2_K Q3_K Q4_K Q5_K Q6_K Q8_K \
    IQ2_XXS IQ2_XS IQ3_XXS IQ1_S IQ4_NL IQ3_S IQ2_S IQ4_XS I8 I16 I32 I64 F64 IQ1_M BF16 - - - \
    TQ1_0 TQ2_0 - - - MXFP4 NVFP4 Q1_0 Q2_0 F8_E4M3";

impl Encoding {
    pub(super) fn from_id(id: u32) -> Result<Self, String> {
        Ok(match id {
            0 => Self::Plain(DType::F32),
            1 => Self::Plain(DType::F16),
            8 => Self::Blocks(Quantization::Q8_0),
            12 => Self::Blocks(Quantization::Q4K),
            13 => Self::Blocks(Quantization::Q5K),
            14 => Self::Blocks(Quantization::Q6K),
            30 => Self::Plain(DType::BF16),
            _ => {
                let name = NAMES.split(' ').nth(id as usize).filter(|&name| name != "-");
                return Err(format!(
                    "its type is {}, expected F32, F16, BF16, Q8_0, Q4_K, Q5_K or Q6_K",
                    name.map_or_else(|| format!("number {id}"), String::from)
                ));
            }
        })
    }

    /// The bytes of a row of `width` values, saturating.
    pub(super) fn row_bytes(self, width: usize) -> moeloom_ops::Result<usize> {
        match self {
            Self::Plain(dtype) => Ok(width.saturating_mul(dtype.size())),
            Self::Blocks(format) => format.row_bytes(width),
        }
    }
}
