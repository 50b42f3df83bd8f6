//! Argmax, the exact reductions, and the small operators of Qwen's hybrid layers.
//!
//! The default sizes are those of Qwen3.5-35B-A3B and of the peers' benchmarks.

use std::str::FromStr;

use anyhow::Result;
use moeloom_ops::{self as ops, DType, DeltaControls, RopeOptions, RoutingOptions, Tensor};

use super::{
    Operator,
    harness::{Bench, Step},
};

const EPS: f32 = 1e-6;

pub(super) const OPERATORS: &[Operator] = &[
    ("argmax", |bench| time(bench, &["151936"], &[1, 16, 128], argmax)),
    ("argmax-pair", |bench| time(bench, &["151936"], &[1, 16, 128], argmax_pair)),
    ("rms-norm", |bench| time(bench, &["5120"], &[1, 129, 16384], rms_norm)),
    ("add-rms-norm", |bench| time(bench, &["2048"], PROMPT, add_rms_norm)),
    ("matvec", |bench| time(bench, &["384,5120", "256,4096", "8192,2048"], &[1], matvec)),
    ("conv", |bench| {
        time(bench, &["8192,4"], PROMPT, |data, tokens, sizes| conv(data, [tokens, 1], sizes))
    }),
    ("conv-step", |bench| {
        time(bench, &["8192,4"], &[1, 64], |data, tokens, sizes| conv(data, [tokens; 2], sizes))
    }),
    ("delta-controls", |bench| time(bench, &["32"], PROMPT, delta_controls)),
    ("rms-norm-gated", |bench| time(bench, &["32,128"], PROMPT, rms_norm_gated)),
    ("head-rms-norm", |bench| time(bench, &["16,256"], PROMPT, head_rms_norm)),
    ("softmax-topk", |bench| time(bench, &["256,8"], PROMPT, softmax_topk)),
    ("sigmoid-gate", |bench| time(bench, &["2048"], PROMPT, sigmoid_gate)),
    ("sigmoid-gate-elements", |bench| time(bench, &["4096"], PROMPT, sigmoid_gate_elements)),
    ("split-q-gate", |bench| time(bench, &["16,256"], PROMPT, split_q_gate)),
    ("rope", |bench| time(bench, &["16,256,64"], PROMPT, rope)),
];

/// A decoding step and a long prompt.
const PROMPT: &[usize] = &[1, 8192];

type Run = Box<dyn Fn() -> ops::Result<()>>;

/// Makes one case's tensors, and counts the bytes that a call must move.
struct Data<'a> {
    bench: &'a mut Bench,
    bytes: usize,
}

impl Data<'_> {
    fn input(&mut self, shape: &[usize]) -> Result<Tensor> {
        let tensor = self.bench.random.normal(shape, self.bench.dtype, 1.0)?;
        self.bytes += tensor.bytes();
        Ok(tensor)
    }

    fn output(&mut self, shape: &[usize]) -> Result<Tensor> {
        self.zeros(shape, self.bench.dtype)
    }

    fn zeros(&mut self, shape: &[usize], dtype: DType) -> Result<Tensor> {
        let tensor = Tensor::zeros(shape, dtype, &self.bench.device)?;
        self.bytes += tensor.bytes();
        Ok(tensor)
    }
}

/// N sizes, separated by commas.
struct Sizes<const N: usize>([usize; N]);

impl<const N: usize> FromStr for Sizes<N> {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let size = |size: &str| size.trim().parse::<u32>().ok().map(|size| size as usize);
        let sizes: Option<Vec<usize>> = text.split(',').map(size).collect();
        sizes
            .and_then(|sizes| sizes.try_into().ok())
            .map(Self)
            .ok_or_else(|| format!("expected {N} number(s)"))
    }
}

