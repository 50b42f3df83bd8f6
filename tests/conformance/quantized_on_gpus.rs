//! Each GPU kernel for quantised weights has the bits of the plain ones on the dequantised weights.

use crate::{
    graphs::{check_replays, randomize},
    support::*,
};

on_cuda![
    the_layer_on_each_side_of_every_threshold,
    dense_products,
    a_graph_decodes_every_product_into_one_scratch,
    large_stacks_are_decoded_in_batches
];

/// Compares both passes for each number of tokens.
fn check_layer(
    format: Quantization,
    dtype: DType,
    sizes: [usize; 4],
    counts: &[usize],
    device: &Device,
) -> Result<()> {
    let ([hidden, width, experts, top_k], mut rng) = (sizes, Rng(1));
    let gate_up = rng.quantized(format, &[experts, 2 * width, hidden], 0.05, device)?;
    let down = rng.quantized(format, &[experts, hidden, width], 0.05, device)?;
    let router = rng.tensor(&[experts, hidden], 0.05, dtype, device)?;
    let layer = |experts| {
        MoeLayer::new(router.clone(), experts, RoutingOptions { top_k, renormalize: true })
    };
    let plain =
        layer(SwiGluExperts::from_fused(dequantize(&gate_up, dtype)?, dequantize(&down, dtype)?)?)?;
    let quantized = layer(SwiGluExperts::from_fused_weights(gate_up, down, dtype)?)?;
    for &count in counts {
        let (tokens, what) = (
            rng.tensor(&[count, hidden], 1.0, dtype, device)?,
            format!("{count} tokens, {format}, {dtype}"),
        );
        let step = |layer: &MoeLayer| {
            let (output, tape) = layer.forward(&tokens)?;
            let gradients = tape.backward_with(&tokens, GradientRequest::frozen_experts())?;
            Result::Ok([
                layer.infer(&tokens)?,
                output,
                gradients.tokens.unwrap(),
                gradients.router.unwrap(),
            ])
        };
        for (actual, expected) in step(&quantized)?.iter().zip(&step(&plain)?) {
            assert_same_bits(&what, actual, expected);
        }
    }
    Ok(())
}

fn the_layer_on_each_side_of_every_threshold(device: &Device) -> Result<()> {
    for format in Quantization::ALL {
        check_layer(format, BF16, [768, 256, 3, 2], &[1, 3, 4, 48, 49], device)?;
        check_layer(format, F16, [256, 512, 3, 2], &[1, 2, 11], device)?;
    }
    Ok(())
}

fn dense_products(device: &Device) -> Result<()> {
    for (format, dtype) in
        Quantization::ALL.into_iter().flat_map(|format| [(format, BF16), (format, F16)])
    {
        // One multiprocessor makes each warp take several units.
        for (features, depth, sm_budget) in
            [(8, 2304, None), (200, 512, None), (1001, 256, Some(1))]
        {
            let device = &retuned(device, |tuning| tuning.sm_budget = sm_budget);
            let weights = Rng(2).quantized(format, &[features, depth], 0.05, device)?;
            let (exact, plain) = (dequantize(&weights, F32)?, dequantize(&weights, dtype)?);
            for tokens in [1, 2, 9, 32, 33] {
                let x = Rng(3).tensor(&[tokens, depth], 1.0, dtype, device)?;
                let what = &format!("{tokens}×{features}×{depth}, {format}, {dtype}");
                let [output, expected] = [(); 2]
                    .map(|()| Guarded::new(&[tokens, features], F32, Layout::Sliced, device));
                let (output, expected) = (output?, expected?.view);
                linear_into(&x, &weights, &output.view)?;
                if tokens == 1 {
                    // Matvec does not round the weights.
                    linear_into(&cast(&x, F32)?, &exact, &expected)?;
                } else {
                    linear_into(&x, &plain, &expected)?;
                }
                assert_same_bits(what, &output.view, &expected);
                assert_same_bits(what, &linear(&x, &weights)?, &cast(&expected, dtype)?);
                output.assert_intact(what);
            }
        }
    }
    Ok(())
}

fn a_graph_decodes_every_product_into_one_scratch(device: &Device) -> Result<()> {
    let weights = |seed| Rng(seed).quantized(Quantization::Q8_0, &[64, 64], 0.1, device);
    let (first, second) = (weights(1)?, weights(2)?);
    let x = Rng(3).tensor(&[40, 64], 1.0, BF16, device)?;
    let work = || linear(&linear(&x, &first)?, &second).map(|output| vec![output]);
    check_replays(device, 2, work, |rng| randomize(rng, &x))?;

    let cuda = device.as_cuda().expect("a GPU");
    let (graph, scratch) = cuda.capture(|| work().and_then(|_| cuda.scratch(1, device)))?;
    graph.replay()?;
    let decoded = scratch.reinterpret(0, &[64, 64], BF16)?;
    assert_same_bits("the scratch", &decoded, &dequantize(&second, BF16)?);
    Ok(())
}

fn large_stacks_are_decoded_in_batches(device: &Device) -> Result<()> {
    check_layer(Quantization::Q4K, BF16, [2048, 1024, 67, 8], &[300], device)
}
