//! Bad input gives an error that names the cause, and changes nothing.

use crate::{dispatch::plan_for, grouped_routing, support::*};

on_each_device![
    routing_options,
    selections,
    size_limits,
    rows,
    products,
    layers,
    a_bad_buffer_stops_all_accumulation,
    a_failed_allocation_leaves_the_device_usable,
];

fn top(top_k: usize) -> RoutingOptions {
    RoutingOptions { top_k, renormalize: true }
}

fn routing_options(device: &Device) -> Result<()> {
    let logits = Tensor::zeros(&[2, 8], F32, device)?;
    assert_refused(route(&logits, top(0)), "`top_k` is 0");
    assert_refused(route(&logits, top(9)), "at most the 8 experts");
    assert_refused(route(&logits.select(0, 0)?, top(1)), "`logits` has shape [8]");
    assert_refused(route(&Tensor::zeros(&[2, 8], I32, device)?, top(1)), "`logits` has dtype i32");
    assert_refused(route(&logits.narrow(1, 0, 0)?, top(1)), "`experts` is 0");
    assert_refused(route_into(&logits, top(8), &logits, &logits), "`ids` has dtype f32");
    assert_refused(
        route_into(&logits, top(8), &Tensor::zeros(&[2, 8], U32, device)?, &logits),
        "overlaps",
    );

    let grouped = grouped_routing::options;
    assert_refused(route_grouped(&logits, &grouped(2, 3, 1)), "`groups` is 3");
    assert_refused(route_grouped(&logits, &grouped(2, 0, 1)), "`groups` is 0");
    assert_refused(route_grouped(&logits, &grouped(2, 2, 3)), "`top_groups` is 3");
    assert_refused(route_grouped(&logits, &grouped(3, 4, 1)), "at most the 2 experts");
    let bias = Some(Tensor::zeros(&[7], F32, device)?);
    assert_refused(
        route_grouped(&logits, &GroupedRoutingOptions { bias, ..grouped(2, 2, 1) }),
        "`bias`",
    );
    assert_refused(
        route_grouped(&logits, &GroupedRoutingOptions { scale: 0.0, ..grouped(2, 2, 1) }),
        "`scale`",
    );
    Ok(())
}

fn selections(device: &Device) -> Result<()> {
    let (logits, ids) =
        (Tensor::zeros(&[2, 8], F32, device)?, Tensor::zeros(&[2, 3], I64, device)?);
    let options = RouterWeightOptions::from(top(3));
    for scale in [0.0, -1.0, f32::NAN, f32::INFINITY] {
        let options = RouterWeightOptions { scale, ..options };
        assert_refused(options.validate(), "`scale`");
        assert_refused(selected_router_weights(&logits, &ids, options), "`scale`");
    }
    assert_refused(
        selected_router_weights(&logits, &ids.narrow(1, 0, 0)?, options),
        "`ids` has shape [2, 0]",
    );
    assert_refused(
        selected_router_weights(&logits, &ids.narrow(0, 0, 1)?, options),
        "`ids` has shape [1, 3]",
    );
    assert_refused(selected_router_weights(&logits, &logits, options), "`ids` has dtype f32");
    assert_refused(
        selected_router_backward(&logits, &ids, &logits, options),
        "`grad` has shape [2, 8]",
    );
    assert_refused(RoutingPlan::from_weights(&ids, &logits, 8), "`weights` has shape [2, 8]");
    assert_refused(
        route(&logits, top(3))?.into_training(&logits.narrow(1, 0, 4)?, options),
        "`logits`",
    );
    Ok(())
}

fn size_limits(device: &Device) -> Result<()> {
    assert_refused(Tensor::zeros(&[0, 1 << 32], F32, device), "a dimension is 4294967296");
    assert_eq!(Tensor::zeros(&[0, 8], F32, device)?.elements(), 0);
    let wide = Tensor::zeros(&[1, MAX_EXPERTS + 1], F32, device)?;
    assert_refused(route(&wide, top(1)), "over the limit of 4096");
    assert_refused(route(&wide.narrow(1, 0, 100)?, top(MAX_TOP_K + 1)), "over the limit of 64");
    let broadcast = wide.as_strided(&[u32::MAX as usize, 2], &[0, 1], 0)?;
    assert_refused(route(&broadcast, top(2)), "tokens × top_k is 8589934590");
    let layer = LayerCase::new([1, 8, 8, 2, 2], F32, device)?.layer()?;
    assert_refused(layer.workspace_bytes(usize::MAX), "tokens × top_k");
    Ok(())
}

