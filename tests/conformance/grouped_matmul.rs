//! Grouped matrix products and their gradients.

use crate::support::*;

on_each_kernel_path![worked_values, matches_the_reference, any_layout_matches, uneven_groups];

fn worked_values(device: &Device) -> Result<()> {
    for dtype in DType::FLOATS {
        let input = Tensor::from_f32(&[1., 2., 3., 4., 5., 6.], &[3, 2], dtype, device)?;
        let weights =
            Tensor::from_f32(&[1., 3., 2., 4., 2., -1., 1., 3.], &[2, 2, 2], dtype, device)?;
        let groups = Tensor::from_slice(&[0, 1, u32::MAX], &[3], device)?;
        for layout in [Layout::Contiguous, Layout::Transposed] {
            let output =
                grouped_matmul_nt(&relaid(&input, layout)?, &relaid(&weights, layout)?, &groups)?;
            assert_eq!(f64s(&output), [7., 10., 2., 15., 0., 0.], "{dtype}, {layout:?}");
        }
    }
    Ok(())
}

/// Checks the product and both gradients. Padding rows of the input and the gradient hold NaN.
pub fn check_product(
    groups: &[u32],
    [count, n, k]: [usize; 3],
    dtype: DType,
    layout: Layout,
    device: &Device,
) -> Result<()> {
    let (rows, mut rng) = (groups.len(), Rng(1));
    let what = format!("M {rows}, G {count}, N {n}, K {k}, {layout:?}");
    let weights =
        relaid(&rng.tensor(&[count, n, k], (k.max(1) as f32).powf(-0.5), dtype, device)?, layout)?;
    let mut matrix = |width: usize| {
        let row = |&group: &u32| {
            if group == NO_ROW { vec![f32::NAN; width] } else { rng.values(width, 1.0) }
        };
        let values: Vec<f32> = groups.iter().flat_map(row).collect();
        relaid(&Tensor::from_f32(&values, &[rows, width], dtype, device)?, layout)
    };
    let (input, grad) = (matrix(k)?, matrix(n)?);
    let group_tensor = relaid(&Tensor::from_slice(groups, &[rows], device)?, layout)?;
    let (input_values, grad_values) = (f64s(&input), f64s(&grad));

    let output = Guarded::new(&[rows, n], dtype, layout, device)?;
    let mut workspace =
        Workspace::new(grouped_matmul_nt_workspace_bytes(rows, count, device)?, device)?;
    grouped_matmul_nt_into(&input, &weights, &group_tensor, &output.view, &mut workspace)?;
    let expected = reference::grouped_matmul_nt(&input_values, &f64s(&weights), groups, n, k);
    assert_close(&format!("output, {what}"), &output.view, &expected);
    output.assert_intact(&what);

    let gradients = grouped_matmul_nt_backward(&input, &weights, &group_tensor, &grad)?;
    let expected =
        reference::grouped_matmul_nt(&grad_values, &f64s(&weights.transpose(1, 2)?), groups, k, n);
    assert_close(&format!("input's gradient, {what}"), &gradients.input, &expected);
    let mut expected = vec![0.0; count * n * k];
    for (row, &group) in groups.iter().enumerate().filter(|(_, group)| **group != NO_ROW) {
        for (feature, grad) in grad_values[row * n..][..n].iter().enumerate() {
            let sums = &mut expected[(group as usize * n + feature) * k..][..k];
            sums.iter_mut()
                .zip(&input_values[row * k..])
                .for_each(|(sum, input)| *sum += grad * input);
        }
    }
    assert_close(&format!("weights' gradient, {what}"), &gradients.weights, &expected);
    for idle in (0..count).filter(|&group| !groups.contains(&(group as u32))).take(4) {
        assert_zeros("an empty group's gradient", &gradients.weights.select(0, idle)?);
    }
    Ok(())
}

/// Groups in any order, with some padding.
pub fn random_groups(rows: usize, count: usize, seed: u64) -> Vec<u32> {
    let mut rng = Rng(seed);
    (0..rows).map(|row| if row % 11 == 7 { NO_ROW } else { rng.below(count) as u32 }).collect()
}

fn matches_the_reference(device: &Device) -> Result<()> {
    let empty = [(0, [2, 8, 8]), (9, [2, 0, 8]), (9, [2, 8, 0])];
    let aligned = [(8, [1, 64, 64]), (70, [3, 128, 128]), (300, [2, 264, 72]), (40, [50, 8, 520])];
    let odd = [(1, [1, 1, 1]), (45, [4, 33, 67]), (20, [2, 130, 12])];
    for (rows, sizes) in empty.into_iter().chain(aligned).chain(odd) {
        for dtype in [BF16, F16, F32] {
            check_product(
                &random_groups(rows, sizes[0], 2),
                sizes,
                dtype,
                Layout::Contiguous,
                device,
            )?;
        }
    }
    Ok(())
}

fn any_layout_matches(device: &Device) -> Result<()> {
    for layout in LAYOUTS {
        for (dtype, sizes) in [(BF16, [3, 72, 136]), (F16, [3, 21, 35]), (F32, [3, 24, 40])] {
            check_product(&random_groups(50, 3, 3), sizes, dtype, layout, device)?;
        }
    }
    Ok(())
}

fn uneven_groups(device: &Device) -> Result<()> {
    let sizes = [162, 0, 2577, 446, 0, 83];
    let groups: Vec<u32> = (0..6).flat_map(|group| vec![group as u32; sizes[group]]).collect();
    DType::FLOATS.into_iter().try_for_each(|dtype| {
        check_product(&groups, [6, 24, 40], dtype, Layout::Contiguous, device)
    })
}
