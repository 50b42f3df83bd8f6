//! The router's losses, a token at a time.

use moeloom_core::{HostSlice, Result, Tensor, Tuning};

use super::{
    Isa,
    lines::{Input, Output},
    math::{dot, exp, maximum, reduce, sigmoid, softplus},
    parallel::for_each_row,
    routing::Ids,
    rows::add_scaled,
    vectorized,
};
use crate::{losses::Losses, routing::Scoring};

/// Replaces `values` by their softmax, and returns the logarithm of its denominator.
#[inline(always)]
fn softmax(values: &mut [f32]) -> f32 {
    let largest = maximum(values);
    values.iter_mut().for_each(|value| *value = exp(*value - largest));
    let sum = reduce(values, values, 0.0, |a, _| a, |a, b| a + b);
    values.iter_mut().for_each(|value| *value /= sum);
    largest + sum.ln()
}

struct Tokens<'a> {
    logits: Input<'a>,
    mask: Option<HostSlice<'a, u8>>,
    scoring: Scoring,
    isa: Isa,
}

impl<'a> Tokens<'a> {
    fn new(tuning: Tuning, job: Losses<'a>) -> Result<Self> {
        let (logits, mask) = (Input::new(job.logits)?, job.mask.map(Tensor::host).transpose()?);
        Ok(Self { logits, mask, scoring: job.scoring, isa: Isa::new(tuning) })
    }

    fn is_real(&self, token: usize) -> bool {
        self.mask.as_ref().is_none_or(|mask| mask[token] != 0)
    }

    /// Fills `scratch` with a token's logits, their softmax and the balanced probabilities, and also
    /// returns the logarithm of the softmax's denominator.
    fn read<'b>(&self, token: usize, scratch: &'b mut [f32]) -> ([&'b [f32]; 3], f32) {
        let (logits, rest) = scratch.split_at_mut(scratch.len() / 3);
        let (shares, balanced) = rest.split_at_mut(logits.len());
        self.logits.row(token).load(self.isa, logits);
        shares.copy_from_slice(logits);
        let log_sum = vectorized!(self.isa, softmax(shares));
        if self.scoring == Scoring::Softmax {
            return ([logits, shares, shares], log_sum);
        }
        vectorized!(self.isa, {
            balanced
                .iter_mut()
                .zip(&*logits)
                .for_each(|(score, &logit)| *score = -softplus(-logit));
            softmax(balanced)
        });
        ([logits, shares, balanced], log_sum)
    }
}

pub(crate) fn forward(
    tuning: Tuning,
    job: Losses<'_>,
    ids: &Tensor,
    scratch: &Tensor,
    values: &Tensor,
) -> Result<()> {
    let ([count, experts], [parts, _, _]) = (job.logits.dims("logits")?, scratch.dims("scratch")?);
    let (tokens, top_k, ids) = (Tokens::new(tuning, job)?, ids.shape()[1], Ids::new(ids)?);
    let (length, by_part) =
        (count.div_ceil(parts.max(1)), scratch.reshape(&[parts, 2 * (experts + 1)])?);
    for_each_row(
        [Output::new(&by_part)?],
        8 * length * experts,
        3 * experts,
        |part, [mut line], row| {
            line.zero();
            let (sums, counts) = line.as_slice::<u32>().split_at_mut(experts + 1);
            let sums: &mut [f32] = bytemuck::cast_slice_mut(sums);
            for token in (part * length..count.min((part + 1) * length))
                .filter(|&token| tokens.is_real(token))
            {
                let ([.., balanced], log_sum) = tokens.read(token, row);
                add_scaled(tokens.isa, sums, 1.0, balanced);
                sums[experts] += log_sum * log_sum;
                let chosen =
                    (0..top_k).filter_map(|choice| usize::try_from(ids.get(token, choice)).ok());
                chosen
                    .filter(|&id| id < experts)
                    .chain([experts])
                    .for_each(|index| counts[index] += 1);
            }
        },
    );

    let (mut sums, mut counts) = (vec![0.0; experts + 1], job.counts.host_mut::<u32>()?);
    counts.fill(0);
    for part in scratch.host::<u32>()?.chunks(2 * (experts + 1)) {
        add_scaled(tokens.isa, &mut sums, 1.0, bytemuck::cast_slice(part));
        counts.iter_mut().zip(&part[experts + 1..]).for_each(|(total, count)| *total += count);
    }
    let real = counts[experts].max(1) as f32;
    let loads: Vec<f32> = counts[..experts].iter().map(|&count| count as f32 / real).collect();
    let balance = experts as f32 * dot(&loads, &sums[..experts]);
    values.host_mut::<f32>()?.copy_from_slice(&[balance / real, sums[experts] / real]);
    Ok(())
}

pub(crate) fn backward(
    tuning: Tuning,
    job: Losses<'_>,
    grad: &Tensor,
    grad_logits: &Tensor,
) -> Result<()> {
    let (tokens, experts) = (Tokens::new(tuning, job)?, job.logits.shape()[1]);
    let (counts, grad) = (job.counts.host::<u32>()?, grad.host::<f32>()?);
    let real = counts[experts].max(1) as f32;
    let (by_balance, by_z) = (grad[0] * experts as f32 / real / real, 2.0 * grad[1] / real);
    // Only differences between loads matter, and these are exact where the loads are nearly equal.
    let loads: Vec<f32> = counts[..experts]
        .iter()
        .map(|&count| (i64::from(count) - i64::from(counts[0])) as f32)
        .collect();
    for_each_row(
        [Output::new(grad_logits)?],
        8 * experts,
        3 * experts,
        |token, [mut line], row| {
            if !tokens.is_real(token) {
                return line.zero();
            }
            let ([logits, shares, balanced], log_sum) = tokens.read(token, row);
            let (output, is_softmax) = (line.as_slice::<f32>(), job.scoring == Scoring::Softmax);
            vectorized!(tokens.isa, {
                let mean = dot(balanced, &loads);
                for (index, output) in output.iter_mut().enumerate() {
                    let slope = if is_softmax { 1.0 } else { sigmoid(-logits[index]) };
                    *output = by_balance * balanced[index] * (loads[index] - mean) * slope
                        + by_z * log_sum * shares[index];
                }
            });
        },
    );
    Ok(())
}
