//! The sizes of a layer, by name or by number.

use std::{fmt, str::FromStr};

use moeloom_kernels::routing::check_limits;

/// The sizes of one mixture-of-experts layer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LayerShape {
    /// H: the width of a token.
    pub hidden: usize,
    /// I: the width of an expert.
    pub intermediate: usize,
    /// E.
    pub experts: usize,
    /// k: experts for each token.
    pub top_k: usize,
}

/// The layers of well-known models.
pub const NAMED_SHAPES: [(&str, LayerShape); 6] = [
    ("qwen3.5-35b", LayerShape::new([2048, 512, 256, 8])),
    ("qwen3-30b", LayerShape::new([2048, 768, 128, 8])),
    ("olmoe", LayerShape::new([2048, 1024, 64, 8])),
    ("granite-1b", LayerShape::new([1024, 512, 32, 8])),
    ("fine-7b", LayerShape::new([1536, 256, 128, 8])),
    ("mixtral", LayerShape::new([4096, 14336, 8, 2])),
];

impl LayerShape {
    /// From H, I, E and k.
    pub const fn new([hidden, intermediate, experts, top_k]: [usize; 4]) -> Self {
        Self { hidden, intermediate, experts, top_k }
    }

    /// The floating-point operations of a forward pass's expert products. Backward takes twice as many.
    pub fn forward_flops(&self, tokens: usize) -> f64 {
        6.0 * [tokens, self.top_k, self.hidden, self.intermediate]
            .map(|size| size as f64)
            .iter()
            .product::<f64>()
    }
}

impl FromStr for LayerShape {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if let Some(&(_, shape)) = NAMED_SHAPES.iter().find(|(name, _)| *name == text) {
            return Ok(shape);
        }
        let sizes: Option<Vec<usize>> =
            text.split(',').map(|size| size.trim().parse().ok().filter(|&size| size > 0)).collect();
        let shape =
            sizes.and_then(|sizes| sizes.try_into().ok()).map(Self::new).ok_or_else(|| {
                let names = NAMED_SHAPES.map(|(name, _)| name).join(", ");
                format!("expected four positive numbers H,I,E,K or one of {names}")
            })?;
        check_limits(shape.experts, shape.top_k).map_err(|error| error.to_string())?;
        if shape.top_k > shape.experts {
            return Err(format!(
                "a token cannot choose {} of {} experts",
                shape.top_k, shape.experts
            ));
        }
        Ok(shape)
    }
}

/// The shape's name if it has one, and otherwise `H,I,E,K`.
impl fmt::Display for LayerShape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { hidden, intermediate, experts, top_k } = self;
        match NAMED_SHAPES.iter().find(|(_, shape)| shape == self) {
            Some((name, _)) => f.pad(name),
            None => f.pad(&format!("{hidden},{intermediate},{experts},{top_k}")),
        }
    }
}
