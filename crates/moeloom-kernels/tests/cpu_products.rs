//! The CPU's products: right on both sides of every block size, and with bits that depend on
//! neither the threads nor the layout of the weights.

use moeloom_core::{CpuIsa, DType, Device, Result, Tensor, Tuning, Workspace};
use moeloom_kernels::{
    copy::copy,
    gemm::{Operand, Projection, WeightGradient, project, weight_gradient},
};

/// Rows, columns and depth, around the sizes of tiles, panels, tasks and blocks of depth.
const SHAPES: [[usize; 3]; 7] = [
    [1, 1, 1],
    [5, 3, 0],
    [7, 65, 33],
    [97, 16, 1024],
    [13, 300, 1025],
    [1100, 17, 64],
    [200, 1030, 70],
];

fn devices() -> impl Iterator<Item = (Device, DType)> {
    [CpuIsa::Baseline, CpuIsa::Avx2, CpuIsa::Avx512, CpuIsa::Avx512Bf16].into_iter().flat_map(
        |isa| {
            let tuning = Tuning { cpu_isa: Some(isa), poison: true, ..Tuning::default() };
            DType::FLOATS.map(|dtype| (Device::cpu().with_tuning(tuning), dtype))
        },
    )
}

fn matrix(
    [rows, width]: [usize; 2],
    dtype: DType,
    device: &Device,
    value: fn(usize) -> f32,
) -> Result<Tensor> {
    Tensor::from_f32(
        &(0..rows * width).map(value).collect::<Vec<_>>(),
        &[rows, width],
        dtype,
        device,
    )
}

fn transposed(matrix: &Tensor) -> Result<Tensor> {
    let view = matrix.transpose(0, 1)?;
    let target = Tensor::empty(view.shape(), view.dtype(), view.device())?;
    copy(&view, &target).map(|()| target)
}

/// `left · rightᵀ` from weights dense in depth, from weights dense across it, and as a gradient.
fn three_ways(left: &Tensor, right: &Tensor) -> Result<[Vec<f32>; 3]> {
    let (device, [rows, depth], columns) = (left.device(), left.dims("left")?, right.shape()[0]);
    let fresh = || Tensor::empty(&[rows, columns], DType::F32, device);
    let projected = |weights: &Tensor| {
        let (input, weights, output) = (Operand::in_order(left), &weights.unsqueeze(0)?, &fresh()?);
        project(Projection {
            packing: None,
            input,
            weights: weights.into(),
            more_weights: None,
            transposed: false,
            output,
            output_by_slot: false,
        })?;
        output.to_f32()
    };
    let (left_columns, right_columns, gradient) = (transposed(left)?, transposed(right)?, fresh()?);
    let mut workspace = Workspace::new(0, device)?;
    weight_gradient(WeightGradient {
        packing: None,
        left: Operand::in_order(&left_columns),
        right: Operand::in_order(&right_columns),
        output: &gradient.unsqueeze(0)?,
        accumulate: false,
        scratch: Some(&WeightGradient::dense_scratch(
            &mut workspace.carver(device)?,
            depth,
            [rows, columns],
        )?),
    })?;
    Ok([projected(right)?, projected(&right_columns.transpose(0, 1)?)?, gradient.to_f32()?])
}

#[test]
fn small_integers_multiply_exactly() -> Result<()> {
    let (left_value, right_value) = (|i| (i * i % 13) as f32 - 6.0, |i| (i * i % 11) as f32 - 4.0);
    for [rows, columns, depth] in SHAPES {
        let dot = |row, column| {
            (0..depth).map(|k| left_value(row * depth + k) * right_value(column * depth + k)).sum()
        };
        let expected: Vec<f32> =
            (0..rows * columns).map(|i| dot(i / columns, i % columns)).collect();
        for (device, dtype) in devices() {
            let left = matrix([rows, depth], dtype, &device, left_value)?;
            let right = matrix([columns, depth], dtype, &device, right_value)?;
            for (way, actual) in three_ways(&left, &right)?.iter().enumerate() {
                assert!(
                    *actual == expected,
                    "way {way}, {rows}×{columns}×{depth}, {dtype}, {:?}",
                    device.tuning()
                );
            }
        }
    }
    Ok(())
}

#[test]
fn bits_depend_on_neither_threads_nor_layout() -> Result<()> {
    let pools =
        [1, 5].map(|threads| rayon::ThreadPoolBuilder::new().num_threads(threads).build().unwrap());
    for (device, dtype) in devices() {
        let left = matrix([110, 1100], dtype, &device, |i| (i as f32).sin())?;
        let right = matrix([200, 1100], dtype, &device, |i| (i as f32 * 0.7).cos())?;
        let first_row = three_ways(&left.narrow(0, 0, 1)?, &right)?;
        let [one, five] = pools.each_ref().map(|pool| pool.install(|| three_ways(&left, &right)));
        let (one, five) = (one?, five?);
        assert!(
            one.iter().chain(&five).all(|other| *other == one[0]),
            "{dtype}, {:?}",
            device.tuning()
        );
        assert_eq!(first_row[0], one[0][..200]);
    }
    Ok(())
}
