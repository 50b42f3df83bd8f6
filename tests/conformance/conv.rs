//! The causal convolution: its states, its splits and its packed sequences.

use proptest::prelude::*;

use crate::support::*;

on_each_kernel_path![matches_the_reference];

mod default_path {
    use super::*;

    on_each_device![
        any_split_has_the_same_bits,
        packed_sequences_do_not_leak,
        random_packings_match_the_reference,
        views_match_their_copies,
        bad_calls_leave_the_state
    ];
}

struct Case {
    x: Tensor,
    weight: Tensor,
    states: Vec<f32>,
    state_shape: [usize; 3],
}

impl Case {
    fn new(
        [tokens, channels, taps, sequences]: [usize; 4],
        dtype: DType,
        device: &Device,
    ) -> Result<Self> {
        let (mut rng, state_shape) = (Rng(tokens as u64), [sequences, channels, taps - 1]);
        let x = rng.tensor(&[tokens, channels], 1.0, dtype, device)?;
        let weight =
            rng.tensor(&[channels, taps], 0.7, if tokens % 2 == 0 { dtype } else { F32 }, device)?;
        Ok(Self { x, weight, states: rng.values(state_shape.iter().product(), 1.0), state_shape })
    }

    fn fresh_states(&self) -> Result<Tensor> {
        Tensor::from_slice(&self.states, &self.state_shape, self.x.device())
    }

    /// Runs sequences with these `bounds`, which are passed only if `packed`.
    #[track_caller]
    fn check(&self, bounds: &[u32], packed: bool) -> Result<()> {
        let (states, [channels, taps]) = (self.fresh_states()?, self.weight.dims("weight")?);
        let cu_seqlens = Tensor::from_slice(bounds, &[bounds.len()], self.x.device())?;
        let output =
            causal_conv1d_silu(&self.x, &self.weight, &states, packed.then_some(&cu_seqlens))?;
        let (x, weight, mut expected_states) =
            (f64s(&self.x), f64s(&self.weight), widen(&self.states));
        let mut expected = Vec::new();
        for (sequence, ends) in bounds.windows(2).enumerate() {
            let state =
                &mut expected_states[sequence * channels * (taps - 1)..][..channels * (taps - 1)];
            let x = &x[ends[0] as usize * channels..ends[1] as usize * channels];
            expected.extend(reference::causal_conv1d_silu(x, &weight, taps, state));
        }
        assert_close(&format!("{taps} taps on {bounds:?}"), &output, &expected);
        assert_near("states", &states, &expected_states, 0.0);
        Ok(())
    }
}

fn matches_the_reference(device: &Device) -> Result<()> {
    for dtype in DType::FLOATS {
        for [length, channels, taps, sequences] in [
            [0, 8, 4, 1],
            [1, 1100, 4, 5],
            [2, 16, 4, 3],
            [3, 16, 4, 2],
            [4, 16, 4, 2],
            [150, 1100, 4, 1],
            [37, 12, 3, 2],
            [37, 12, 2, 2],
            [20, 12, 1, 1],
            [131, 7, 4, 1],
            [45, 8, 21, 3],
            [4, 66_000, 4, 1],
        ] {
            let bounds: Vec<u32> =
                (0..=sequences).map(|sequence| (sequence * length) as u32).collect();
            Case::new([length * sequences, channels, taps, sequences], dtype, device)?
                .check(&bounds, false)?;
        }
    }
    Ok(())
}

fn any_split_has_the_same_bits(device: &Device) -> Result<()> {
    for (taps, dtype) in [(4, BF16), (4, F32), (6, F16)] {
        let case = Case::new([70, 24, taps, 1], dtype, device)?;
        let whole_state = case.fresh_states()?.select(0, 0)?;
        let whole = causal_conv1d_silu(&case.x, &case.weight, &whole_state, None)?;
        for lengths in [&[65, 5][..], &[1, 69], &[1; 70], &[2, 0, 68]] {
            let (state, mut start) = (case.fresh_states()?.select(0, 0)?, 0);
            for &length in lengths {
                let part = causal_conv1d_silu(
                    &case.x.narrow(0, start, length)?,
                    &case.weight,
                    &state,
                    None,
                )?;
                assert_same_bits("a part", &part, &whole.narrow(0, start, length)?);
                start += length;
            }
            assert_same_bits("the state", &state, &whole_state);
        }
    }
    Ok(())
}

