//! Rotary position embedding. A token's angles are worked out once for all of its heads.

use std::{f64::consts::TAU, iter::successors};

use moeloom_core::{Result, Tensor, Tuning};

use super::{Isa, lines::Output, math::cosine_and_sine, parallel::for_each_range, vectorized};

pub(crate) fn rope(
    tuning: Tuning,
    x: &Tensor,
    positions: &Tensor,
    pairs: usize,
    ratio: f64,
) -> Result<()> {
    let (isa, heads) = (Isa::new(tuning), x.shape()[1]);
    let (positions, output) = (positions.host::<u32>()?, Output::new(x)?);
    // Turns for each position, in f64: at position 262144 an f32 angle would be off by 0.01.
    let rates: Vec<f64> =
        successors(Some(TAU.recip()), |rate| Some(rate * ratio)).take(pairs).collect();
    for_each_range(positions.len(), (heads + 8) * (4 * pairs + 64), &|tokens| {
        let [mut cosines, mut sines, mut values] =
            [1, 1, 2].map(|halves| vec![0.0; halves * pairs]);
        for token in tokens {
            let position = f64::from(positions[token]);
            vectorized!(
                isa,
                for ((cosine, sine), rate) in cosines.iter_mut().zip(&mut sines).zip(&rates) {
                    (*cosine, *sine) = cosine_and_sine(position * rate);
                }
            );
            for row in token * heads..(token + 1) * heads {
                // SAFETY: each token is visited once.
                let mut line = unsafe { output.part(row, 0, 2 * pairs) };
                line.load(isa, &mut values);
                let (low, high) = values.split_at_mut(pairs);
                vectorized!(
                    isa,
                    for (((low, high), cosine), sine) in
                        low.iter_mut().zip(high).zip(&cosines).zip(&sines)
                    {
                        (*low, *high) =
                            (*low * cosine - *high * sine, *high * cosine + *low * sine);
                    }
                );
                line.store(isa, &values);
            }
        }
    });
    Ok(())
}
