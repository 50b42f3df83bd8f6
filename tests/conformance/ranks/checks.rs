//! What one rank does and checks. Inputs are seeded, so each rank knows what the others send.

use moeloom_parallel::{Exchange, ParallelMoeLayer, Sharding, Transport, records::RecordRows};

use crate::{
    records::{SPECS, Side, Spec, permutation},
    support::*,
};

/// One rank's part in an exchange, and what it should receive.
pub struct Traffic {
    send: RecordRows,
    receive: RecordRows,
    offsets: [Tensor; 2],
    expected_offsets: Vec<u32>,
    expected: Side,
}

impl Traffic {
    /// Rank `from` sends `count(from, to)` records to rank `to`, through shuffled maps.
    pub fn new(
        transport: &dyn Transport,
        spec: Spec<'_>,
        seed: u64,
        count: impl Fn(usize, usize) -> usize,
    ) -> Result<Self> {
        let (rank, ranks, device) = (transport.rank(), transport.ranks(), transport.device());
        let offsets = |count: &dyn Fn(usize) -> usize| {
            (0..=ranks).map(|end| (0..end).map(count).sum::<usize>() as u32).collect::<Vec<_>>()
        };
        let sender = |from: usize, device: &Device| {
            let (rng, offsets) =
                (&mut Rng(seed + 100 * from as u64), offsets(&|to| count(from, to)));
            let total = offsets[ranks] as usize;
            Ok::<_, Error>((
                Side::new(spec, total, rng, device)?,
                permutation(total, 2, rng),
                offsets,
            ))
        };
        let (expected_offsets, rng) = (offsets(&|from| count(from, rank)), &mut Rng(seed + 7));
        let capacity = expected_offsets[ranks] as usize;
        let (mut expected, map) =
            (Side::new(spec, capacity, rng, device)?, permutation(capacity, 2, rng));
        for from in 0..ranks {
            let (side, order, offsets) = sender(from, &Device::cpu())?;
            let rows = &order[offsets[rank] as usize..offsets[rank + 1] as usize];
            for (&row, &target) in rows.iter().zip(&map[expected_offsets[from] as usize..]) {
                expected.expect(target, &side.record(row));
            }
        }
        let (own, order, send_offsets) = sender(rank, device)?;
        let offsets = [
            Tensor::from_slice(&send_offsets, &[ranks + 1], device)?,
            Tensor::empty(&[ranks + 1], U32, device)?,
        ];
        Ok(Self {
            send: own.mapped(&order)?,
            receive: expected.mapped(&map)?,
            offsets,
            expected_offsets,
            expected,
        })
    }

    pub fn run(&self, transport: &mut dyn Transport) -> Result<()> {
        let (Self { send, receive, .. }, [send_offsets, receive_offsets]) = (self, &self.offsets);
        transport.exchange(Exchange { send, send_offsets, receive, receive_offsets, tag: 0 })
    }

    /// Runs it, and returns any fault of the device too.
    pub fn finish(&self, transport: &mut dyn Transport) -> Result<()> {
        self.run(transport).and_then(|()| transport.device().synchronize())
    }

    #[track_caller]
    pub fn check(&self) {
        assert_indices("the offsets", &self.offsets[1], &self.expected_offsets);
        self.expected.assert_as_expected(&format!("records from {:?}", self.expected_offsets));
    }
}

pub fn check_records(transport: &mut dyn Transport) -> Result<()> {
    let patterns: [fn(usize, usize) -> usize; 4] = [
        |from, to| 3 + (5 * from + 3 * to) % 7,
        |from, to| if from == 1 || to == 1 { 0 } else { 5 },
        |_, to| if to == 0 { 40 } else { 0 },
        |_, _| 0,
    ];
    for (index, spec) in SPECS.into_iter().enumerate() {
        let traffic =
            Traffic::new(transport, spec, index as u64, patterns[(index + index / 4 + 3) % 4])?;
        traffic.run(transport)?;
        traffic.check();
    }
    Ok(())
}

pub fn check_disagreement(transport: &mut dyn Transport) -> Result<()> {
    let spec = SPECS[if transport.rank() == 1 { 2 } else { 0 }];
    assert_refused(
        Traffic::new(transport, spec, 1, |_, _| 50)?.finish(transport),
        "disagree on the layout",
    );
    Ok(())
}

