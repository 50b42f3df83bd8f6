//! Dense projections, the arithmetic between them, and rows by index.

use crate::support::*;

on_each_device![
    projections_match_the_reference,
    sums_and_swiglu_match_the_reference,
    rows_move_by_index,
    bad_calls_are_refused
];

fn projections_match_the_reference(device: &Device) -> Result<()> {
    for (dtype, layout) in DType::FLOATS.into_iter().cycle().zip(LAYOUTS) {
        for [tokens, features, depth] in
            [[0, 8, 8], [1, 1100, 72], [1, 5, 7], [3, 281, 64], [150, 73, 40]]
        {
            let (x, weight) = (
                Rng(1).tensor(&[tokens, depth], 1.0, dtype, device)?,
                Rng(2).tensor(&[features, depth], 0.2, dtype, device)?,
            );
            let expected = reference::grouped_matmul_nt(
                &f64s(&x),
                &f64s(&weight),
                &vec![0; tokens],
                features,
                depth,
            );
            assert_close("linear", &linear(&x, &relaid(&weight, layout)?)?, &expected);
            let output = Guarded::new(&[tokens, features], F32, layout, device)?;
            linear_into(&x, &weight, &output.view)?;
            assert_close("linear into f32", &output.view, &expected);
            output.assert_intact("linear");
            let doubled: Vec<f64> = expected.iter().map(|value| 2.0 * value).collect();
            for stored in [dtype, F32] {
                let total = relaid(&cast(&output.view, stored)?, layout)?;
                linear_add_into(&x, &weight, &total)?;
                assert_close("linear, added", &total, &doubled);
            }
        }
    }
    Ok(())
}

fn sums_and_swiglu_match_the_reference(device: &Device) -> Result<()> {
    for (stored, dtype) in [(F32, F32), (F16, F16), (BF16, BF16), (F32, BF16)] {
        for (layout, width) in LAYOUTS.into_iter().zip([24, 7, 600, 16, 8]) {
            let tensor =
                |seed, width| relaid(&Rng(seed).tensor(&[5, width], 1.5, stored, device)?, layout);
            let (a, b, logits) = (tensor(1, width)?, tensor(2, width)?, tensor(3, 1)?);
            let each = |formula: fn(f64, f64) -> f64| {
                f64s(&a).into_iter().zip(f64s(&b)).map(|(a, b)| formula(a, b)).collect::<Vec<_>>()
            };
            let (output, swiglu) = (
                Guarded::new(&[5, width], dtype, layout, device)?,
                each(|gate, up| reference::silu(gate) * up),
            );
            swiglu_into(&a, &b, None, &output.view)?;
            assert_close("swiglu", &output.view, &swiglu);
            swiglu_into(&a, &b, Some(&logits), &output.view)?;
            assert_close(
                "gated swiglu",
                &output.view,
                &reference::sigmoid_gate(&swiglu, &f64s(&logits)),
            );
            scale_add_into(&a, 0.25, None, &output.view)?;
            assert_close("scaled", &output.view, &each(|a, _| 0.25 * a));
            output.assert_intact("an output");
            let sums = each(|a, b| 3.0 * a + b);
            scale_add_into(&a, 3.0, Some(&b), &b)?;
            assert_close("a sum in place", &b, &sums);
        }
    }
    Ok(())
}

fn rows_move_by_index(device: &Device) -> Result<()> {
    for (dtype, layout) in DType::FLOATS.into_iter().cycle().zip(LAYOUTS) {
        let table = relaid(&Rng(1).tensor(&[6, 16], 1.0, dtype, device)?, layout)?;
        let (values, indices) = (f64s(&table), Tensor::from_slice(&[4, -1, 0, 6], &[4], device)?);
        let (row, nan) = (|index: usize| &values[16 * index..][..16], &[f64::NAN; 16]);
        let taken = take_rows(&table, &indices)?;
        assert_near("taken", &taken, &[row(4), nan, row(0), nan].concat(), 0.0);
        increment(&indices)?;
        assert_eq!(indices.to_vec::<i32>()?, [5, 0, 1, 7]);
        put_rows(&table, &indices, &taken)?;
        assert_near("put", &table, &[nan, row(0), row(2), row(3), row(4), row(4)].concat(), 0.0);
    }
    Ok(())
}

fn bad_calls_are_refused(device: &Device) -> Result<()> {
    let zeros = |shape: &[usize], dtype| Tensor::zeros(shape, dtype, device);
    let x = zeros(&[2, 8], F16)?;
    assert_refused(linear(&x, &zeros(&[4, 9], F16)?), "`weight` has shape [4, 9]");
    assert_refused(linear_into(&x, &x, &zeros(&[2, 2], BF16)?), "`output` has dtype bf16");
    assert_refused(
        scale_add_into(&x, 1.0, Some(&zeros(&[2, 8], F32)?), &x),
        "`addend` has dtype f32",
    );
    assert_refused(
        swiglu_into(&x, &x, Some(&zeros(&[3, 1], F16)?), &x),
        "`logits` has shape [3, 1]",
    );
    assert_refused(take_rows(&x, &zeros(&[2], I64)?), "`indices` has dtype i64");
    assert_refused(
        put_rows(&x, &zeros(&[1], U32)?, &zeros(&[2, 8], F16)?),
        "`rows` has shape [2, 8]",
    );
    assert_refused(increment(&x), "`counters` has dtype f16");
    Ok(())
}
