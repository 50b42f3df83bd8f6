//! Quantised weights: their decoders, and dense products on them.

use crate::support::{Quantization::*, *};

on_each_kernel_path![
    decoders_have_the_bits_of_gguf_and_pytorch,
    any_bytes_decode_as_in_the_reference,
    projections_match_the_dequantized_weights,
    a_row_has_the_same_bits_in_any_batch,
    random_shapes,
    extreme_values_do_not_overflow,
    views_keep_their_scales,
    rows_decode_by_index,
    special_activations_stay_in_their_row,
    bad_weights_are_refused
];

/// Equal bits, except that any NaN is as good as another.
#[track_caller]
fn assert_bits(what: &str, actual: &[f32], expected: &[f32]) {
    let bits = |value: &f32| (!value.is_nan()).then_some(value.to_bits());
    assert_eq!(actual.len(), expected.len(), "{what}");
    for (index, (actual, expected)) in actual.iter().zip(expected).enumerate() {
        assert_eq!(bits(actual), bits(expected), "{what}, at {index}: {actual} for {expected}");
    }
}

/// `scripts/record_quantized.py` writes the fixture.
fn decoders_have_the_bits_of_gguf_and_pytorch(device: &Device) -> Result<()> {
    #[derive(serde::Deserialize)]
    struct Recorded {
        format: String,
        rows: usize,
        stored: String,
        scales: Vec<f32>,
        weights: String,
    }
    let unhex = |text: &str| -> Vec<u8> {
        (0..text.len())
            .step_by(2)
            .map(|at| u8::from_str_radix(&text[at..at + 2], 16).unwrap())
            .collect()
    };
    let mut seen = Vec::new();
    for line in include_str!("quantized.jsonl").lines() {
        let case: Recorded = serde_json::from_str(line).unwrap();
        let (format, bytes) = (case.format.parse()?, unhex(&case.stored));
        let data = Tensor::from_slice(&bytes, &[case.rows, bytes.len() / case.rows], device)?;
        let weights = match format {
            Fp8 => {
                QuantizedTensor::from_fp8(data, Tensor::from_slice(&case.scales, &[1, 2], device)?)?
            }
            _ => QuantizedTensor::from_blocks(format, data)?,
        };
        let expected: Vec<f32> = unhex(&case.weights)
            .as_chunks()
            .0
            .iter()
            .map(|&bits| f32::from_le_bytes(bits))
            .collect();
        assert_bits(&format!("the reference's {format}"), &decoded(&weights)?, &expected);
        assert_bits(format.name(), &dequantize(&weights, F32)?.to_f32()?, &expected);
        seen.push(format);
    }
    assert_eq!(seen, Quantization::ALL);
    Ok(())
}

/// Raw bytes include subnormal, infinite and NaN factors.
fn any_bytes_decode_as_in_the_reference(device: &Device) -> Result<()> {
    for format in Quantization::ALL {
        let width = 777usize.next_multiple_of(format.block_elements());
        let weights = Rng(1).quantized(format, &[2, 131, width], 1.0, device)?;
        weights.data().write_bytes(&Rng(2).bytes(weights.data().bytes()))?;
        let expected = decoded(&weights)?;
        for (dtype, weights) in
            [(F32, weights.clone()), (F16, with_gaps(&weights)?), (BF16, weights)]
        {
            let rounded = Tensor::from_f32(&expected, weights.shape(), dtype, device)?.to_f32()?;
            assert_bits(
                &format!("{format} as {dtype}"),
                &dequantize(&weights, dtype)?.to_f32()?,
                &rounded,
            );
        }
    }
    Ok(())
}

fn views_keep_their_scales(device: &Device) -> Result<()> {
    for format in Quantization::ALL {
        let weights = Rng(3).quantized(format, &[3, 300, 256], 1.0, device)?;
        let whole = dequantize(&weights, F32)?;
        let part = weights.narrow(0, 1, 2)?.narrow(1, 128, 150)?.unsqueeze(0)?.select(1, 1)?;
        let expected = whole.narrow(0, 2, 1)?.narrow(1, 128, 150)?;
        assert_same_bits(format.name(), &dequantize(&part, F32)?, &expected);
        let moved = part.to_device(&Device::cpu())?;
        assert_same_bits(format.name(), &dequantize(&moved, F32)?, &expected);
        let scales = if format == Fp8 { 3 * 3 * 2 * 4 } else { 0 };
        assert_eq!(weights.bytes(), 3 * 300 * format.row_bytes(256)? + scales);
        assert_eq!(dequantize(&weights.narrow(1, 256, 0)?, F16)?.shape()[..], [3, 0, 256]);
    }
    Ok(())
}