fn time<const N: usize>(
    bench: &mut Bench,
    shapes: &[&str],
    tokens: &[usize],
    make: fn(&mut Data<'_>, usize, [usize; N]) -> Result<Run>,
) -> Result<()> {
    for Sizes(sizes) in bench.shapes::<Sizes<N>>(shapes)? {
        for tokens in bench.tokens(tokens) {
            let mut data = Data { bench, bytes: 0 };
            let mut runs = vec![make(&mut data, tokens, sizes)?];
            let bytes = data.bytes;
            while runs.len() < data.bench.copies(bytes) {
                runs.push(make(&mut data, tokens, sizes)?);
            }
            let shape = sizes.map(|size| size.to_string()).join(",");
            bench.time(Step { shape, tokens, bytes, ..Step::default() }, runs.len(), |copy| {
                runs[copy]()
            })?;
        }
    }
    Ok(())
}

fn argmax(data: &mut Data<'_>, rows: usize, [width]: [usize; 1]) -> Result<Run> {
    let (logits, output) = (data.input(&[rows, width])?, data.zeros(&[rows], DType::I64)?);
    Ok(Box::new(move || ops::argmax_into(&logits, &output)))
}

fn argmax_pair(data: &mut Data<'_>, rows: usize, [width]: [usize; 1]) -> Result<Run> {
    let (logits, output) = (data.input(&[rows, width])?, data.zeros(&[rows, 2], DType::F32)?);
    Ok(Box::new(move || ops::argmax_pair_into(&logits, &output)))
}

fn rms_norm(data: &mut Data<'_>, rows: usize, [width]: [usize; 1]) -> Result<Run> {
    let (x, weight, output) =
        (data.input(&[rows, width])?, data.input(&[width])?, data.output(&[rows, width])?);
    Ok(Box::new(move || ops::rms_norm_into(&x, &weight, EPS, &output)))
}

fn add_rms_norm(data: &mut Data<'_>, rows: usize, [width]: [usize; 1]) -> Result<Run> {
    let (x, residual) = (data.input(&[rows, width])?, data.input(&[rows, width])?);
    let (weight, output) = (data.input(&[width])?, data.output(x.shape())?);
    data.bytes += residual.bytes();
    Ok(Box::new(move || ops::add_rms_norm_into(&x, &residual, &weight, EPS, &output)))
}

fn matvec(data: &mut Data<'_>, tokens: usize, [rows, width]: [usize; 2]) -> Result<Run> {
    anyhow::ensure!(tokens == 1, "matvec takes 1 token, and --tokens has {tokens}");
    let (weights, x, output) =
        (data.input(&[rows, width])?, data.input(&[width])?, data.output(&[rows])?);
    Ok(Box::new(move || ops::matvec_into(&weights, &x, &output)))
}

fn conv(
    data: &mut Data<'_>,
    [tokens, sequences]: [usize; 2],
    [channels, taps]: [usize; 2],
) -> Result<Run> {
    let (x, weight) = (data.input(&[tokens, channels])?, data.input(&[channels, taps])?);
    let (state, output) = (
        data.zeros(&[sequences, channels, taps.saturating_sub(1)], DType::F32)?,
        data.output(x.shape())?,
    );
    data.bytes += state.bytes();
    Ok(Box::new(move || ops::causal_conv1d_silu_into(&x, &weight, &state, None, &output)))
}

fn delta_controls(data: &mut Data<'_>, tokens: usize, [heads]: [usize; 1]) -> Result<Run> {
    let (a, b) = (data.input(&[tokens, heads])?, data.input(&[tokens, heads])?);
    let (ssm_a, dt_bias) = (data.input(&[heads])?, data.input(&[heads])?);
    let output = DeltaControls {
        log_decay: data.zeros(a.shape(), DType::F32)?,
        beta: data.zeros(a.shape(), DType::F32)?,
    };
    Ok(Box::new(move || ops::gated_delta_controls_into(&a, &b, &ssm_a, &dt_bias, &output)))
}

fn rms_norm_gated(data: &mut Data<'_>, tokens: usize, [heads, width]: [usize; 2]) -> Result<Run> {
    let (x, weight) = (data.input(&[tokens, heads, width])?, data.input(&[width])?);
    let (gate, output) = (data.input(x.shape())?, data.output(x.shape())?);
    Ok(Box::new(move || ops::rms_norm_gated_into(&x, &gate, &weight, EPS, &output)))
}

fn head_rms_norm(data: &mut Data<'_>, tokens: usize, [heads, width]: [usize; 2]) -> Result<Run> {
    let (x, weight) = (data.input(&[tokens, heads, width])?, data.input(&[width])?);
    let output = data.output(x.shape())?;
    Ok(Box::new(move || ops::head_rms_norm_into(&x, &weight, EPS, &output)))
}

fn softmax_topk(data: &mut Data<'_>, tokens: usize, [experts, top_k]: [usize; 2]) -> Result<Run> {
    let (logits, options) =
        (data.input(&[tokens, experts])?, RoutingOptions { top_k, renormalize: true });
    let (ids, weights) =
        (data.zeros(&[tokens, top_k], DType::U32)?, data.zeros(&[tokens, top_k], DType::F32)?);
    Ok(Box::new(move || ops::route_into(&logits, options, &ids, &weights).map(drop)))
}

fn sigmoid_gate(data: &mut Data<'_>, tokens: usize, [width]: [usize; 1]) -> Result<Run> {
    let (x, logits, output) =
        (data.input(&[tokens, width])?, data.input(&[tokens])?, data.output(&[tokens, width])?);
    Ok(Box::new(move || ops::sigmoid_gate_into(&x, &logits, &output)))
}

fn sigmoid_gate_elements(data: &mut Data<'_>, tokens: usize, [width]: [usize; 1]) -> Result<Run> {
    let x = data.input(&[tokens, width])?;
    let (gate, output) = (data.input(x.shape())?, data.output(x.shape())?);
    Ok(Box::new(move || ops::sigmoid_gate_elements_into(&x, &gate, &output)))
}

fn split_q_gate(data: &mut Data<'_>, tokens: usize, [heads, width]: [usize; 2]) -> Result<Run> {
    let projection = data.input(&[tokens, heads, 2 * width])?;
    let (q, gate) = (data.output(&[tokens, heads, width])?, data.output(&[tokens, heads, width])?);
    Ok(Box::new(move || ops::split_q_gate_into(&projection, &q, &gate)))
}

fn rope(data: &mut Data<'_>, tokens: usize, [heads, width, n_rot]: [usize; 3]) -> Result<Run> {
    let x = data.bench.random.normal(&[tokens, heads, width], data.bench.dtype, 1.0)?;
    let positions =
        Tensor::from_slice(&(0..tokens as u32).collect::<Vec<_>>(), &[tokens], x.device())?;
    // Only the channels that turn are read and written.
    data.bytes += 2 * x.narrow(2, 0, n_rot.min(width))?.bytes() + positions.bytes();
    Ok(Box::new(move || ops::text_rope(&x, &positions, RopeOptions { n_rot, theta: 1e7 })))
}
