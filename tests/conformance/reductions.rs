//! `rms_norm` and `matvec`, whose bits are defined.

use crate::support::*;

on_each_kernel_path![norms_have_the_defined_bits, matvecs_have_the_defined_bits];

mod default_path {
    use super::*;

    on_each_device![
        sixteen_bit_results_are_the_f32_ones_rounded,
        the_residual_is_added_first,
        views_match_their_copies,
        random_shapes_are_accurate,
        empty_shapes,
        bad_calls_change_nothing
    ];
}

const WIDTHS: [usize; 13] = [1, 31, 32, 255, 256, 257, 511, 512, 1280, 4096, 5120, 16384, 20480];
const EPS: f32 = 1e-6;

/// A matrix and a vector of random values, of zeros, and of values from 2^−15 to 2^15.
fn operands(
    [rows, width]: [usize; 2],
    device: &Device,
) -> impl Iterator<Item = Result<[Tensor; 2]>> {
    (0..3).map(move |kind| {
        let mut rng = Rng((rows * width) as u64);
        let mut tensor = |shape: &[usize]| {
            let mut values = rng.values(shape.iter().product(), if kind == 1 { 0.0 } else { 1.0 });
            if kind == 2 {
                values.iter_mut().for_each(|value| *value *= 2f32.powi(rng.below(31) as i32 - 15));
            }
            Tensor::from_slice(&values, shape, device)
        };
        Ok([tensor(&[rows, width])?, tensor(&[width])?])
    })
}

/// Runs a kernel of `kernels-cu/oracle/reductions.cu` with a block of 256 threads for each row.
#[cfg(feature = "cuda")]
fn plain_kernel(
    name: &str,
    matrix: &Tensor,
    vector: &Tensor,
    shape: &[usize],
) -> Result<Option<Tensor>> {
    use moeloom_autograd::cuda::{Access, Image, Launch};
    static IMAGE: Image = Image {
        name: "oracle/reductions",
        bytes: include_bytes!("../../crates/moeloom-kernels/images/oracle/reductions.fatbin"),
    };
    #[repr(C)]
    struct Params([u64; 3], u32, f32);

    let Some(gpu) = matrix.device().as_cuda() else { return Ok(None) };
    let (output, [rows, width]) =
        (Tensor::empty(shape, F32, matrix.device())?, matrix.dims("matrix")?);
    let mut access = Access::new(gpu);
    let params = Params(
        [access.read(matrix)?, access.read(vector)?, access.write(&output)?],
        width as u32,
        EPS,
    );
    // SAFETY: `Params` mirrors `PlainParams`, and the tensors are contiguous f32 of the kernel's shapes.
    unsafe { gpu.launch(&IMAGE, name, Launch::new(rows, 256), &params)? };
    Ok(Some(output.clone()))
}

#[cfg(not(feature = "cuda"))]
fn plain_kernel(_: &str, _: &Tensor, _: &Tensor, _: &[usize]) -> Result<Option<Tensor>> {
    Ok(None)
}

fn norms_have_the_defined_bits(device: &Device) -> Result<()> {
    for shape in WIDTHS
        .into_iter()
        .flat_map(|width| [[1, width], [8, width]])
        .chain([[129, 5120], [2, 8000]])
    {
        for operands in operands(shape, device) {
            let [x, weight] = operands?;
            let scalar = reference::exact_rms_norm(&x.to_f32()?, &weight.to_f32()?, EPS);
            let plain = plain_kernel("plain_rms_norm", &x, &weight, &shape)?;
            let expected = plain.map_or_else(|| Tensor::from_slice(&scalar, &shape, device), Ok)?;
            assert_within("the plain kernel", &expected, &widen(&scalar), 4e-7);

            let output = Guarded::new(&shape, F32, Layout::Contiguous, device)?;
            rms_norm_into(&x, &weight, EPS, &output.view)?;
            assert_same_bits("norm", &output.view, &expected);
            output.assert_intact("norm");
            rms_norm_into(&x, &weight, EPS, &x)?;
            assert_same_bits("norm in place", &x, &expected);
        }
    }
    Ok(())
}