fn rows_decode_by_index(device: &Device) -> Result<()> {
    let mut indices: Vec<i32> = Rng(4).ids(70, 200).into_iter().map(|id| id as i32).collect();
    indices.extend([199, 200, -1, 0]);
    let indices = Tensor::from_slice(&indices, &[74], device)?;
    for (format, dtype) in Quantization::ALL.into_iter().zip(DType::FLOATS.into_iter().cycle()) {
        let table = Rng(5).quantized(format, &[200, 512], 1.0, device)?;
        let expected = take_rows(&dequantize(&table, dtype)?, &indices)?.to_f32()?;
        assert!(expected[71 * 512..73 * 512].iter().all(|value| value.is_nan()));
        assert_bits(format.name(), &dequantize_rows(&table, &indices, dtype)?.to_f32()?, &expected);
        assert_eq!(
            dequantize_rows(&table, &indices.narrow(0, 0, 0)?, dtype)?.shape()[..],
            [0, 512]
        );
    }
    Ok(())
}

fn product(x: &Tensor, weights: &QuantizedTensor) -> Result<Vec<f64>> {
    let ([tokens, depth], values) = (x.dims("x")?, widen(&decoded(weights)?));
    Ok(reference::grouped_matmul_nt(&f64s(x), &values, &vec![0; tokens], weights.shape()[0], depth))
}

fn projections_match_the_dequantized_weights(device: &Device) -> Result<()> {
    let shapes = [
        [0, 8, 32],
        [2, 0, 32],
        [3, 5, 0],
        [1, 301, 1300],
        [1, 7, 9],
        [5, 131, 600],
        [3, 261, 1120],
        [301, 35, 130],
    ];
    for (format, dtype) in Quantization::ALL.into_iter().flat_map(|f| DType::FLOATS.map(|d| (f, d)))
    {
        let tolerance = quantized_tolerance(&[Some(format)], dtype, device);
        for ([tokens, features, depth], layout) in
            shapes.into_iter().zip(LAYOUTS.into_iter().cycle())
        {
            let depth = usize::next_multiple_of(depth, format.block_elements());
            let what = &format!("{format} in {dtype}, {tokens}×{features}×{depth}");
            let x = relaid(&Rng(1).tensor(&[tokens, depth], 1.0, dtype, device)?, layout)?;
            let weights = Rng(2).quantized(format, &[features, depth], 0.05, device)?;
            let (expected, output) = (product(&x, &weights)?, linear(&x, &weights)?);
            assert_within(what, &output, &expected, tolerance);
            assert_within(what, &linear(&x, &with_gaps(&weights)?)?, &expected, tolerance);

            let total = Guarded::new(&[tokens, features], F32, layout, device)?;
            linear_into(&x, &weights, &total.view)?;
            linear_add_into(&x, &weights, &total.view)?;
            let doubled: Vec<f64> = expected.iter().map(|value| 2.0 * value).collect();
            assert_within(what, &total.view, &doubled, tolerance);
            total.assert_intact(what);
            if device.is_cpu() && !rounds_to_bytes(Some(format), dtype, device) {
                assert_same_bits(what, &output, &linear(&x, &dequantize(&weights, dtype)?)?);
            }
        }
    }
    Ok(())
}

fn random_shapes(device: &Device) -> Result<()> {
    for_all(
        40,
        (0..5usize, 0..3usize, 1..15usize, 16..200usize, 1..700usize),
        |(format, dtype, tokens, features, depth)| {
            let (format, dtype) = (Quantization::ALL[format], DType::FLOATS[dtype]);
            let depth = depth.next_multiple_of(format.block_elements());
            let x = Rng(1).tensor(&[tokens, depth], 1.0, dtype, device)?;
            let weights = Rng(2).quantized(format, &[features, depth], 0.05, device)?;
            let tolerance = quantized_tolerance(&[Some(format)], dtype, device);
            assert_within(
                format.name(),
                &linear(&x, &weights)?,
                &product(&x, &weights)?,
                tolerance,
            );
            Ok(())
        },
    );
    Ok(())
}

fn a_row_has_the_same_bits_in_any_batch(device: &Device) -> Result<()> {
    for format in Quantization::ALL {
        let weights = Rng(6).quantized(format, &[77, 1280], 0.03, device)?;
        for dtype in [F32, BF16] {
            let x = Rng(7).tensor(&[300, 1280], 1.0, dtype, device)?;
            let in_f32 = |start: usize, count: usize| {
                let output = Tensor::empty(&[count, 77], F32, device)?;
                linear_into(&x.narrow(0, start, count)?, &weights, &output).map(|()| output)
            };
            let all = in_f32(0, 300)?;
            // A single token on a GPU takes `matvec`, whose order is another.
            for count in (1..=13).filter(|&count| count > 1 || device.is_cpu()) {
                let what = format!("{count} rows of {format} in {dtype}");
                assert_same_bits(
                    &what,
                    &in_f32(20 * count, count)?,
                    &all.narrow(0, 20 * count, count)?,
                );
            }
        }
    }
    Ok(())
}

