//! The same bits on every run, in every batch and on every kernel path.

use crate::support::*;

on_each_kernel_path![
    a_token_has_the_same_bits_in_any_batch,
    a_step_repeats_exactly,
    a_nan_token_changes_no_other
];

/// Slices of the case's tokens give the bits that they have in the whole training batch.
fn check_batches(case: &LayerCase, batches: &[usize]) -> Result<()> {
    let layer = case.layer()?;
    let (whole, _) = layer.forward(&case.tokens)?;
    for &count in batches {
        let start = (case.sizes[0] - count).min(count / 2 + 5);
        let (tokens, expected) =
            (case.tokens.narrow(0, start, count)?, whole.narrow(0, start, count)?);
        let what = format!("{count} tokens of {}", case.describe());
        assert_same_bits(&format!("training, {what}"), &layer.forward(&tokens)?.0, &expected);
        assert_same_bits(&format!("inference, {what}"), &layer.infer(&tokens)?, &expected);
    }
    Ok(())
}

fn a_token_has_the_same_bits_in_any_batch(device: &Device) -> Result<()> {
    for (dtype, sizes) in
        [(BF16, [140, 192, 128, 8, 3]), (F16, [140, 136, 72, 40, 6]), (F32, [140, 67, 33, 5, 2])]
    {
        check_batches(
            &LayerCase::new(sizes, dtype, device)?,
            &[1, 2, 3, 4, 8, 9, 16, 17, 64, 65, 140],
        )?;
    }
    check_batches(&LayerCase::new([20, 2312, 24, 4, 2], BF16, device)?, &[1, 5, 16])
}

fn a_step_repeats_exactly(device: &Device) -> Result<()> {
    for dtype in [BF16, F32] {
        let case = LayerCase::new([300, 72, 40, 5, 3], dtype, device)?;
        let first = case.step()?;
        // Without the fills in between, each kernel may start before the last one has ended.
        let unpoisoned =
            case.map(|tensor| tensor.to_device(&retuned(device, |tuning| tuning.poison = false)))?;
        for _ in 0..3 {
            assert_same_step("a repeat", &unpoisoned.step()?, &first);
        }
    }
    Ok(())
}

fn a_nan_token_changes_no_other(device: &Device) -> Result<()> {
    for tokens in [3, 100] {
        let case = LayerCase::new([tokens, 64, 64, 8, 2], BF16, device)?;
        let mut expected = f64s(&case.layer()?.infer(&case.tokens)?);
        case.tokens.select(0, 1)?.fill_bytes(0xFF)?;
        expected[64..128].fill(f64::NAN);
        assert_near("the output", &case.layer()?.infer(&case.tokens)?, &expected, 0.0);
    }
    Ok(())
}

#[test]
fn the_number_of_cpu_threads_changes_no_bit() -> Result<()> {
    let case = LayerCase::new([300, 136, 72, 5, 3], BF16, &cpu(None))?;
    let on_threads = |count| {
        let pool = rayon::ThreadPoolBuilder::new().num_threads(count).build().unwrap();
        pool.install(|| case.step())
    };
    assert_same_step("7 threads", &on_threads(7)?, &on_threads(1)?);
    Ok(())
}

mod tiles {
    use super::*;

    on_cuda![every_tile_is_right_and_gives_the_same_output];

    /// Three multiprocessors make each persistent block take several tiles.
    fn every_tile_is_right_and_gives_the_same_output(device: &Device) -> Result<()> {
        let hopper = |features| {
            [8, 16, 24, 32, 48, 64, 96, 128, 160, 192, 256]
                .map(|rows| GemmPath::Hopper { features, rows })
        };
        let paths = [GemmPath::Portable].into_iter().chain(hopper(128)).chain(hopper(256));
        let cases = [BF16, F16].map(|dtype| LayerCase::new([410, 264, 136, 3, 2], dtype, device));
        for (index, gemm_path) in paths.enumerate() {
            let case = cases[index % 3 / 2].clone()?;
            let sm_budget = (index % 2 == 0).then_some(3);
            let tuning = Tuning { gemm_path, sm_budget, ..device.tuning() };
            let forced = case.map(|tensor| Ok(tensor.with_tuning(tuning)))?;
            let (output, tape) = forced.layer()?.forward(&forced.tokens)?;
            forced.check_tape(&output, &tape)?;
            assert_same_bits(&forced.describe(), &output, &case.layer()?.infer(&case.tokens)?);
        }
        Ok(())
    }
}

mod large {
    use super::*;

    on_cuda![real_shapes_have_the_same_bits_at_every_batch_size];

    fn real_shapes_have_the_same_bits_at_every_batch_size(device: &Device) -> Result<()> {
        let batches: Vec<usize> = (1..=18)
            .chain([31, 32, 33, 63, 64, 65, 127, 128, 129, 256, 511, 513, 1024, 2049])
            .collect();
        let shapes = [
            (BF16, [4100, 1024, 512, 32, 8]),
            (F16, [4100, 1536, 256, 128, 6]),
            (BF16, [2100, 2048, 64, 256, 10]),
        ];
        for (dtype, sizes) in shapes {
            let case =
                LayerCase::new(sizes, dtype, &retuned(device, |tuning| tuning.poison = false))?;
            check_batches(&case, &batches)?;
            let first = case.step()?;
            assert_same_step("a repeat", &case.step()?, &first);

            // The reference is too slow here, so the other kernel family checks the gradients.
            let tuning = Tuning { gemm_path: GemmPath::Portable, ..device.tuning() };
            let portable = case.map(|tensor| Ok(tensor.with_tuning(tuning)))?.step()?;
            assert_same_bits("the portable output", &portable[0], &first[0]);
            for (portable, first) in portable.iter().zip(&first).skip(1) {
                let last = |tensor: &Tensor| tensor.narrow(0, tensor.shape()[0] - 4, 4);
                assert_close("a portable gradient", &last(portable)?, &f64s(&last(first)?));
            }
        }
        Ok(())
    }
}

mod ties {
    use super::*;

    on_each_device![tied_and_unrankable_logits_route_alike_in_any_batch];

    /// A few tokens rank their experts another way, which gives up when many logits tie.
    fn tied_and_unrankable_logits_route_alike_in_any_batch(device: &Device) -> Result<()> {
        for (experts, top_k) in [(8, 8), (40, 6), (300, 10), (600, 40)] {
            let case = LayerCase::new([24, 16, 8, experts, top_k], BF16, device)?;
            let logit = |index: usize| match (index / experts, index % experts) {
                (0, _) => 0.0,
                (1, expert) => (expert % 3) as f32,
                (2, expert) => [f32::NEG_INFINITY, -0.0][usize::from(expert == 5)],
                (3, expert) => [1.0, f32::NAN][usize::from(expert == 2)],
                (4, _) => f32::NEG_INFINITY,
                (token, expert) => (expert * token % 23) as f32,
            };
            let logits: Vec<f32> = (0..24 * experts).map(logit).collect();
            let logits = Tensor::from_slice(&logits, &[24, experts], device)?;
            let options = RoutingOptions { top_k, renormalize: experts != 40 };
            let whole = case.experts()?.forward(&case.tokens, &logits, options)?;
            for (start, count) in (0..7).map(|start| (start, 1)).chain([(1, 3)]) {
                let part = |tensor: &Tensor| tensor.narrow(0, start, count);
                let alone =
                    case.experts()?.forward(&part(&case.tokens)?, &part(&logits)?, options)?;
                assert_near(
                    &format!("token {start} of {experts}"),
                    &alone,
                    &f64s(&part(&whole)?),
                    0.0,
                );
            }
        }
        Ok(())
    }
}
