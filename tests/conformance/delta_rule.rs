//! The gated delta rule, recurrent and chunked.

use proptest::{prelude::*, sample::select};

use crate::support::*;

on_each_kernel_path![
    matches_the_reference,
    any_split_gives_the_one_pass_result,
    packed_sequences_do_not_leak,
    hard_values,
    any_layout_matches,
    random_shapes,
    bad_arguments_leave_the_state_alone,
];

/// Key heads, value heads, the key width and the value width.
type HeadSizes = [usize; 4];

#[derive(Clone)]
struct Case {
    /// q, k, v, log_decay and beta.
    tensors: [Tensor; 5],
    head_order: HeadOrder,
    bounds: Vec<u32>,
    cu_seqlens: Option<Tensor>,
    /// `[N,Hv,dv,dk]`. Runs work on copies of it.
    initial: Tensor,
}

impl Case {
    fn new(
        bounds: &[u32],
        [key_heads, heads, key_width, width]: HeadSizes,
        dtype: DType,
        device: &Device,
    ) -> Result<Self> {
        let (tokens, mut rng) = (bounds[bounds.len() - 1] as usize, Rng(key_width as u64));
        let mut control = |shape: fn(f32) -> f32| {
            let values: Vec<f32> = rng.values(tokens * heads, 1.0).into_iter().map(shape).collect();
            Tensor::from_slice(&values, &[tokens, heads], device)
        };
        let (log_decay, beta) = (control(|x| -0.02 * x * x)?, control(|x| 0.5 + x / 4.0)?);
        let keys = [tokens, key_heads, key_width];
        let (q, k) =
            (rng.tensor(&keys, 1.0, dtype, device)?, rng.tensor(&keys, 2.0, dtype, device)?);
        let is_even = bounds.windows(2).all(|pair| pair[1] - pair[0] == bounds[1]);
        Ok(Self {
            tensors: [
                q,
                k,
                rng.tensor(&[tokens, heads, width], 4.0, dtype, device)?,
                log_decay,
                beta,
            ],
            head_order: if tokens % 2 == 0 { HeadOrder::Grouped } else { HeadOrder::Tiled },
            bounds: bounds.to_vec(),
            cu_seqlens: (!is_even)
                .then(|| Tensor::from_slice(bounds, &[bounds.len()], device))
                .transpose()?,
            initial: rng.tensor(&[bounds.len() - 1, heads, width, key_width], 1.0, F32, device)?,
        })
    }

    fn inputs(&self) -> DeltaRuleInputs<'_> {
        let ([q, k, v, log_decay, beta], cu_seqlens) = (&self.tensors, self.cu_seqlens.as_ref());
        DeltaRuleInputs { q, k, v, log_decay, beta, head_order: self.head_order, cu_seqlens }
    }

    fn map(&self, change: impl Fn(&Tensor) -> Result<Tensor>) -> Result<Self> {
        let changed: Vec<Tensor> = self.tensors.iter().map(change).collect::<Result<_>>()?;
        Ok(Self { tensors: changed.try_into().unwrap(), ..self.clone() })
    }

    /// Replaces element `index` of tensor `which` by `value_at(index, old)`.
    fn edit(&self, which: usize, value_at: impl Fn(usize, &[f32]) -> f32) -> Result<()> {
        let (tensor, old) = (&self.tensors[which], self.tensors[which].to_f32()?);
        let new: Vec<f32> = (0..old.len()).map(|index| value_at(index, &old)).collect();
        copy(&Tensor::from_slice(&new, tensor.shape(), tensor.device())?, tensor)
    }

    /// The reference's outputs and final states.
    fn expected(&self) -> Result<(Vec<f64>, Vec<f64>)> {
        let [count, heads, width, key_width] = self.initial.dims("state")?;
        let sizes = [self.tensors[0].shape()[1], heads, key_width, width];
        let (mut outputs, mut states) = (Vec::new(), f64s(&self.initial));
        let (all, tokens) = (self.tensors.each_ref().map(f64s), self.bounds[count].max(1) as usize);
        for (pair, state) in
            self.bounds.windows(2).zip(states.chunks_mut(heads * width * key_width))
        {
            let [q, k, v, log_decay, beta] = all.each_ref().map(|values| {
                let [start, end] =
                    [pair[0], pair[1]].map(|token| token as usize * (values.len() / tokens));
                &values[start..end]
            });
            let tiled_heads = self.head_order == HeadOrder::Tiled;
            let rule = reference::DeltaRule { q, k, v, log_decay, beta, sizes, tiled_heads };
            outputs.extend(reference::gated_delta_rule(rule, state));
        }
        Ok((outputs, states))
    }

    fn check(&self, layout: Layout) -> Result<()> {
        let (case, (outputs, states)) =
            (self.map(|tensor| relaid(tensor, layout))?, self.expected()?);
        let (inputs, shown) = (case.inputs(), &self.bounds[..self.bounds.len().min(8)]);
        let (dtype, device) = (inputs.q.dtype(), inputs.q.device());
        let what = format!("{:?}, {:?}, bounds {shown:?}", inputs.k, self.head_order);
        let output = Guarded::new(inputs.v.shape(), dtype, layout, device)?;
        let (state, again) = (relaid(&self.initial, layout)?, relaid(&self.initial, layout)?);
        let mut workspace =
            Workspace::new(gated_delta_rule_workspace_bytes(inputs, &state)?, device)?;
        gated_delta_rule_into(inputs, &state, &output.view, &mut workspace)?;
        assert_close(&format!("output, {what}"), &output.view, &outputs);
        assert_within(&format!("state, {what}"), &state, &states, tolerance(dtype));
        output.assert_intact(&what);
        assert_same_bits(
            &format!("a repeat, {what}"),
            &gated_delta_rule(inputs, &again)?,
            &output.view,
        );
        assert_same_bits(&format!("a repeat's state, {what}"), &again, &state);
        Ok(())
    }
}

