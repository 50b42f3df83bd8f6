//! The causal depthwise convolution: every output first, and then the states.

use std::ops::Range;

use moeloom_core::{Result, Tuning};

use super::{
    Isa,
    lines::{Input, Output},
    math::silu,
    parallel::{for_each_chunk, for_each_range},
    vectorized,
};
use crate::{conv::Conv, sequences::Sequences};

/// A task's channels, whose window and weights stay in the first-level cache.
const CHANNELS: usize = 1024;
/// A task's tokens, over which the loading of its window and weights is spread.
const TOKENS: usize = 128;

pub(crate) fn conv(tuning: Tuning, job: Conv<'_>, sequences: Sequences<'_>) -> Result<()> {
    let (isa, ranges, [channels, taps]) =
        (Isa::new(tuning), sequences.ranges()?, job.weight.dims("weight")?);
    let (input, weight) = (Input::new(job.input)?, Input::new(job.weight)?);
    let (output, mut states) = (Output::new(job.output)?, job.states.host_mut::<f32>()?);
    let inputs = Inputs {
        isa,
        input: &input,
        weight: &weight,
        states: &states,
        ranges: &ranges,
        channels,
        taps,
    };

    let (across, down) = (channels.div_ceil(CHANNELS), sequences.tokens.div_ceil(TOKENS));
    let cost = CHANNELS.min(channels) * (TOKENS.min(sequences.tokens) + taps) * taps;
    for_each_range(across * down, cost, &|tasks| {
        for task in tasks {
            let (token, channel) = (task / across * TOKENS, task % across * CHANNELS);
            let (tokens, own) = (
                token..sequences.tokens.min(token + TOKENS),
                channel..channels.min(channel + CHANNELS),
            );
            inputs.convolve(tokens, own, |token, values| {
                // SAFETY: the tasks do not overlap, and each is visited once.
                unsafe { output.part(token, channel, values.len()) }.store(isa, values);
            });
        }
    });

    let remembered = taps - 1;
    for_each_chunk(&mut states, channels * remembered, |sequence, state| {
        let range = &ranges[sequence];
        let fresh = range.len().min(remembered);
        // Moving everything at once drags values across channels, into places that are then overwritten.
        state.copy_within(fresh.., 0);
        for (place, token) in (remembered - fresh..).zip(range.end - fresh..range.end) {
            let values = input.row_values(isa, token);
            state[place..]
                .iter_mut()
                .step_by(remembered)
                .zip(values)
                .for_each(|(kept, value)| *kept = value);
        }
    });
    Ok(())
}

struct Inputs<'a> {
    isa: Isa,
    input: &'a Input<'a>,
    weight: &'a Input<'a>,
    states: &'a [f32],
    ranges: &'a [Range<usize>],
    channels: usize,
    taps: usize,
}

impl Inputs<'_> {
    /// Calls `emit` with each token's outputs for `channels`.
    fn convolve(&self, tokens: Range<usize>, channels: Range<usize>, emit: impl Fn(usize, &[f32])) {
        let (isa, taps, width) = (self.isa, self.taps, channels.len());
        let [mut weights, mut window] = [(); 2].map(|()| vec![0.0; taps * width]);
        let mut sums = vec![0.0; width];
        self.weight.row(channels.start).load(isa, &mut window);
        for (tap, weights) in weights.chunks_mut(width).enumerate() {
            take_column(&window[tap..], taps, weights);
        }
        // The window is a ring, in which a token's input is row `token % taps`.
        let slot = |token: usize| token % taps * width..(token % taps + 1) * width;
        let load = |token: usize, values: &mut [f32]| {
            self.input.line([token, channels.start], 1).load(isa, values)
        };

        let first = self.ranges.partition_point(|range| range.end <= tokens.start);
        for (sequence, range) in self
            .ranges
            .iter()
            .enumerate()
            .skip(first)
            .take_while(|(_, range)| range.start < tokens.end)
        {
            let start = range.start.max(tokens.start);
            for back in 1..taps {
                let values = &mut window[slot(start + taps - back)];
                if back <= start - range.start {
                    load(start - back, values);
                } else {
                    let state =
                        &self.states[(sequence * self.channels + channels.start) * (taps - 1)..];
                    take_column(
                        &state[taps - 1 - back + (start - range.start)..],
                        taps - 1,
                        values,
                    );
                }
            }
            for token in start..range.end.min(tokens.end) {
                load(token, &mut window[slot(token)]);
                vectorized!(isa, {
                    sums.fill(0.0);
                    for (tap, weights) in weights.chunks(width).enumerate() {
                        for ((sum, weight), value) in
                            sums.iter_mut().zip(weights).zip(&window[slot(token + 1 + tap)])
                        {
                            *sum += weight * value;
                        }
                    }
                    for sum in sums.iter_mut() {
                        *sum = silu(*sum);
                    }
                });
                emit(token, &sums);
            }
        }
    }
}

fn take_column(matrix: &[f32], pitch: usize, column: &mut [f32]) {
    column
        .iter_mut()
        .zip(matrix.iter().step_by(pitch))
        .for_each(|(target, &value)| *target = value);
}
