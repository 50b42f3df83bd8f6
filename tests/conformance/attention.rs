//! Causal attention, from the start and from a KV cache.

use proptest::sample::select;

use crate::support::*;

on_each_kernel_path![
    prefill_matches_the_reference,
    decoding_matches_the_reference,
    odd_widths_and_any_layout,
    extreme_scores_stay_finite,
    a_length_out_of_range_has_its_stated_result,
    random_shapes,
    bad_arguments_are_refused,
];

/// The queries' tokens, the context's length, and the cache's capacity.
type Lengths = [usize; 3];
/// Query heads, KV heads and the width.
type HeadSizes = [usize; 3];

struct Case {
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    length: Tensor,
}

impl Case {
    /// The cache holds NaN past the context.
    fn new(
        [tokens, context, capacity]: Lengths,
        [heads, kv_heads, width]: HeadSizes,
        dtype: DType,
        device: &Device,
    ) -> Result<Self> {
        let mut rng = Rng((tokens + context) as u64);
        let mut cache = || {
            let mut values = rng.values(context * kv_heads * width, 1.0);
            values.resize(capacity * kv_heads * width, f32::NAN);
            Tensor::from_f32(&values, &[capacity, kv_heads, width], dtype, device)
        };
        let (keys, values) = (cache()?, cache()?);
        let length = Tensor::from_slice(&[context as u32], &[1], device)?;
        Ok(Self {
            q: rng.tensor(&[tokens, heads, width], 2.0, dtype, device)?,
            keys,
            values,
            length,
        })
    }

    fn cache(&self) -> KeyValues<'_> {
        KeyValues { keys: &self.keys, values: &self.values, length: Some(&self.length) }
    }

    /// The reference's result for `count` tokens from `first` on.
    fn expected(&self, first: usize, count: usize) -> Result<Vec<f64>> {
        let [tokens, heads, width] = self.q.dims("q")?;
        let seen = u32s(&self.length)[0] as usize - (tokens - first - count);
        let (keys, values) = (self.keys.narrow(0, 0, seen)?, self.values.narrow(0, 0, seen)?);
        let (q, sizes) = (self.q.narrow(0, first, count)?, [heads, self.keys.shape()[1], width]);
        Ok(reference::causal_gqa(&f64s(&q), &f64s(&keys), &f64s(&values), sizes))
    }

    fn check(&self, layout: Layout) -> Result<()> {
        let (q, device) = (&relaid(&self.q, layout)?, self.q.device());
        let (keys, values) = (&relaid(&self.keys, layout)?, &relaid(&self.values, layout)?);
        let cache = KeyValues { keys, values, ..self.cache() };
        let what = format!("{q:?} over {:?} of {keys:?}", u32s(&self.length));
        let output = Guarded::new(q.shape(), q.dtype(), layout, device)?;
        let mut workspace = Workspace::new(causal_gqa_workspace_bytes(q, cache)?, device)?;
        causal_gqa_into(q, cache, &output.view, &mut workspace)?;
        assert_close(&what, &output.view, &self.expected(0, q.shape()[0])?);
        output.assert_intact(&what);
        assert_same_bits(&format!("a repeat of {what}"), &causal_gqa(q, cache)?, &output.view);
        Ok(())
    }
}

/// Takes the dtypes in turn, and each of them on a GPU, where they run different kernels.
fn check_all(cases: &[(Lengths, HeadSizes)], device: &Device) -> Result<()> {
    for (index, &(lengths, heads)) in cases.iter().enumerate() {
        for dtype in [BF16, F16, F32].into_iter().cycle().skip(index).take(if device.is_cpu() {
            1
        } else {
            3
        }) {
            Case::new(lengths, heads, dtype, device)?.check(Layout::Contiguous)?;
        }
    }
    Ok(())
}

