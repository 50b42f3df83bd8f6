//! The formats of quantised weights.

use std::{fmt, str::FromStr};

use crate::{Error, Result};

/// The side of the square of FP8 weights that shares one scale.
pub const FP8_SCALE_BLOCK: usize = 128;

/// How weights are stored. The integer formats are GGUF's, byte for byte.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Quantization {
    /// One e4m3 byte for each weight, times an f32 scale for each 128×128 block.
    Fp8,
    /// Blocks of 32 signed bytes with an f16 scale.
    Q8_0,
    /// Blocks of 256 4-bit values, with a scale and a minimum for every 32.
    Q4K,
    /// Blocks of 256 5-bit values, with a scale and a minimum for every 32.
    Q5K,
    /// Blocks of 256 6-bit values, with a scale for every 16.
    Q6K,
}

impl Quantization {
    /// Every format.
    pub const ALL: [Self; 5] = [Self::Fp8, Self::Q8_0, Self::Q4K, Self::Q5K, Self::Q6K];

    /// The weights in one stored block. A row is a whole number of blocks.
    #[inline]
    pub const fn block_elements(self) -> usize {
        match self {
            Self::Fp8 => 1,
            Self::Q8_0 => 32,
            Self::Q4K | Self::Q5K | Self::Q6K => 256,
        }
    }

    /// The size of one stored block.
    #[inline]
    pub const fn block_bytes(self) -> usize {
        match self {
            Self::Fp8 => 1,
            Self::Q8_0 => 34,
            Self::Q4K => 144,
            Self::Q5K => 176,
            Self::Q6K => 210,
        }
    }

    /// The bytes of a row of `width` weights. It is an error if they are not whole blocks.
    pub fn row_bytes(self, width: usize) -> Result<usize> {
        let block = self.block_elements();
        if !width.is_multiple_of(block) {
            let expected = format!("a multiple of {block}, the weights in a {self} block");
            return Err(Error::invalid("width", expected, width));
        }
        Ok((width / block).saturating_mul(self.block_bytes()))
    }

    /// The usual name, such as `Q4_K`. Parsing accepts it in any case.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Fp8 => "FP8",
            Self::Q8_0 => "Q8_0",
            Self::Q4K => "Q4_K",
            Self::Q5K => "Q5_K",
            Self::Q6K => "Q6_K",
        }
    }
}

impl fmt::Display for Quantization {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for Quantization {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let found = Self::ALL.into_iter().find(|format| format.name().eq_ignore_ascii_case(name));
        let names = || format!("one of {}", Self::ALL.map(Self::name).join(", "));
        found.ok_or_else(|| Error::invalid("format", names(), name))
    }
}