fn rows(device: &Device) -> Result<()> {
    let (plan, tokens) =
        (plan_for(&[0, 1, 1, 2], 2, 3, device)?, Tensor::zeros(&[2, 4], F32, device)?);
    assert_refused(
        plan.dispatch(&tokens.transpose(0, 1)?),
        "`tokens` has shape [4, 2], expected [2, 2]",
    );
    let dispatched = plan.dispatch(&tokens)?;
    let values = dispatched.values();
    assert_refused(dispatched.combine(&tokens), "`rows` has shape [2, 4], expected [4, 4]");
    assert_refused(dispatched.combine(&cast(values, F16)?), "`rows` has dtype f16, expected f32");
    assert_refused(dispatched.dispatch_backward(&tokens), "`grad_rows`");
    assert_refused(dispatched.combine_backward(values, values), "`grad` has shape [4, 4]");
    assert_refused(
        dispatched.combine_backward(&values.narrow(1, 0, 0)?, &tokens.narrow(1, 0, 0)?),
        "width",
    );
    assert_refused(dispatched.combine_into(values, &values.narrow(0, 1, 2)?), "overlaps");
    assert_refused(
        dispatched.combine_into(values, &tokens.as_strided(&[2, 4], &[0, 1], 0)?),
        "do not overlap",
    );
    assert_refused(dispatched.slot_rows().fill_bytes(7), "read-only");
    Ok(())
}

fn products(device: &Device) -> Result<()> {
    let (input, weights) =
        (Tensor::zeros(&[3, 4], F32, device)?, Tensor::zeros(&[2, 5, 4], F32, device)?);
    let groups = Tensor::zeros(&[3], U32, device)?;
    assert_refused(
        grouped_matmul_nt(&input, &weights.transpose(1, 2)?, &groups),
        "`weights` has shape",
    );
    assert_refused(
        grouped_matmul_nt(&input, &cast(&weights, BF16)?, &groups),
        "`weights` has dtype",
    );
    assert_refused(
        grouped_matmul_nt(&input, &weights, &groups.narrow(0, 0, 2)?),
        "`groups` has shape",
    );
    assert_refused(
        grouped_matmul_nt_backward(&input, &weights, &groups, &input),
        "`grad` has shape",
    );
    Ok(())
}

fn layers(device: &Device) -> Result<()> {
    let case = LayerCase::new([3, 16, 8, 4, 2], BF16, device)?;
    let (layer, experts) = (case.layer()?, case.experts()?);
    let fused = SwiGluExperts::from_fused;
    assert_refused(fused(case.gate_up.narrow(1, 0, 15)?, case.down.clone()), "`gate_up` has shape");
    assert_refused(fused(case.gate_up.clone(), case.down.transpose(1, 2)?), "`down` has shape");
    assert_refused(
        MoeLayer::new(case.router.narrow(0, 0, 3)?, experts.clone(), top(2)),
        "`router` has shape",
    );
    assert_refused(MoeLayer::new(case.router.clone(), experts.clone(), top(5)), "`top_k` is 5");
    assert_refused(
        layer.infer(&case.tokens.narrow(1, 0, 8)?),
        "`tokens` has shape [3, 8], expected [3, 16]",
    );
    assert_refused(
        layer.forward(&cast(&case.tokens, F32)?),
        "`tokens` has dtype f32, expected bf16",
    );
    assert_refused(
        layer.forward(&case.tokens)?.1.backward(&case.router),
        "`grad` has shape [4, 16]",
    );
    assert_refused(experts.forward(&case.tokens, &case.tokens, top(2)), "`logits` has shape");
    assert_refused(
        experts.forward_routed(&case.tokens, &plan_for(&[0; 3], 1, 5, device)?),
        "for 5 experts",
    );

    let output = Tensor::zeros(&[3, 16], BF16, device)?;
    assert_refused(
        layer.infer_into(&case.tokens, &output, &mut Workspace::new(1, device)?),
        "`workspace`",
    );
    assert_zeros("the output of a refused call", &output);
    if !device.is_cpu() {
        assert_refused(layer.infer(&case.tokens.to_device(&Device::cpu())?), "`tokens` is on cpu");
        let elsewhere = case.tokens.to_device(&device.with_new_stream()?)?;
        assert_refused(layer.forward(&elsewhere), "`tokens` is on cuda:0 (stream");
    }
    Ok(())
}

fn a_bad_buffer_stops_all_accumulation(device: &Device) -> Result<()> {
    let case = LayerCase::new([3, 16, 8, 4, 2], BF16, device)?;
    let (_, tape) = case.layer()?.forward(&case.tokens)?;
    let buffer = Tensor::zeros(case.down.shape(), F32, device)?;
    let good = GradientRequest { down: WeightGradient::Accumulate(&buffer), ..Default::default() };
    let (router, gate_up) =
        (WeightGradient::Accumulate(&case.router), WeightGradient::Accumulate(&buffer));
    assert_refused(
        tape.backward_with(&case.grad, GradientRequest { router, ..good }),
        "`router` has dtype bf16",
    );
    assert_refused(
        tape.backward_with(&case.grad, GradientRequest { gate_up, ..good }),
        "`gate_up` has shape",
    );
    assert_zeros("the good buffer", &buffer);
    Ok(())
}

fn a_failed_allocation_leaves_the_device_usable(device: &Device) -> Result<()> {
    let case = LayerCase::new([1, 1024, 8, 2, 1], F32, device)?;
    let huge = case.tokens.as_strided(&[1 << 31, 1 << 20], &[0, 0], 0)?;
    assert_refused(contiguous(&huge), "out of memory");
    case.check()
}
