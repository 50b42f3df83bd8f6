//! The recorded benchmark lines.

use anyhow::Result;
use serde_json::Value;

/// The shapes that the geometric means are over.
pub const FINE_GRAINED: [&str; 5] = ["qwen3.5-35b", "qwen3-30b", "olmoe", "granite-1b", "fine-7b"];

/// What was timed, apart from the shape.
#[derive(Clone, Copy)]
pub struct Case {
    pub op: &'static str,
    pub tokens: u64,
    /// `None` is moeloom.
    pub peer: Option<&'static str>,
    /// "skewed", "portable", "f16", or "" for none of them.
    pub variant: &'static str,
}

impl Case {
    pub const fn new(op: &'static str, tokens: u64) -> Self {
        Self { op, tokens, peer: None, variant: "" }
    }

    pub const fn by(self, peer: &'static str) -> Self {
        Self { peer: Some(peer), ..self }
    }

    pub const fn with(self, variant: &'static str) -> Self {
        Self { variant, ..self }
    }
}

pub struct Results(Vec<Value>);

impl Results {
    pub fn parse(text: &str) -> Result<Self> {
        Ok(Self(text.lines().map(serde_json::from_str).collect::<Result<_, _>>()?))
    }

    fn lines(&self, case: Case) -> impl Iterator<Item = &Value> {
        self.0.iter().filter(move |line| {
            let flag = ["skewed", "portable"].into_iter().find(|flag| line[flag] == true);
            let variant = flag.unwrap_or(if line["dtype"] == "f16" { "f16" } else { "" });
            line["op"] == case.op
                && line["tokens"] == case.tokens
                && line["peer"].as_str() == case.peer
                && variant == case.variant
        })
    }

    /// The shapes that have a line for `case`, in the order of the file.
    pub fn shapes(&self, case: Case) -> Vec<&str> {
        self.lines(case).filter_map(|line| line["shape"].as_str()).collect()
    }

    pub fn field(&self, case: Case, shape: &str, field: &str) -> Option<f64> {
        self.lines(case).find(|line| line["shape"] == shape)?[field].as_f64()
    }

    pub fn micros(&self, case: Case, shape: &str) -> Option<f64> {
        self.field(case, shape, "us")
    }

    /// The time of the fastest of `peers`.
    pub fn fastest(&self, case: Case, peers: &[&'static str], shape: &str) -> Option<f64> {
        peers.iter().filter_map(|peer| self.micros(case.by(peer), shape)).min_by(f64::total_cmp)
    }

    /// How many times faster moeloom is than the fastest of `peers`.
    pub fn speedup(&self, case: Case, peers: &[&'static str], shape: &str) -> Option<f64> {
        Some(self.fastest(case, peers, shape)? / self.micros(case, shape)?)
    }

    /// The geometric mean of the speedup over [`FINE_GRAINED`].
    pub fn mean_speedup(&self, case: Case, peers: &[&'static str]) -> Option<f64> {
        let product: Option<f64> =
            FINE_GRAINED.iter().map(|shape| self.speedup(case, peers, shape)).product();
        Some(product?.powf(1.0 / FINE_GRAINED.len() as f64))
    }

    /// The time to move the case's bytes at the H100's best: 1.5 µs, then 3.1 TB/s.
    pub fn floor(&self, case: Case, shape: &str) -> Option<f64> {
        Some(1.5 + self.field(case, shape, "bytes")? / 3.1e6)
    }
}