fn matvecs_have_the_defined_bits(device: &Device) -> Result<()> {
    for shape @ [rows, width] in
        WIDTHS.map(|width| [13, width]).into_iter().chain([[384, 5120], [256, 4096]])
    {
        for operands in operands(shape, device) {
            let [weights, x] = operands?;
            let output = Guarded::new(&[rows], F32, Layout::Contiguous, device)?;
            matvec_into(&weights, &x, &output.view)?;
            output.assert_intact("matvec");
            let vector = x.to_f32()?;
            let scalar: Vec<f32> = weights
                .to_f32()?
                .chunks(width)
                .map(|row| reference::exact_dot(row, &vector))
                .collect();
            assert_same_bits(
                "matvec",
                &output.view,
                &Tensor::from_slice(&scalar, &[rows], device)?,
            );
            if let Some(plain) = plain_kernel("plain_matvec", &weights, &x, &[rows])? {
                assert_same_bits("the plain kernel", &output.view, &plain);
            }
        }
    }
    Ok(())
}

fn sixteen_bit_results_are_the_f32_ones_rounded(device: &Device) -> Result<()> {
    for shape in
        [[3, 1], [3, 2047], [3, 2048], [2, 4096], [2, 5120], [2, 8194], [1101, 8], [1101, 1288]]
    {
        for dtype in [F16, BF16] {
            let (x, vector) = (
                Rng(1).tensor(&shape, 1.0, dtype, device)?,
                Rng(2).tensor(&shape[1..], 1.0, dtype, device)?,
            );
            let (wide_x, wide_vector) = (cast(&x, F32)?, cast(&vector, F32)?);
            let normed = cast(&rms_norm(&wide_x, &wide_vector, EPS)?, dtype)?;
            assert_same_bits("norm", &rms_norm(&x, &vector, EPS)?, &normed);
            assert_same_bits("norm with f32 weights", &rms_norm(&x, &wide_vector, EPS)?, &normed);

            let (product, unrounded) =
                (matvec(&wide_x, &wide_vector)?, Tensor::empty(&shape[..1], F32, device)?);
            matvec_into(&x, &vector, &unrounded)?;
            assert_same_bits("matvec into f32", &unrounded, &product);
            assert_same_bits("matvec", &matvec(&x, &vector)?, &cast(&product, dtype)?);
        }
    }
    Ok(())
}

fn the_residual_is_added_first(device: &Device) -> Result<()> {
    for (shape, layout) in [[3, 77], [2, 2048], [5, 5120], [2, 8450], [1, 20480]]
        .into_iter()
        .zip(LAYOUTS.into_iter().rev())
    {
        for dtype in DType::FLOATS {
            let (x, weight) = (
                Rng(1).tensor(&shape, 1.0, dtype, device)?,
                Rng(2).tensor(&shape[1..], 1.0, F32, device)?,
            );
            let residual = relaid(&Rng(3).tensor(&shape, 2.0, dtype, device)?, layout)?;
            let sums: Vec<f32> = x
                .to_f32()?
                .iter()
                .zip(residual.to_f32()?)
                .map(|(x, residual)| x + residual)
                .collect();
            let sums = Tensor::from_f32(&sums, &shape, dtype, device)?;
            add_rms_norm_into(&x, &residual, &weight, EPS, &x)?;
            assert_same_bits("residual", &residual, &sums);
            assert_same_bits("norm", &x, &rms_norm(&sums, &weight, EPS)?);
        }
    }
    Ok(())
}