fn prefill_matches_the_reference(device: &Device) -> Result<()> {
    let cases = [
        ([129, 129, 129], [1, 1, 64]),
        ([150, 150, 170], [2, 2, 128]),
        ([140, 140, 140], [2, 1, 256]),
        ([70, 430, 500], [2, 1, 256]),
        ([260, 700, 701], [4, 2, 64]),
        ([50, 300, 320], [3, 1, 128]),
        ([0, 5, 8], [4, 2, 64]),
    ];
    check_all(&cases, device)
}

fn decoding_matches_the_reference(device: &Device) -> Result<()> {
    let cases = [
        ([1, 1, 1], [16, 2, 256]),
        ([1, 1, 300], [4, 4, 64]),
        ([1, 1100, 1200], [16, 2, 256]),
        ([1, 4500, 4500], [2, 1, 64]),
        ([2, 260, 300], [6, 3, 20]),
        ([4, 130, 130], [2, 2, 72]),
        ([3, 77, 90], [14, 2, 128]),
        ([16, 40, 64], [8, 1, 64]),
        ([1, 300, 300], [70, 70, 64]),
    ];
    check_all(&cases, device)
}

fn odd_widths_and_any_layout(device: &Device) -> Result<()> {
    let cases = [
        ([9, 40, 41], [2, 1, 1]),
        ([70, 70, 70], [2, 1, 33]),
        ([2, 50, 60], [2, 2, 300]),
        ([70, 90, 99], [2, 1, 80]),
        ([2, 90, 99], [2, 1, 200]),
    ];
    check_all(&cases, device)?;
    for layout in LAYOUTS {
        for tokens in [2, 40] {
            Case::new([tokens, 60, 64], [8, 2, 64], BF16, device)?.check(layout)?;
        }
    }
    Ok(())
}

fn extreme_scores_stay_finite(device: &Device) -> Result<()> {
    for tokens in [1, 140] {
        let mut case = Case::new([tokens, 600, 600], [2, 1, 64], BF16, device)?;
        case.q = Rng(1).tensor(case.q.shape(), 100.0, BF16, device)?;
        case.check(Layout::Contiguous)?;
    }
    Ok(())
}

fn a_length_out_of_range_has_its_stated_result(device: &Device) -> Result<()> {
    for (tokens, dtype) in [(4, BF16), (200, BF16), (200, F32)] {
        let case = Case::new([tokens, 210, 210], [2, 1, 64], dtype, device)?;
        let whole = causal_gqa(&case.q, KeyValues { length: None, ..case.cache() })?;
        case.length.write_slice(&[u32::MAX])?;
        assert_same_bits("a length over the capacity", &causal_gqa(&case.q, case.cache())?, &whole);
        case.length.write_slice(&[0u32])?;
        assert_zeros("no context", &causal_gqa(&case.q, case.cache())?);
        case.length.write_slice(&[3u32])?;
        let output = causal_gqa(&case.q, case.cache())?;
        assert_zeros("tokens before the context", &output.narrow(0, 0, tokens - 3)?);
        assert_close(
            "the others",
            &output.narrow(0, tokens - 3, 3)?,
            &case.expected(tokens - 3, 3)?,
        );
    }
    Ok(())
}

fn random_shapes(device: &Device) -> Result<()> {
    let widths = select(&[8, 20, 64, 96, 128, 256][..]);
    let cases = (
        1..90usize,
        0..120usize,
        0..9usize,
        1..3usize,
        1..5usize,
        widths,
        select(&DType::FLOATS[..]),
    );
    for_all(8, cases, |(tokens, earlier, spare, kv_heads, group, width, dtype)| {
        let lengths = [tokens, tokens + earlier, tokens + earlier + spare];
        Case::new(lengths, [kv_heads * group, kv_heads, width], dtype, device)?
            .check(Layout::Sliced)
    });
    Ok(())
}