fn matches_the_reference(device: &Device) -> Result<()> {
    let recurrent: [(&[u32], _); 4] = [
        (&[0, 1], [2, 4, 128, 128]),
        (&[0, 1, 2, 3], [2, 6, 64, 40]),
        (&[0, 8], [1, 1, 256, 5]),
        (&[0, 0], [1, 2, 8, 8]),
    ];
    let chunked: [(&[u32], _); 4] = [
        (&[0, 9], [2, 4, 64, 16]),
        (&[0, 64], [1, 1, 128, 32]),
        (&[0, 330], [2, 4, 128, 40]),
        (&[0, 70, 140], [1, 3, 40, 72]),
    ];
    let odd: [(&[u32], _); 3] =
        [(&[0, 21], [2, 4, 33, 7]), (&[0, 12], [1, 2, 1, 1]), (&[0, 10], [1, 1, 1000, 3])];
    for (bounds, sizes) in recurrent.into_iter().chain(chunked).chain(odd) {
        for dtype in [BF16, F16, F32] {
            Case::new(bounds, sizes, dtype, device)?.check(Layout::Contiguous)?;
        }
    }
    Ok(())
}

fn any_split_gives_the_one_pass_result(device: &Device) -> Result<()> {
    for dtype in DType::FLOATS {
        let case = Case::new(&[0, 70], [1, 2, 128, 32], dtype, device)?;
        let (outputs, states) = case.expected()?;
        for pieces in [&[65, 5][..], &[1, 69], &[1; 70]] {
            let state = relaid(&case.initial.select(0, 0)?, Layout::Contiguous)?;
            let (output, mut first) = (Tensor::empty(&[70, 2, 32], dtype, device)?, 0);
            for &count in pieces {
                let piece = case.map(|tensor| tensor.narrow(0, first, count))?;
                copy(&gated_delta_rule(piece.inputs(), &state)?, &output.narrow(0, first, count)?)?;
                first += count;
            }
            assert_close(&format!("{pieces:?}"), &output, &outputs);
            assert_within(
                &format!("the state after {pieces:?}"),
                &state,
                &states,
                tolerance(dtype),
            );
        }
    }
    Ok(())
}

fn packed_sequences_do_not_leak(device: &Device) -> Result<()> {
    // The last has enough sequences for the widest slices of the chunked kernel.
    let many: Vec<u32> = (0..24).map(|index| index * 20 + index % 3).collect();
    for bounds in [&[0, 5, 5, 12][..], &[0, 0, 63, 63, 64, 200, 200], &many] {
        for dtype in [BF16, F32] {
            let case = Case::new(bounds, [1, 2, 64, 104], dtype, device)?;
            case.check(Layout::Contiguous)?;
            // NaN in every channel of a sequence's first token spoils that sequence alone.
            for tensor in &case.tensors {
                tensor.select(0, bounds[bounds.len() / 2] as usize)?.fill_bytes(0xFF)?;
            }
            case.check(Layout::Contiguous)?;
        }
    }
    Ok(())
}

fn hard_values(device: &Device) -> Result<()> {
    for dtype in DType::FLOATS {
        let new = || Case::new(&[0, 150], [1, 1, 64, 16], dtype, device);
        let strong_decay = new()?;
        strong_decay.edit(3, |token, old| match token {
            0..64 => -20.0,
            100 => f32::NEG_INFINITY,
            _ => old[token],
        })?;
        let similar_keys = new()?;
        similar_keys.edit(1, |index, old| old[index % 64] + 0.3 * old[index])?;
        let zero_keys = new()?;
        zero_keys.edit(1, |index, old| if index / 64 % 5 == 0 { 0.0 } else { old[index] })?;
        zero_keys.edit(2, |index, old| 100.0 * old[index])?;
        [strong_decay, similar_keys, zero_keys]
            .iter()
            .try_for_each(|case| case.check(Layout::Contiguous))?;
    }
    Ok(())
}

