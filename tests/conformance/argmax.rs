//! Argmax: one rule at every width, on every path.

use proptest::prelude::*;

use crate::support::*;

on_each_kernel_path![
    ties_and_special_values,
    small_and_odd_widths,
    large_vocabularies,
    views_and_buffers,
    random_rows_of_few_values
];

mod default_path {
    use super::*;

    on_each_device![bad_calls_are_refused, large_counts_of_rows];
}

const NONE: f32 = f32::NEG_INFINITY;
const NAN: f32 = f32::NAN;
const INF: f32 = f32::INFINITY;

#[track_caller]
fn check(logits: &Tensor) -> Result<()> {
    let best: Vec<_> = f64s(logits).chunks(logits.shape()[1]).map(reference::argmax).collect();
    let indices: Vec<i64> = best.iter().map(|&(_, index)| index as i64).collect();
    assert_eq!(argmax(logits)?.to_vec::<i64>()?, indices, "{logits:?}");
    let pairs: Vec<f64> = best.iter().flat_map(|&(value, index)| [value, index as f64]).collect();
    assert_near(&format!("pairs of {logits:?}"), &argmax_pair(logits)?, &pairs, 0.0);
    Ok(())
}

/// The value of most of a row, the places that differ, and the answer.
type Case<'a> = (f32, &'a [(usize, f32)], usize);

fn ties_and_special_values(device: &Device) -> Result<()> {
    for width in [4, 257, 3072, 32001, 151_936] {
        let (middle, last) = (width / 2, width - 1);
        let cases: [Case<'_>; 11] = [
            (0.0, &[], 0),
            (0.0, &[(last, 1.0)], last),
            (0.0, &[(1, 2.0), (middle, 2.0), (last, 2.0)], 1),
            (-1.0, &[(middle, -0.0), (last, 0.0)], middle),
            (NAN, &[(middle, -5.0)], middle),
            (-3.0, &[(0, NAN), (last, NAN)], 1),
            (NAN, &[], 0),
            (NONE, &[], 0),
            (NAN, &[(last, NONE)], 0),
            (INF, &[], 0),
            (60_000.0, &[(middle, INF), (last, INF)], middle),
        ];
        let mut values = Vec::new();
        for (rest, places, _) in cases {
            let mut row = vec![rest; width];
            places.iter().for_each(|&(place, value)| row[place] = value);
            values.extend(row);
        }
        for dtype in DType::FLOATS {
            let logits = Tensor::from_f32(&values, &[cases.len(), width], dtype, device)?;
            assert_eq!(
                argmax(&logits)?.to_vec::<i64>()?,
                cases.map(|case| case.2 as i64),
                "{logits:?}"
            );
            check(&logits)?;
        }
    }
    Ok(())
}

fn small_and_odd_widths(device: &Device) -> Result<()> {
    for width in [1, 2, 7, 8, 31, 128, 257, 1023, 1024, 1025, 3072, 32001] {
        for dtype in DType::FLOATS {
            check(&Rng(1).tensor(&[37, width], 1.0, dtype, device)?)?;
        }
    }
    Ok(())
}

/// Rows overlap in one short buffer, so that 199 of them are quick to make and to check.
fn large_vocabularies(device: &Device) -> Result<()> {
    const STEP: usize = 1201;
    for (width, dtype) in [129_280, 151_936, 163_840, 200_064, 201_088, 248_320]
        .into_iter()
        .zip([F32, BF16, F16].into_iter().cycle())
    {
        let mut values = Rng(2).values(width + 199 * STEP, 1.0);
        // Equal peaks a little less than a row apart: some rows see two, and the rest one.
        let peaks: Vec<usize> = (width / 2..values.len()).step_by(width - 40_000).collect();
        peaks.iter().for_each(|&peak| values[peak] = 9.0);
        let buffer = Tensor::from_f32(&values, &[values.len()], dtype, device)?;
        let first_peak =
            |row: usize| peaks.iter().find_map(|peak| peak.checked_sub(row * STEP)).unwrap() as i64;
        for rows in [0, 1, 4, 16, 37, 64, 128, 199] {
            let logits = buffer.as_strided(&[rows, width], &[STEP, 1], 0)?;
            assert_eq!(
                argmax(&logits)?.to_vec::<i64>()?,
                (0..rows).map(first_peak).collect::<Vec<_>>(),
                "{logits:?}"
            );
        }
        check(&Rng(3).tensor(&[2, width], 1.0, dtype, device)?)?;
    }
    Ok(())
}

