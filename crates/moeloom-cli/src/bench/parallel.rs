//! Token records, the FIFO channels and the expert-parallel layer, each with one rank.

use anyhow::Result;
use moeloom_autograd::{DType, Device, RoutingOptions, SwiGluExperts, Tensor};
use moeloom_parallel::{
    Exchange, Fifo, FifoOptions, ParallelMoeLayer, Transport,
    records::{RecordRows, pack, unpack},
};

use super::{
    Operator,
    harness::{Bench, Step},
};
use crate::shape::LayerShape;

pub(super) const OPERATORS: &[Operator] = &[
    ("records-pack", |bench| staging(bench, |rows, records| pack(rows, records, None))),
    ("records-unpack", |bench| staging(bench, |rows, records| unpack(records, rows, None))),
    ("records-fifo", fifo),
    ("moe-train-parallel", train),
];

const TOP_K: usize = 8;

/// Slots, scales and one row of `width` for each token. Copies do not depend on the values.
fn rows(tokens: usize, width: usize, dtype: DType, device: &Device) -> Result<RecordRows> {
    let part = |width, dtype| Tensor::zeros(&[tokens, width], dtype, device);
    let routed = RecordRows::new(tokens, device)?
        .with_slots(&part(TOP_K, DType::I32)?)?
        .with_scales(&part(TOP_K, DType::F32)?)?;
    Ok(routed.with_field(&part(width, dtype)?, dtype.size())?)
}

fn one_rank(device: &Device) -> Result<Fifo> {
    Ok(Fifo::group(std::slice::from_ref(device), FifoOptions::default())?.remove(0))
}

/// The odd default width leaves most rows off a 16-byte boundary.
fn staging(
    bench: &mut Bench,
    run: fn(&RecordRows, &Tensor) -> moeloom_core::Result<()>,
) -> Result<()> {
    for width in bench.shapes::<usize>(&["7168", "7167"])? {
        for tokens in bench.tokens(&[8192]) {
            let new_set = |_| -> Result<_> {
                let rows = rows(tokens, width, bench.dtype, &bench.device)?;
                Ok((
                    Tensor::zeros(
                        &[tokens, rows.layout().packed_bytes()],
                        DType::U8,
                        &bench.device,
                    )?,
                    rows,
                ))
            };
            let bytes = 2 * new_set(0)?.0.bytes();
            let sets = (0..bench.copies(bytes)).map(new_set).collect::<Result<Vec<_>>>()?;
            let step = Step { shape: width.to_string(), tokens, bytes, ..Step::default() };
            bench.time(step, sets.len(), |index| run(&sets[index].1, &sets[index].0))?;
        }
    }
    Ok(())
}

/// The rate counts each record once.
fn fifo(bench: &mut Bench) -> Result<()> {
    let (device, dtype) = (bench.device.clone(), bench.dtype);
    let mut transport = one_rank(&device)?;
    for width in bench.shapes::<usize>(&["7168"])? {
        for tokens in bench.tokens(&[8, 8192]) {
            let side = || rows(tokens, width, dtype, &device);
            let bytes = tokens * side()?.layout().packed_bytes();
            let sets = (0..bench.copies(2 * bytes))
                .map(|_| Ok([side()?, side()?]))
                .collect::<Result<Vec<_>>>()?;
            let send_offsets = &Tensor::from_slice(&[0, tokens as u32], &[2], &device)?;
            let receive_offsets = &Tensor::zeros(&[2], DType::U32, &device)?;
            let step = Step { shape: width.to_string(), tokens, bytes, ..Step::default() };
            bench.time(step, sets.len(), |index| {
                let [send, receive] = &sets[index];
                transport.exchange(Exchange {
                    send,
                    send_offsets,
                    receive,
                    receive_offsets,
                    tag: 0,
                })
            })?;
        }
    }
    Ok(())
}

fn train(bench: &mut Bench) -> Result<()> {
    let mut transport = one_rank(&bench.device)?;
    for shape in bench.shapes::<LayerShape>(&["granite-1b"])? {
        let [router, gate_up, down] = bench.random.layer_weights(shape, bench.dtype)?;
        let experts = SwiGluExperts::from_fused(gate_up, down)?;
        let routing = RoutingOptions { top_k: shape.top_k, renormalize: true };
        for tokens in bench.tokens(&[if bench.device.is_cpu() { 2048 } else { 16_384 }]) {
            let layer = ParallelMoeLayer::new(
                router.clone(),
                experts.clone(),
                routing,
                &transport,
                tokens,
            )?;
            let mut normal = || bench.random.normal(&[tokens, shape.hidden], bench.dtype, 1.0);
            let (hidden, grad, flops) = (normal()?, normal()?, 3.0 * shape.forward_flops(tokens));
            let step = Step {
                shape: shape.to_string(),
                tokens,
                flops,
                sustained: true,
                ..Step::default()
            };
            bench.time(step, 1, |_| {
                layer.forward(&mut transport, &hidden)?.1.backward(&mut transport, &grad).map(drop)
            })?;
        }
    }
    Ok(())
}
