//! Tensors of more than 2^31 and 2^32 elements.

use crate::support::*;

on_cuda![the_tail_of_a_huge_batch, the_last_of_a_huge_stack, rows_past_four_billion_elements];
instances!(
    #[ignore = "needs 20 GB of memory"]
    cpu,
    cpu(None),
    the_tail_of_a_huge_batch,
    the_last_of_a_huge_stack,
    rows_past_four_billion_elements
);

/// `count` rows of zeros that end in `tail`.
fn ending_in(tail: &Tensor, count: usize) -> Result<Tensor> {
    let shape = [&[count], &tail.shape()[1..]].concat();
    let whole = Tensor::zeros(&shape, tail.dtype(), tail.device())?;
    copy(tail, &last(&whole, tail.shape()[0])?).map(|()| whole)
}

fn last(tensor: &Tensor, count: usize) -> Result<Tensor> {
    tensor.narrow(0, tensor.shape()[0] - count, count)
}

fn the_tail_of_a_huge_batch(device: &Device) -> Result<()> {
    let tail = LayerCase::new([40, 64, 1024, 8, 8], BF16, device)?;
    let (tokens, grad) = (ending_in(&tail.tokens, 131_200)?, ending_in(&tail.grad, 131_200)?);
    let [output, grad_tokens, weights @ ..] = LayerCase { tokens, grad, ..tail.clone() }.step()?;
    let [alone, alone_tokens, alone_weights @ ..] = tail.step()?;
    assert_same_bits("output", &last(&output, 40)?, &alone);
    assert_close("tokens' gradient", &last(&grad_tokens, 40)?, &f64s(&alone_tokens));
    for (huge, alone) in weights.iter().zip(&alone_weights) {
        assert_close("a weight's gradient", huge, &f64s(alone));
    }
    Ok(())
}

fn the_last_of_a_huge_stack(device: &Device) -> Result<()> {
    let one = LayerCase::new([5, 2048, 2048, 1, 1], BF16, device)?;
    let step = |count: usize| {
        let experts = SwiGluExperts::from_fused(
            ending_in(&one.gate_up, count)?,
            ending_in(&one.down, count)?,
        )?;
        let plan = crate::dispatch::plan_for(&[count as i64 - 1; 5], 1, count, device)?;
        let (output, tape) = experts.forward_training(&one.tokens, &plan)?;
        let gradients = tape.backward(&one.grad, ExpertsRequest::default())?;
        let (gate_up, down) = (gradients.gate_up.unwrap(), gradients.down.unwrap());
        Ok::<_, Error>([
            output,
            gradients.tokens.unwrap().sum(None)?,
            last(&gate_up, 1)?,
            last(&down, 1)?,
        ])
    };
    for (huge, alone) in step(513)?.iter().zip(&step(1)?) {
        assert_same_bits("the last expert", huge, alone);
    }
    Ok(())
}

fn rows_past_four_billion_elements(device: &Device) -> Result<()> {
    let tail = Rng(1).tensor(&[3, 4096], 1.0, BF16, device)?;
    let run = |tokens: &Tensor| {
        let logits = Tensor::zeros(&[tokens.shape()[0], 8], F32, device)?;
        let dispatched =
            route(&logits, RoutingOptions { top_k: 8, renormalize: true })?.dispatch(tokens)?;
        let gradients = dispatched.combine_backward(dispatched.values(), tokens)?;
        Ok::<_, Error>([
            dispatched.combine(dispatched.values())?,
            gradients.dexpert,
            gradients.dweights,
        ])
    };
    for (huge, alone) in run(&ending_in(&tail, 131_200)?)?.iter().zip(&run(&tail)?) {
        assert_same_bits("the last rows", &last(huge, 3)?, &last(alone, 3)?);
    }
    Ok(())
}