fn views_and_buffers(device: &Device) -> Result<()> {
    let logits = Rng(4).tensor(&[5, 20_000], 1.0, F16, device)?;
    let (indices, pairs) = (argmax(&logits)?.to_vec::<i64>()?, argmax_pair(&logits)?);
    for layout in LAYOUTS {
        let view = relaid(&logits, layout)?;
        let [narrow, wide] = [I32, I64].map(|dtype| Guarded::new(&[5], dtype, layout, device));
        let (narrow, wide, pair) = (narrow?, wide?, Guarded::new(&[5, 2], F32, layout, device)?);
        argmax_into(&view, &narrow.view)?;
        argmax_into(&view, &wide.view)?;
        argmax_pair_into(&view, &pair.view)?;
        assert!(
            narrow.view.to_vec::<i32>()?.into_iter().map(i64::from).eq(indices.clone()),
            "{layout:?}"
        );
        assert_eq!(wide.view.to_vec::<i64>()?, indices, "{layout:?}");
        assert_same_bits("pairs", &pair.view, &pairs);
        [narrow, wide, pair].iter().for_each(|buffer| buffer.assert_intact("argmax"));
    }
    let row = logits.select(0, 3)?;
    let scalar = argmax(&row)?;
    assert_eq!((scalar.shape().len(), scalar.to_vec::<i64>()?), (0, vec![indices[3]]));
    assert_same_bits("one pair", &argmax_pair(&row)?, &pairs.select(0, 3)?);
    Ok(())
}

fn random_rows_of_few_values(device: &Device) -> Result<()> {
    for_all(
        24,
        (1..6usize, 1..20_000usize, 0..3usize, any::<u64>()),
        |(rows, width, dtype, seed)| {
            let mut rng = Rng(seed);
            let mut value = || {
                if rng.below(width) < 3 {
                    [1.0, INF][rng.below(2)]
                } else {
                    [NAN, NONE, -0.0, 0.0, -1.0][rng.below(5)]
                }
            };
            let values: Vec<f32> = (0..rows * width).map(|_| value()).collect();
            check(&Tensor::from_f32(&values, &[rows, width], DType::FLOATS[dtype], device)?)
        },
    );
    Ok(())
}

fn large_counts_of_rows(device: &Device) -> Result<()> {
    check(&Rng(5).tensor(&[70_000, 9], 1.0, F32, device)?)?;
    // The last index that a pair holds exactly.
    let widest = Tensor::zeros(&[1 << 24], BF16, device)?;
    widest.narrow(0, (1 << 24) - 1, 1)?.write_slice(&[bf16::ONE])?;
    assert_eq!(argmax_pair(&widest)?.to_vec::<f32>()?, [1.0, 16_777_215.0]);
    Ok(())
}

fn bad_calls_are_refused(device: &Device) -> Result<()> {
    let zeros = |shape: &[usize], dtype| Tensor::zeros(shape, dtype, device);
    let logits = zeros(&[3, 8], F32)?;
    assert_refused(argmax(&zeros(&[3, 0], F32)?), "at least one value");
    assert_refused(argmax(&zeros(&[2, 3, 8], F32)?), "[M,N] or [N]");
    assert_refused(argmax(&zeros(&[3, 8], I32)?), "`logits` has dtype i32");
    assert_refused(argmax_into(&logits, &zeros(&[4], I64)?), "`output` has shape [4]");
    assert_refused(argmax_into(&logits, &zeros(&[3], F32)?), "expected i32 or i64");
    assert_refused(argmax_pair_into(&logits, &zeros(&[3, 2], F16)?), "expected f32");
    assert_refused(argmax_pair_into(&logits, &zeros(&[3], F32)?), "expected [3, 2]");
    assert_refused(argmax_pair(&zeros(&[0, (1 << 24) + 1], F32)?), "over the limit of 16777216");
    assert_refused(
        argmax_into(&zeros(&[0, (1 << 31) + 1], F32)?, &zeros(&[0], I32)?),
        "i32 indices",
    );
    if !device.is_cpu() {
        assert_refused(
            argmax_into(&logits, &Tensor::zeros(&[3], I64, &Device::cpu())?),
            "`output` is on cpu",
        );
    }
    Ok(())
}