fn views_match_their_copies(device: &Device) -> Result<()> {
    for (shape, dtype) in [([7, 600], F32), ([1100, 40], BF16)] {
        let (x, vector) = (
            Rng(1).tensor(&shape, 1.0, dtype, device)?,
            Rng(2).tensor(&shape[1..], 1.0, dtype, device)?,
        );
        for layout in LAYOUTS {
            let (view, vector_view) = (relaid(&x, layout)?, relaid(&vector, layout)?);
            let (normed, product) = (
                Guarded::new(&shape, dtype, layout, device)?,
                Guarded::new(&shape[..1], dtype, layout, device)?,
            );
            rms_norm_into(&view, &vector_view, EPS, &normed.view)?;
            matvec_into(&view, &vector_view, &product.view)?;
            assert_same_bits("norm", &normed.view, &rms_norm(&x, &vector, EPS)?);
            assert_same_bits("matvec", &product.view, &matvec(&x, &vector)?);
            normed.assert_intact("norm");
            product.assert_intact("matvec");
        }
    }
    Ok(())
}

fn random_shapes_are_accurate(device: &Device) -> Result<()> {
    let check = |(rows, width, dtype): (usize, usize, usize)| {
        let dtype = DType::FLOATS[dtype];
        let (x, vector) = (
            Rng(1).tensor(&[rows, width], 1.0, dtype, device)?,
            Rng(2).tensor(&[width], 1.0, dtype, device)?,
        );
        assert_close(
            "norm",
            &rms_norm(&x, &vector, 0.1)?,
            &reference::rms_norm(&f64s(&x), &f64s(&vector), 0.1),
        );
        assert_close(
            "matvec",
            &matvec(&x, &vector)?,
            &reference::matvec(&f64s(&x), &f64s(&vector), rows),
        );
        Ok(())
    };
    for_all(24, (4..12usize, 1..10_000usize, 0..3usize), check);
    check((66_000, 3, 0))
}

fn empty_shapes(device: &Device) -> Result<()> {
    for [rows, width] in [[0, 8], [3, 0]] {
        let (x, vector) =
            (Tensor::zeros(&[rows, width], BF16, device)?, Tensor::zeros(&[width], BF16, device)?);
        assert_eq!(rms_norm(&x, &vector, EPS)?.shape(), x.shape());
        assert_eq!(matvec(&x, &vector)?.to_f32()?, vec![0.0; rows]);
    }
    Ok(())
}

fn bad_calls_change_nothing(device: &Device) -> Result<()> {
    let zeros = |shape: &[usize], dtype| Tensor::zeros(shape, dtype, device);
    let (x, weight, residual) =
        (Rng(1).tensor(&[4, 8], 1.0, BF16, device)?, zeros(&[8], BF16)?, zeros(&[4, 8], BF16)?);
    for eps in [-1e-6, f32::NAN, f32::INFINITY] {
        assert_refused(add_rms_norm(&x, &residual, &weight, eps), "`eps`");
    }
    assert_refused(add_rms_norm(&x, &residual, &zeros(&[9], BF16)?, EPS), "`weight` has shape [9]");
    assert_refused(add_rms_norm(&x, &residual, &zeros(&[8], F16)?, EPS), "`weight` has dtype f16");
    assert_refused(
        add_rms_norm_into(&x, &residual, &weight, EPS, &zeros(&[4, 9], BF16)?),
        "`output` has shape",
    );
    assert_refused(add_rms_norm_into(&x, &residual, &weight, EPS, &residual), "overlaps");
    assert_refused(
        add_rms_norm(&x, &zeros(&[4, 8], F32)?, &weight, EPS),
        "`residual` has dtype f32",
    );
    assert_refused(
        rms_norm_into(&x.narrow(0, 0, 3)?, &weight, EPS, &x.narrow(0, 1, 3)?),
        "overlaps",
    );
    assert_zeros("residual", &residual);
    assert_refused(matvec(&x, &zeros(&[7], BF16)?), "`x` has shape [7]");
    assert_refused(matvec(&x, &zeros(&[8], F32)?), "`x` has dtype f32");
    assert_refused(matvec_into(&x, &weight, &zeros(&[5], BF16)?), "`output` has shape [5]");
    assert_refused(matvec_into(&x, &weight, &weight.narrow(0, 0, 4)?), "overlaps");
    Ok(())
}
