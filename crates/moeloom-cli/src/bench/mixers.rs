//! The operators that mix tokens: causal attention and the gated delta rule.

use anyhow::{Result, anyhow};
use moeloom_autograd::{
    DType, DeltaRuleInputs, HeadOrder, KeyValues, Tensor, Workspace, causal_gqa_into,
    causal_gqa_workspace_bytes, gated_delta_rule_into, gated_delta_rule_workspace_bytes,
};

use super::{
    Operator,
    harness::{Bench, Step},
};

pub(super) const OPERATORS: &[Operator] = &[
    // For the two that decode, `--tokens` is the context's length and the batch.
    ("attention-decode", |bench| attention(bench, &[4096, 32_768], true)),
    ("attention", |bench| attention(bench, &[512, 8192], false)),
    ("delta-rule-step", |bench| delta_rule(bench, &[1, 64], true)),
    ("delta-rule", |bench| delta_rule(bench, &[512, 8192], false)),
];

/// Each shape asked for, with its two counts of heads and its width.
fn head_shapes(bench: &Bench, default: &str) -> Result<Vec<(String, [usize; 3])>> {
    let parse = |shape: String| {
        let numbers =
            shape.split(['/', 'x']).map(|part| part.parse().ok()).collect::<Option<Vec<_>>>();
        let wrong =
            || anyhow!("--shape {shape} does not suit {}: use one like {default}", bench.operator);
        let sizes = numbers.and_then(|numbers| numbers.try_into().ok()).ok_or_else(wrong)?;
        Ok((shape, sizes))
    };
    bench.shapes::<String>(&[default])?.into_iter().map(parse).collect()
}

fn attention(bench: &mut Bench, contexts: &[usize], decodes: bool) -> Result<()> {
    let (device, dtype) = (bench.device.clone(), bench.dtype);
    for (shape, [heads, kv_heads, width]) in head_shapes(bench, "16/2x256")? {
        for context in bench.tokens(contexts) {
            let tokens = if decodes { 1 } else { context };
            let new_set = |bench: &mut Bench| -> Result<[Tensor; 4]> {
                let mut normal =
                    |rows, heads| bench.random.normal(&[rows, heads, width], dtype, 1.0);
                let (q, keys, values) = (
                    normal(tokens, heads)?,
                    normal(context, kv_heads)?,
                    normal(context, kv_heads)?,
                );
                Ok([Tensor::empty(q.shape(), dtype, &device)?, q, keys, values])
            };
            let mut sets = vec![new_set(bench)?];
            let bytes = sets[0].iter().map(Tensor::bytes).sum();
            for _ in 1..bench.copies(bytes) {
                sets.push(new_set(bench)?);
            }
            let length = Tensor::from_slice(&[context as u32], &[1], &device)?;
            let cache = |index: usize| KeyValues {
                keys: &sets[index][2],
                values: &sets[index][3],
                length: Some(&length),
            };
            let mut workspace =
                Workspace::new(causal_gqa_workspace_bytes(&sets[0][1], cache(0))?, &device)?;
            let step = Step {
                shape: shape.clone(),
                tokens: context,
                bytes: if decodes { bytes } else { 0 },
                flops: if decodes { 0.0 } else { 2.0 * (context * sets[0][1].elements()) as f64 },
                ..Step::default()
            };
            bench.time(step, sets.len(), |index| {
                causal_gqa_into(&sets[index][1], cache(index), &sets[index][0], &mut workspace)
            })?;
        }
    }
    Ok(())
}

/// The inputs, state and output of one call.
struct DeltaSet {
    tensors: [Tensor; 5],
    state: Tensor,
    output: Tensor,
}

impl DeltaSet {
    fn new(
        bench: &mut Bench,
        tokens: usize,
        sequences: usize,
        [key_heads, heads, width]: [usize; 3],
    ) -> Result<Self> {
        let (device, dtype) = (&bench.device, bench.dtype);
        let mut normal = |heads| bench.random.normal(&[tokens, heads, width], dtype, 1.0);
        let (q, k, v) = (normal(key_heads)?, normal(key_heads)?, normal(heads)?);
        let mut control = |shape: fn(f32) -> f32| {
            let values = bench.random.normal(&[tokens, heads], DType::F32, 1.0)?.to_f32()?;
            Tensor::from_slice(
                &values.into_iter().map(shape).collect::<Vec<_>>(),
                &[tokens, heads],
                device,
            )
        };
        let (log_decay, beta) = (control(|x| -0.1 * x.abs())?, control(|x| 1.0 / (1.0 + x.exp()))?);
        Ok(Self {
            output: Tensor::empty(v.shape(), dtype, device)?,
            state: bench.random.normal(&[sequences, heads, width, width], DType::F32, 1.0)?,
            tensors: [q, k, v, log_decay, beta],
        })
    }

    fn inputs(&self) -> DeltaRuleInputs<'_> {
        let [q, k, v, log_decay, beta] = &self.tensors;
        DeltaRuleInputs {
            q,
            k,
            v,
            log_decay,
            beta,
            head_order: HeadOrder::Grouped,
            cu_seqlens: None,
        }
    }
}

fn delta_rule(bench: &mut Bench, counts: &[usize], decodes: bool) -> Result<()> {
    for (shape, sizes) in head_shapes(bench, "16/32x128")? {
        for tokens in bench.tokens(counts) {
            let sequences = if decodes { tokens } else { 1 };
            let mut sets = vec![DeltaSet::new(bench, tokens, sequences, sizes)?];
            let DeltaSet { tensors, state, output } = &sets[0];
            let bytes = tensors.iter().chain([state, state, output]).map(Tensor::bytes).sum();
            let scratch = gated_delta_rule_workspace_bytes(sets[0].inputs(), state)?;
            let mut workspace = Workspace::new(scratch, &bench.device)?;
            for _ in 1..bench.copies(bytes) {
                sets.push(DeltaSet::new(bench, tokens, sequences, sizes)?);
            }
            let step = Step { shape: shape.clone(), tokens, bytes, ..Step::default() };
            bench.time(step, sets.len(), |index| {
                let set = &sets[index];
                gated_delta_rule_into(set.inputs(), &set.state, &set.output, &mut workspace)
            })?;
        }
    }
    Ok(())
}
