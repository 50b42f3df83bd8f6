//! The load-balancing loss, the z-loss and the load of each expert.

use crate::{dispatch::ids_with_gaps, support::*};

on_each_kernel_path![
    even_routing_gives_k,
    they_match_the_reference,
    their_gradient_joins_the_layers,
    bad_arguments_are_refused
];

fn even_routing_gives_k(device: &Device) -> Result<()> {
    let ids = Tensor::from_slice(&[0i64, 1, 2, 3], &[2, 2], device)?;
    for scoring in [RouterScoring::Softmax, RouterScoring::Sigmoid] {
        let losses = router_losses(&Tensor::zeros(&[2, 4], BF16, device)?, &ids, scoring, None)?;
        assert_near("the losses", losses.values(), &[2.0, 4f64.ln().powi(2)], 1e-6);
        assert_zeros(
            "the balance's gradient",
            &losses.backward(&Tensor::from_slice(&[1f32, 0.], &[2], device)?)?,
        );
    }
    Ok(())
}

fn they_match_the_reference(device: &Device) -> Result<()> {
    let mut turns = DType::FLOATS.into_iter().cycle().zip(LAYOUTS.into_iter().cycle());
    // Tokens, experts, k, and one token in how many is padding.
    for [tokens, experts, top_k, padding] in [
        [0, 4, 2, 0],
        [5, 3, 1, 1],
        [1, 40, 6, 0],
        [77, 144, 40, 3],
        [9, 4096, 8, 4],
        [8300, 5, 2, 7],
    ] {
        for scoring in [RouterScoring::Softmax, RouterScoring::Sigmoid] {
            let ((dtype, layout), mut rng) = (turns.next().unwrap(), Rng(tokens as u64));
            let real: Vec<bool> =
                (0..tokens).map(|token| padding == 0 || token % padding != 0).collect();
            let mut values = rng.values(tokens * experts, 2.0);
            values[..experts.min(tokens)].iter_mut().for_each(|value| *value -= 60.0);
            values
                .chunks_mut(experts)
                .zip(&real)
                .filter(|pair| !pair.1)
                .for_each(|(row, _)| row.fill(f32::NAN));
            let logits =
                relaid(&Tensor::from_f32(&values, &[tokens, experts], dtype, device)?, layout)?;
            let ids = ids_with_gaps(&mut rng, tokens * top_k, experts, 9);
            let mask = Tensor::from_slice(
                &real.iter().map(|&real| u8::from(real)).collect::<Vec<_>>(),
                &[tokens],
                device,
            )?;
            let id_tensor = Tensor::from_slice(&ids, &[tokens, top_k], device)?;
            let run =
                || router_losses(&logits, &id_tensor, scoring, Some(&mask).filter(|_| padding > 0));

            let options =
                reference_options(RouterWeightOptions { scoring, renormalize: false, scale: 1.0 });
            let expected =
                reference::router_losses(&f64s(&logits), experts, &ids, options.scoring, &real);
            let (losses, what) = (run()?, format!("{scoring:?} of {logits:?}"));
            assert_indices(&what, &losses.tokens_per_expert()?, &expected.tokens_per_expert);
            assert_same_bits(&what, run()?.values(), losses.values());
            for (index, grad) in [[1f32, 0.], [0., 1.]].iter().enumerate() {
                assert_close(
                    &what,
                    &losses.values().narrow(0, index, 1)?,
                    &expected.values[index..][..1],
                );
                assert_close(
                    &what,
                    &losses.backward(&Tensor::from_slice(grad, &[2], device)?)?,
                    &expected.gradients[index],
                );
            }
        }
    }
    Ok(())
}

fn their_gradient_joins_the_layers(device: &Device) -> Result<()> {
    for dtype in [F32, BF16] {
        let case = LayerCase::new([30, 40, 24, 6, 2], dtype, device)?;
        let (_, tape) = case.layer()?.forward(&case.tokens)?;
        let logits =
            tape.losses(None)?.backward(&Tensor::from_slice(&[300f32, 20.], &[2], device)?)?;
        let all = tape.backward_with(
            &case.grad,
            GradientRequest { logits: Some(&logits), ..Default::default() },
        )?;

        let (ids, tokens, router) =
            (ids_of(tape.routing().expert_indices()), f64s(&case.tokens), f64s(&case.router));
        let exact = case.with_reference(|layer| layer.logits(&tokens));
        let [balance, z] =
            reference::router_losses(&exact, 6, &ids, reference::Scoring::Softmax, &[true; 30])
                .gradients;
        let mut expected = case.expected(&ids).1.clone();
        for (place, channel) in
            (0..30 * 6).flat_map(|place| (0..40).map(move |channel| (place, channel)))
        {
            let (grad, token, expert) = (
                300.0 * balance[place] + 20.0 * z[place],
                place / 6 * 40 + channel,
                place % 6 * 40 + channel,
            );
            expected.tokens[token] += grad * router[expert];
            expected.router[expert] += grad * tokens[token];
        }
        assert_close("the tokens' gradient", &all.tokens.unwrap(), &expected.tokens);
        assert_close("the router's gradient", &all.router.unwrap(), &expected.router);
    }
    Ok(())
}

fn bad_arguments_are_refused(device: &Device) -> Result<()> {
    let case = LayerCase::new([3, 16, 8, 4, 2], BF16, device)?;
    let ((_, tape), zeros) = (case.layer()?.forward(&case.tokens)?, |shape: &[usize], dtype| {
        Tensor::zeros(shape, dtype, device)
    });
    assert_refused(tape.losses(Some(&zeros(&[4], U8)?)), "`mask` has shape [4]");
    assert_refused(tape.losses(Some(&zeros(&[3], F32)?)), "`mask` has dtype f32");
    assert_refused(tape.losses(None)?.backward(&zeros(&[1], F32)?), "`grad` has shape [1]");
    assert_refused(
        router_losses(&zeros(&[3, 4], F32)?, &zeros(&[3, 2], F32)?, RouterScoring::Softmax, None),
        "`ids`",
    );
    let (wrong, sum) = (zeros(&[3, 5], F32)?, zeros(&[4, 16, 8], F32)?);
    let request = GradientRequest {
        logits: Some(&wrong),
        down: WeightGradient::Accumulate(&sum),
        ..Default::default()
    };
    assert_refused(tape.backward_with(&case.grad, request), "`logits` has shape [3, 5]");
    assert_zeros("a buffer of a refused call", &sum);
    Ok(())
}
