//! The layer's separate steps.

use anyhow::Result;
use moeloom_ops::{
    CombineGradientStrategy, CombineGradients, DType, Dispatched, RouterScoring, RoutingOptions,
    RoutingPlan, Tensor, Workspace, grouped_matmul_nt_into, grouped_matmul_nt_workspace_bytes,
    route, route_into, router_losses,
};

use super::{
    Operator,
    harness::{Bench, Step},
    layer::shapes,
};
use crate::shape::LayerShape;

pub(super) const OPERATORS: &[Operator] = &[
    ("route", time_route),
    ("router-losses", time_losses),
    ("dispatch", |bench| {
        time_rows(bench, 1, |r| r.plan.dispatch_into(&r.tokens, &r.spare_rows).map(drop))
    }),
    ("combine", |bench| {
        time_rows(bench, 1, |r| r.packed.combine_into(r.packed.values(), &r.tokens))
    }),
    ("dispatch-backward", |bench| {
        time_rows(bench, 1, |r| r.packed.dispatch_backward_into(r.packed.values(), &r.tokens))
    }),
    ("combine-backward", |bench| time_rows(bench, 2, Rows::combine_backward)),
    ("grouped-matmul", time_grouped_matmul),
];

fn options(shape: LayerShape) -> RoutingOptions {
    RoutingOptions { top_k: shape.top_k, renormalize: true }
}

fn cases(bench: &Bench) -> Result<Vec<(LayerShape, usize)>> {
    let counts = bench.tokens(&[1, if bench.device.is_cpu() { 2048 } else { 16384 }]);
    let with_counts = |shape| counts.iter().map(move |&count| (shape, count));
    Ok(shapes(bench)?.into_iter().flat_map(with_counts).collect())
}

fn time_route(bench: &mut Bench) -> Result<()> {
    for (shape, tokens) in cases(bench)? {
        let logits =
            (0..16).map(|_| bench.random.normal(&[tokens, shape.experts], bench.dtype, 1.0));
        let logits = logits.collect::<moeloom_ops::Result<Vec<_>>>()?;
        let per_slot = |dtype| Tensor::empty(&[tokens, shape.top_k], dtype, &bench.device);
        let (ids, weights) = (per_slot(DType::U32)?, per_slot(DType::F32)?);
        let bytes = logits[0].bytes() + ids.bytes() + weights.bytes();
        let step = Step { shape: shape.to_string(), tokens, bytes, ..Step::default() };
        bench.time(step, logits.len(), |i| {
            route_into(&logits[i], options(shape), &ids, &weights).map(drop)
        })?;
    }
    Ok(())
}

/// Forward and backward, on f32 logits as the layer has them.
fn time_losses(bench: &mut Bench) -> Result<()> {
    for (shape, tokens) in cases(bench)? {
        let logits = bench.random.normal(&[tokens, shape.experts], DType::F32, 1.0)?;
        let (plan, grad) =
            (route(&logits, options(shape))?, bench.random.normal(&[2], DType::F32, 1.0)?);
        let step =
            Step { shape: shape.to_string(), tokens, bytes: 3 * logits.bytes(), ..Step::default() };
        bench.time(step, 1, |_| {
            router_losses(&logits, plan.expert_indices(), RouterScoring::Softmax, None)?
                .backward(&grad)
                .map(drop)
        })?;
    }
    Ok(())
}

/// Routed tokens and their packed rows.
struct Rows {
    plan: RoutingPlan,
    tokens: Tensor,
    packed: Dispatched,
    spare_rows: Tensor,
    spare_weights: Tensor,
}

impl Rows {
    fn new(bench: &mut Bench, shape: LayerShape, count: usize) -> Result<Self> {
        let plan =
            route(&bench.random.normal(&[count, shape.experts], DType::F32, 1.0)?, options(shape))?;
        let tokens = bench.random.normal(&[count, shape.hidden], bench.dtype, 1.0)?;
        let packed = plan.dispatch(&tokens)?;
        let spare_rows = Tensor::empty(packed.values().shape(), bench.dtype, &bench.device)?;
        let spare_weights = Tensor::empty(plan.weights().shape(), DType::F32, &bench.device)?;
        Ok(Self { plan, tokens, packed, spare_rows, spare_weights })
    }

    fn combine_backward(&self) -> moeloom_ops::Result<()> {
        let output = CombineGradients {
            dexpert: self.spare_rows.clone(),
            dweights: self.spare_weights.clone(),
        };
        let strategy = CombineGradientStrategy::default();
        self.packed.combine_backward_into(self.packed.values(), &self.tokens, strategy, &output)
    }
}

/// Times a step that moves the tokens once and the packed rows `passes` times.
fn time_rows(
    bench: &mut Bench,
    passes: usize,
    run: fn(&Rows) -> moeloom_ops::Result<()>,
) -> Result<()> {
    for (shape, tokens) in cases(bench)? {
        let mut sets = vec![Rows::new(bench, shape, tokens)?];
        let bytes = sets[0].tokens.bytes() + passes * sets[0].spare_rows.bytes();
        while sets.len() < bench.copies(bytes).min(16) {
            sets.push(Rows::new(bench, shape, tokens)?);
        }
        let step = Step { shape: shape.to_string(), tokens, bytes, ..Step::default() };
        bench.time(step, sets.len(), |i| run(&sets[i]))?;
    }
    Ok(())
}

/// The packed rows times `gate_up`.
fn time_grouped_matmul(bench: &mut Bench) -> Result<()> {
    for (shape, tokens) in cases(bench)? {
        let Rows { packed, .. } = Rows::new(bench, shape, tokens)?;
        let [_, weights, _] = bench.random.layer_weights(shape, bench.dtype)?;
        let rows = tokens * shape.top_k;
        let output = Tensor::empty(&[rows, weights.shape()[1]], bench.dtype, &bench.device)?;
        let bytes = grouped_matmul_nt_workspace_bytes(rows, shape.experts, &bench.device)?;
        let mut workspace = Workspace::new(bytes, &bench.device)?;
        let flops = shape.forward_flops(tokens) * 2.0 / 3.0;
        let step = Step { shape: shape.to_string(), tokens, flops, ..Step::default() };
        bench.time(step, 1, |_| {
            grouped_matmul_nt_into(
                packed.values(),
                &weights,
                packed.row_experts(),
                &output,
                &mut workspace,
            )
        })?;
    }
    Ok(())
}
