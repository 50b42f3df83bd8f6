//! Copies between layouts and dtypes.

use crate::support::*;

on_each_device![every_pair_of_layouts_and_dtypes, integers_and_broadcasts, many_dimensions];

fn every_pair_of_layouts_and_dtypes(device: &Device) -> Result<()> {
    let shapes: [&[usize]; 4] = [&[], &[0, 3], &[3, 7], &[2, 40, 72]];
    let mut turn = 0;
    for shape in shapes {
        for (from, to) in LAYOUTS.into_iter().flat_map(|from| LAYOUTS.map(|to| (from, to))) {
            let (source_dtype, dtype) = (DType::FLOATS[turn % 3], DType::FLOATS[turn / 3 % 3]);
            let source = relaid(&Rng(1).tensor(shape, 1.0, source_dtype, device)?, from)?;
            let target = Guarded::new(shape, dtype, to, device)?;
            copy(&source, &target.view)?;
            let (what, values) = (format!("{source:?} to {to:?}"), source.to_f32()?);
            assert_same_bits(
                &what,
                &target.view,
                &Tensor::from_f32(&values, shape, dtype, device)?,
            );
            target.assert_intact(&what);
            turn += 1;
        }
    }
    Ok(())
}

fn integers_and_broadcasts(device: &Device) -> Result<()> {
    let mut rng = Rng(2);
    for dtype in [U8, I32, I64] {
        let bytes: Vec<u8> = (0..24 * 40 * dtype.size()).map(|_| rng.bits() as u8).collect();
        let matrix = Tensor::from_bytes(&bytes, &[24, 40], dtype, device)?;
        let broadcast = matrix.as_strided(&[5, 40], &[0, 1], 0)?;
        for view in [matrix.transpose(0, 1)?, matrix.narrow(1, 16, 16)?, broadcast] {
            let packed = contiguous(&view)?;
            assert!(packed.is_contiguous());
            assert_same_bits(&format!("{view:?}"), &packed, &view);
        }
    }
    Ok(())
}

fn many_dimensions(device: &Device) -> Result<()> {
    let reversed: Vec<usize> = (0..10).map(|axis| 1 << axis).collect();
    let view = Rng(3).tensor(&[1024], 1.0, F32, device)?.as_strided(&[2; 10], &reversed, 0)?;
    assert_same_bits("ten reversed axes", &contiguous(&view)?, &view);
    Ok(())
}