/// The largest values of each format, against equal activations, fill any narrow integer sum.
fn extreme_values_do_not_overflow(device: &Device) -> Result<()> {
    for (format, byte) in [(Q8_0, 0x80), (Q8_0, 0x7F), (Q4K, 0xFF), (Q5K, 0xFF), (Q6K, 0xFF)] {
        let mut bytes = vec![byte; 3 * format.row_bytes(256)?];
        reference::BlockFormat::named(format.name()).unwrap().calibrate(&mut bytes, 0.1);
        let blocks = Tensor::from_slice(&bytes, &[3, bytes.len() / 3], device)?;
        let weights = QuantizedTensor::from_blocks(format, blocks)?;
        let x = Tensor::from_f32(&[[-2.0; 256], [2.0; 256]].concat(), &[2, 256], F16, device)?;
        for x in [x.narrow(0, 0, 1)?, x] {
            assert_close(format.name(), &linear(&x, &weights)?, &product(&x, &weights)?);
        }
    }
    Ok(())
}

fn special_activations_stay_in_their_row(device: &Device) -> Result<()> {
    let mut values = Rng(8).values(5 * 256, 1.0);
    (values[3], values[256 + 200]) = (f32::NAN, f32::INFINITY);
    values[512..768].fill(0.0);
    values[768..800].fill(1e-38);
    let x = Tensor::from_f32(&values, &[5, 256], BF16, device)?;
    for format in Quantization::ALL {
        let weights = Rng(9).quantized(format, &[40, 256], 0.06, device)?;
        let output = linear(&x, &weights)?;
        assert!(f64s(&output)[..80].iter().all(|value| !value.is_finite()), "{format}");
        assert_zeros(format.name(), &output.select(0, 2)?);
        let (expected, tolerance) = (
            product(&x.narrow(0, 3, 2)?, &weights)?,
            quantized_tolerance(&[Some(format)], BF16, device),
        );
        assert_within(format.name(), &output.narrow(0, 3, 2)?, &expected, tolerance);
    }
    Ok(())
}

fn bad_weights_are_refused(device: &Device) -> Result<()> {
    let zeros = |shape: &[usize], dtype| Tensor::zeros(shape, dtype, device);
    let blocks = |format, shape: &[usize]| QuantizedTensor::from_blocks(format, zeros(shape, U8)?);
    assert_refused(blocks(Q4K, &[2, 143]), "whole Q4_K blocks");
    assert_refused(blocks(Q4K, &[144]), "at least 2 dimensions");
    assert_refused(blocks(Fp8, &[2, 4]), "from_fp8");
    assert_refused(blocks(Q4K, &[0, 144 << 24]), "over the limit");
    assert_refused(QuantizedTensor::from_blocks(Q8_0, zeros(&[2, 34], F32)?), "expected u8");
    assert_refused(
        QuantizedTensor::from_blocks(Q8_0, zeros(&[34, 2], U8)?.transpose(0, 1)?),
        "dense rows",
    );
    assert_refused(Q6K.row_bytes(100), "a multiple of 256");
    assert_refused("Q2_K".parse::<Quantization>(), "is Q2_K, expected one of FP8, Q8_0");

    let fp8 = |scales: Tensor| QuantizedTensor::from_fp8(zeros(&[129, 256], U8)?, scales);
    assert_refused(fp8(zeros(&[1, 2], F32)?), "expected [2, 2]");
    assert_refused(fp8(zeros(&[2, 2], BF16)?), "expected f32");
    let weights = fp8(zeros(&[2, 2], F32)?)?;
    assert_refused(weights.narrow(0, 64, 1), "a multiple of 128");
    assert_refused(weights.narrow(1, 0, 128), "blocks whole");
    assert_refused(weights.select(0, 0), "blocks whole");
    assert_refused(dequantize(&weights, I32), "f32, f16 or bf16");
    assert_refused(dequantize_rows(&weights, &zeros(&[1], I64)?, F32), "i32 or u32");
    assert_refused(linear(&zeros(&[1, 255], BF16)?, &weights), "expected [129, 255]");
    assert_refused(linear(&zeros(&[1, 256], BF16)?, &weights.unsqueeze(0)?), "2 dimensions");
    Ok(())
}