fn packed_sequences_do_not_leak(device: &Device) -> Result<()> {
    let case = Case::new([12, 16, 4, 3], F32, device)?;
    case.check(&[0, 5, 5, 12], true)?;
    // NaN in the first sequence must not reach the last.
    case.x.narrow(0, 2, 3)?.fill_bytes(0xFF)?;
    case.check(&[0, 5, 5, 12], true)
}

fn random_packings_match_the_reference(device: &Device) -> Result<()> {
    let lengths = prop::collection::vec(prop_oneof![0..5u32, 0..140u32], 1..7);
    for_all(32, (lengths, 4..20usize, 1..7usize, 0..3usize), |(lengths, channels, taps, dtype)| {
        let bounds: Vec<u32> =
            (0..=lengths.len()).map(|count| lengths[..count].iter().sum()).collect();
        let sizes = [bounds[lengths.len()] as usize, 2 * channels, taps, lengths.len()];
        Case::new(sizes, DType::FLOATS[dtype], device)?.check(&bounds, true)
    });
    Ok(())
}

fn views_match_their_copies(device: &Device) -> Result<()> {
    let case = Case::new([42, 24, 4, 2], BF16, device)?;
    let expected_states = case.fresh_states()?;
    let expected = causal_conv1d_silu(&case.x, &case.weight, &expected_states, None)?;
    for layout in LAYOUTS {
        let (states, output) = (
            relaid(&case.fresh_states()?, layout)?,
            Guarded::new(&[42, 24], BF16, layout, device)?,
        );
        causal_conv1d_silu_into(
            &relaid(&case.x, layout)?,
            &relaid(&case.weight, layout)?,
            &states,
            None,
            &output.view,
        )?;
        assert_same_bits("output", &output.view, &expected);
        assert_same_bits("states", &states, &expected_states);
        output.assert_intact("output");
    }
    Ok(())
}

fn bad_calls_leave_the_state(device: &Device) -> Result<()> {
    let case @ Case { x, weight, .. } =
        &Case::new([40, 8, 4, 2], F16, &retuned(device, |tuning| tuning.poison = false))?;
    let (states, zeros) =
        (case.fresh_states()?, |shape: &[usize], dtype| Tensor::zeros(shape, dtype, device));
    for bounds in [[1, 5, 40], [0, 41, 40], [0, 5, 39], [0, -1, 40], [0, 5, i32::MAX]] {
        let outcome = causal_conv1d_silu(
            x,
            weight,
            &states,
            Some(&Tensor::from_slice(&bounds, &[3], device)?),
        );
        if device.is_cpu() {
            assert_refused(outcome, "`cu_seqlens`");
        } else {
            assert_near("the output of bad bounds", &outcome?, &[f64::NAN; 320], 0.0);
        }
    }
    assert_refused(
        causal_conv1d_silu(x, weight, &states, Some(&zeros(&[4], U32)?)),
        "`cu_seqlens` has shape [4]",
    );
    assert_refused(
        causal_conv1d_silu(&x.narrow(0, 0, 39)?, weight, &states, None),
        "divides the 39 tokens",
    );
    assert_refused(
        causal_conv1d_silu(x, &zeros(&[8, 3], F16)?, &states, None),
        "`state` has shape [2, 8, 3]",
    );
    assert_refused(
        causal_conv1d_silu(x, &zeros(&[9, 4], F16)?, &states, None),
        "`weight` has shape [9, 4]",
    );
    assert_refused(causal_conv1d_silu(x, &zeros(&[8, 0], F16)?, &states, None), "1 to 256 taps");
    assert_refused(
        causal_conv1d_silu(x, weight, &zeros(&[8, 3], F16)?, None),
        "`state` has dtype f16",
    );
    assert_refused(
        causal_conv1d_silu_into(x, weight, &states, None, &zeros(&[40, 8], F32)?),
        "`output` has dtype f32",
    );
    assert_refused(causal_conv1d_silu_into(x, weight, &states, None, x), "overlaps");
    assert_same_bits("states", &states, &case.fresh_states()?);
    Ok(())
}