fn any_layout_matches(device: &Device) -> Result<()> {
    for layout in LAYOUTS {
        for tokens in [2, 71] {
            Case::new(&[0, tokens], [2, 4, 64, 24], BF16, device)?.check(layout)?;
        }
    }
    Ok(())
}

fn random_shapes(device: &Device) -> Result<()> {
    let (widths, dtypes) = (|| select(&[8, 20, 64, 72, 128][..]), select(&DType::FLOATS[..]));
    let cases =
        (prop::collection::vec(0..80u32, 1..4), 1..3usize, 1..3usize, widths(), widths(), dtypes);
    for_all(8, cases, |(lengths, key_heads, group, key_width, width, dtype)| {
        let bounds: Vec<u32> =
            (0..=lengths.len()).map(|count| lengths[..count].iter().sum()).collect();
        Case::new(&bounds, [key_heads, key_heads * group, key_width, width], dtype, device)?
            .check(Layout::Contiguous)
    });
    Ok(())
}

fn bad_arguments_leave_the_state_alone(device: &Device) -> Result<()> {
    for tokens in [5, 51] {
        let case = Case::new(&[0, 2, tokens as u32], [2, 4, 8, 8], BF16, device)?;
        let (inputs, state) = (case.inputs(), &relaid(&case.initial, Layout::Contiguous)?);
        let run = |inputs| gated_delta_rule(inputs, state);
        let (three_heads, short) = (inputs.v.narrow(1, 0, 3)?, inputs.beta.narrow(0, 0, 1)?);
        assert_refused(
            run(DeltaRuleInputs { v: &three_heads, ..inputs }),
            "a multiple of the 2 heads",
        );
        assert_refused(run(DeltaRuleInputs { k: inputs.v, ..inputs }), "`k` has shape");
        assert_refused(run(DeltaRuleInputs { beta: &short, ..inputs }), "`beta` has shape");
        assert_refused(run(DeltaRuleInputs { cu_seqlens: None, ..inputs }), "divides the");
        assert_refused(
            gated_delta_rule(inputs, &state.narrow(0, 0, 1)?),
            "`cu_seqlens` has shape [3]",
        );
        assert_refused(gated_delta_rule(inputs, &cast(state, BF16)?), "`state` has dtype");
        let mut workspace =
            Workspace::new(gated_delta_rule_workspace_bytes(inputs, state)?, device)?;
        assert_refused(
            gated_delta_rule_into(inputs, state, inputs.q, &mut workspace),
            "`output` has shape",
        );
        for bounds in [[1, 2, tokens], [0, 2, tokens - 1], [0, 2, 1 << 30], [0, -1, tokens]] {
            let (cu_seqlens, output) = (
                Tensor::from_slice(&bounds, &[3], device)?,
                Tensor::zeros(inputs.v.shape(), BF16, device)?,
            );
            let inputs = DeltaRuleInputs { cu_seqlens: Some(&cu_seqlens), ..inputs };
            let outcome = gated_delta_rule_into(inputs, state, &output, &mut workspace);
            if device.is_cpu() {
                assert_refused(outcome, "values that rise from 0");
            } else {
                outcome?;
                assert!(f64s(&output).iter().all(|value| value.is_nan()), "{bounds:?}");
            }
        }
        assert_same_bits("the state", state, &case.initial);
    }
    Ok(())
}

#[cfg(feature = "cuda")]
mod graphs {
    use super::*;
    use crate::graphs::{check_replays, randomize};

    on_cuda![replays_follow_new_inputs_and_bounds];

    fn replays_follow_new_inputs_and_bounds(device: &Device) -> Result<()> {
        for tokens in [7, 201] {
            let case = Case::new(&[0, 3, tokens], [1, 2, 128, 64], BF16, device)?;
            let work = || {
                let state = Tensor::empty(case.initial.shape(), F32, device)?;
                copy(&case.initial, &state)?;
                Ok(vec![gated_delta_rule(case.inputs(), &state)?, state])
            };
            check_replays(device, 4, work, |rng| {
                let bounds = [0, rng.below(tokens as usize) as u32, tokens];
                case.cu_seqlens.as_ref().unwrap().write_slice(&bounds)?;
                randomize(rng, &case.tensors[1])
            })?;
        }
        Ok(())
    }
}

mod large {
    use super::*;

    on_each_device![long_and_wide];

    fn long_and_wide(device: &Device) -> Result<()> {
        Case::new(&[0, 8192], [1, 2, 128, 32], BF16, device)?.check(Layout::Contiguous)?;
        Case::new(&[0, 200], [16, 32, 128, 128], F16, device)?.check(Layout::Contiguous)?;
        Case::new(&[0, 1], [33_000, 66_000, 4, 2], BF16, device)?.check(Layout::Contiguous)
    }
}