/// Rank 0 is one row short. The others send enough to have to wait for it.
pub fn check_overflow(transport: &mut dyn Transport) -> Result<()> {
    let mut traffic = Traffic::new(transport, SPECS[3], 1, |_, to| if to == 0 { 60 } else { 0 })?;
    if transport.rank() == 0 {
        traffic.receive = traffic.receive.first(traffic.receive.entries() - 1)?;
    }
    assert_refused(traffic.finish(transport), "receive buffer holds");
    Ok(())
}

/// Compares this rank's results with the reference for the whole batch. Rank 1 has no tokens.
fn check_layer(transport: &mut dyn Transport, case: &LayerCase) -> Result<()> {
    let (rank, ranks, [tokens, hidden, _, experts, top_k]) =
        (transport.rank(), transport.ranks(), case.sizes);
    let start = |rank: usize| (if rank == 1 { 2 } else { rank }).min(ranks) * tokens / ranks;
    let (own_tokens, own_experts) =
        (start(rank)..start(rank + 1), Sharding::new(experts, ranks)?.experts_of(rank));
    let share =
        |tensor: &Tensor, own: &std::ops::Range<usize>| tensor.narrow(0, own.start, own.len());
    let own = LayerCase {
        tokens: share(&case.tokens, &own_tokens)?,
        grad: share(&case.grad, &own_tokens)?,
        ..case.clone()
    };
    let shard = SwiGluExperts::from_fused(
        share(&case.gate_up, &own_experts)?,
        share(&case.down, &own_experts)?,
    )?;
    let layer =
        ParallelMoeLayer::new(case.router.clone(), shard, case.routing.clone(), transport, tokens)?;
    let mut step = || {
        let (output, tape) = layer.forward(transport, &own.tokens)?;
        let MoeGradients { tokens, router, gate_up, down, .. } =
            tape.backward(transport, &own.grad)?;
        Ok::<_, Error>(([output, tokens, router, gate_up, down], tape))
    };
    let ((first, tape), (second, _)) = (step()?, step()?);
    let inferred = layer.infer(transport, &own.tokens)?;
    let frozen = WeightGradient::Frozen;
    let only_router =
        GradientRequest { tokens: false, gate_up: frozen, down: frozen, ..Default::default() };
    let router_alone = tape.backward_with(transport, &own.grad, only_router)?.router.unwrap();

    let what = format!("rank {rank} of {ranks}, {}", case.describe());
    assert_same_step(&what, &second, &first);
    assert_same_bits(&format!("inference, {what}"), &inferred, &first[0]);
    assert_same_bits(&format!("the router alone, {what}"), &router_alone, &first[2]);
    let ids = ids_of(case.layer()?.router().route(&case.tokens)?.expert_indices());
    let own_ids = &ids[own_tokens.start * top_k..own_tokens.end * top_k];
    assert_eq!(ids_of(tape.routing().expert_indices()), own_ids, "{what}");
    let (output, expected) = &*case.expected(&ids);
    let router = own
        .with_reference(|layer| {
            layer.router_backward(&f64s(&own.tokens), own_ids, &f64s(&own.grad))
        })
        .router;
    let by_token = |all: &[f64]| all[own_tokens.start * hidden..own_tokens.end * hidden].to_vec();
    let by_expert = |all: &[f64]| {
        all[all.len() / experts * own_experts.start..all.len() / experts * own_experts.end].to_vec()
    };
    let expected = [
        by_token(output),
        by_token(&expected.tokens),
        router,
        by_expert(&expected.gate_up),
        by_expert(&expected.down),
    ];
    for (index, (actual, expected)) in first.iter().zip(expected).enumerate() {
        assert_close(&format!("result {index}, {what}"), actual, &expected);
    }
    Ok(())
}

pub fn check_layers(transport: &mut dyn Transport) -> Result<()> {
    let device = transport.device().clone();
    check_layer(transport, &LayerCase::new([97, 64, 32, 11, 4], BF16, &device)?)?;
    check_layer(transport, &LayerCase::new([50, 35, 19, 9, 2], F32, &device)?)?;

    // The bias sends every token to the last two experts, so the other ranks receive nothing.
    let bias: Vec<f32> = (0..16).map(|expert| if expert < 14 { 0.0 } else { 9.0 }).collect();
    let bias = Some(Tensor::from_slice(&bias, &[16], &device)?);
    let routing = GroupedRoutingOptions { bias, ..crate::grouped_routing::options(2, 1, 1) }.into();
    check_layer(
        transport,
        &LayerCase { routing, ..LayerCase::new([80, 40, 24, 16, 2], F16, &device)? },
    )
}
