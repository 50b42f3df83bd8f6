//! Uneven routing from a real router: the first channel of every token is 1, so the router's first
//! column acts as a bias on the logits.

use anyhow::Result;
use moeloom_ops::{DType, Device, RoutingOptions, Tensor, copy, route};

use crate::{random::Random, shape::LayerShape};

/// A bias for logits of unit variance, under which the load falls from 4 times the mean for the
/// first expert to nothing for the last quarter. It is fitted on a sample.
pub(super) fn logit_bias(shape: LayerShape) -> Result<Vec<f32>> {
    const SAMPLE: usize = 2048;
    let (experts, cpu) = (shape.experts, Device::cpu());
    let mean = (SAMPLE * shape.top_k) as f32 / experts as f32;
    let wanted = |expert: usize| {
        4.0 * mean * (1.0 - expert as f32 / (0.75 * experts as f32)).max(0.0).powi(2)
    };
    let noise = Random::new(0, &cpu).normal(&[SAMPLE, experts], DType::F32, 1.0)?.to_f32()?;
    let mut bias: Vec<f32> =
        (0..experts).map(|expert| if wanted(expert) > 0.0 { 0.0 } else { -16.0 }).collect();
    for _ in 0..32 {
        let logits: Vec<f32> =
            noise.iter().zip(bias.iter().cycle()).map(|(noise, bias)| noise + bias).collect();
        let options = RoutingOptions { top_k: shape.top_k, renormalize: true };
        let plan = route(&Tensor::from_slice(&logits, &[SAMPLE, experts], &cpu)?, options)?;
        let mut loads = vec![0.0; experts];
        plan.expert_indices().to_vec::<u32>()?.into_iter().for_each(|id| loads[id as usize] += 1.0);
        for (expert, bias) in bias.iter_mut().enumerate() {
            *bias += 0.4 * ((wanted(expert) + 1.0) / (loads[expert] + 1.0)).ln();
        }
    }
    Ok(bias)
}

pub(super) fn set_first_column(matrix: &Tensor, values: &[f32]) -> Result<()> {
    let column = Tensor::from_slice(values, &[values.len()], matrix.device())?;
    Ok(copy(&column, &matrix.select(1, 0)?)?)
}