fn bad_arguments_are_refused(device: &Device) -> Result<()> {
    let case = Case::new([3, 5, 5], [4, 2, 8], F32, device)?;
    let (q, cache) = (&case.q, case.cache());
    assert_refused(causal_gqa(&q.narrow(1, 0, 3)?, cache), "heads that divides the 3 of `q`");
    assert_refused(causal_gqa(&q.narrow(2, 0, 4)?, cache), "`keys` has shape [5, 2, 8]");
    assert_refused(causal_gqa(&cast(q, F16)?, cache), "`keys` has dtype f32");
    let short = &case.keys.narrow(0, 0, 2)?;
    assert_refused(causal_gqa(q, KeyValues { values: short, ..cache }), "`values` has shape");
    assert_refused(
        causal_gqa(q, KeyValues { keys: short, values: short, ..cache }),
        "at least the 3 tokens",
    );
    assert_refused(causal_gqa(q, KeyValues { length: Some(short), ..cache }), "`length` has dtype");
    let mut workspace = Workspace::new(causal_gqa_workspace_bytes(q, cache)?, device)?;
    assert_refused(causal_gqa_into(q, cache, short, &mut workspace), "`output` has shape");
    assert_refused(causal_gqa_into(q, cache, q, &mut workspace), "overlaps");
    Ok(())
}

#[cfg(feature = "cuda")]
mod graphs {
    use super::*;
    use crate::graphs::{check_replays, randomize};

    on_cuda![one_graph_serves_every_length];

    fn one_graph_serves_every_length(device: &Device) -> Result<()> {
        for tokens in [1, 40] {
            let case = Case::new([tokens, 900, 900], [8, 2, 128], BF16, device)?;
            let work = || Ok(vec![causal_gqa(&case.q, case.cache())?]);
            check_replays(device, 5, work, |rng| {
                case.length.write_slice(&[40 + rng.below(860) as u32])?;
                randomize(rng, &case.q)
            })?;
        }
        Ok(())
    }
}

mod large {
    use super::*;

    on_each_device![more_heads_than_a_grid_has_rows];

    fn more_heads_than_a_grid_has_rows(device: &Device) -> Result<()> {
        Case::new([2, 3, 3], [66_000, 33_000, 8], BF16, device)?.check(Layout::Contiguous)
    }

    mod real_sizes {
        use super::*;

        on_cuda![long_contexts, a_cache_past_four_billion_elements];

        fn long_contexts(device: &Device) -> Result<()> {
            for lengths @ [tokens, ..] in [[1, 32_000, 32_768], [2050, 4000, 4096]] {
                let case = Case::new(lengths, [16, 2, 256], BF16, device)?;
                let output = causal_gqa(&case.q, case.cache())?;
                for token in [0, tokens / 3, tokens - 1] {
                    assert_close(
                        "a token",
                        &output.narrow(0, token, 1)?,
                        &case.expected(token, 1)?,
                    );
                }
                let tuning = Tuning { gemm_path: GemmPath::Portable, ..device.tuning() };
                let portable = causal_gqa(&case.q.with_tuning(tuning), case.cache())?;
                assert_close("the portable kernel", &portable, &f64s(&output));
            }
            Ok(())
        }

        fn a_cache_past_four_billion_elements(device: &Device) -> Result<()> {
            let buffer = Tensor::empty(&[260, 1 << 24], BF16, device)?;
            let spread = |first| buffer.as_strided(&[260, 1, 64], &[1 << 24, 64, 1], first);
            let (keys, values) = (&spread(0)?, &spread(64)?);
            for tokens in [1, 140] {
                let case = Case::new([tokens, 260, 260], [2, 1, 64], BF16, device)?;
                copy(&case.keys, keys).and_then(|()| copy(&case.values, values))?;
                let output = causal_gqa(&case.q, KeyValues { keys, values, length: None })?;
                assert_same_bits("a spread cache", &output, &causal_gqa(&case.q, case.cache())?);
            }
            Ok(())
        }
    }
}
