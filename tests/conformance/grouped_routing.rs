//! Grouped sigmoid routing.

use crate::support::*;

on_each_kernel_path![
    groups_and_bias_steer_only_the_selection,
    matches_the_reference,
    hard_values_give_distinct_ids_and_finite_weights,
];

pub fn options(top_k: usize, groups: usize, top_groups: usize) -> GroupedRoutingOptions {
    let group_score = GroupScore::Best;
    GroupedRoutingOptions {
        top_k,
        groups,
        top_groups,
        group_score,
        bias: None,
        renormalize: true,
        scale: 2.5,
    }
}

fn check(logits: &Tensor, options: &GroupedRoutingOptions) -> Result<RoutingPlan> {
    let (plan, what) = (route_grouped(logits, options)?, format!("{logits:?}, {options:?}"));
    let bias = options.bias.as_ref().map_or(vec![0.0; logits.shape()[1]], f64s);
    let score = match options.group_score {
        GroupScore::Best => reference::GroupScore::Best,
        GroupScore::BestTwo => reference::GroupScore::BestTwo,
    };
    let GroupedRoutingOptions { top_k, groups, top_groups, renormalize, scale, .. } = *options;
    let grouping = reference::Grouping { groups, top_groups, score };
    let (ids, weights) =
        reference::route_grouped(&f64s(logits), &bias, top_k, grouping, renormalize, scale.into());
    let ids: Vec<u32> = ids.into_iter().map(|id| id as u32).collect();
    assert_indices(&what, plan.expert_indices(), &ids);
    assert_close(&what, plan.weights(), &weights);
    Ok(plan)
}

fn groups_and_bias_steer_only_the_selection(device: &Device) -> Result<()> {
    let logits = Tensor::zeros(&[1, 4], F32, device)?;
    let bias = Some(Tensor::from_slice(&[0f32, 0.5, 0.3, 0.4], &[4], device)?);
    for (group_score, ids) in [(GroupScore::Best, [1, 0]), (GroupScore::BestTwo, [3, 2])] {
        let (bias, renormalize) = (bias.clone(), false);
        let plan = check(
            &logits,
            &GroupedRoutingOptions { group_score, bias, renormalize, ..options(2, 2, 1) },
        )?;
        assert_eq!(u32s(plan.expert_indices()), ids);
        assert_eq!(f64s(plan.weights()), [1.25, 1.25]);
    }
    Ok(())
}

/// The seeds give no two scores within f32's rounding of each other, so ids must match exactly.
fn matches_the_reference(device: &Device) -> Result<()> {
    let sizes =
        [(256, 8, 8, 4), (160, 6, 8, 3), (384, 8, 1, 1), (40, 10, 4, 1), (4096, 64, 2048, 100)];
    for (index, (experts, top_k, groups, top_groups)) in sizes.into_iter().enumerate() {
        for (turn, dtype) in DType::FLOATS.into_iter().enumerate() {
            let mut rng = Rng(index as u64);
            let logits = rng.tensor(&[6, experts], 1.0, dtype, device)?;
            let options = GroupedRoutingOptions {
                group_score: if turn == 0 { GroupScore::Best } else { GroupScore::BestTwo },
                bias: Some(relaid(&rng.tensor(&[experts], 0.3, F32, device)?, LAYOUTS[index])?),
                renormalize: (index + turn) % 2 == 0,
                ..options(top_k, groups, top_groups)
            };
            let plan = check(&relaid(&logits, LAYOUTS[index])?, &options)?;
            let tape =
                plan.clone().into_training(&logits, Routing::from(options).weight_options())?;
            assert_same_bits("recomputed weights", tape.routing().weights(), plan.weights());
        }
    }
    check(&Rng(9).tensor(&[3, 4096], 1.0, BF16, device)?, &options(2, 4096, 7))?;
    check(&Tensor::zeros(&[0, 8], F32, device)?, &options(2, 2, 1)).map(drop)
}

fn hard_values_give_distinct_ids_and_finite_weights(device: &Device) -> Result<()> {
    let mut values = Rng(5).values(4 * 16, 1.0);
    values[16 + 9] = f32::NAN;
    values[32 + 2] = f32::INFINITY;
    let logits = Tensor::from_slice(&values, &[4, 16], device)?;
    let mostly_banned: Vec<f32> =
        (0..16).map(|id| if id % 8 == 5 { 0.0 } else { f32::NEG_INFINITY }).collect();
    for bias in [vec![-3.0; 16], mostly_banned, vec![f32::NEG_INFINITY; 16]] {
        for group_score in [GroupScore::Best, GroupScore::BestTwo] {
            let bias = Some(Tensor::from_slice(&bias, &[16], device)?);
            let plan =
                check(&logits, &GroupedRoutingOptions { bias, group_score, ..options(5, 4, 2) })?;
            let finite: Vec<bool> = f64s(plan.weights()).iter().map(|w| w.is_finite()).collect();
            assert_eq!(finite, [[true; 5], [false; 5], [true; 5], [true; 5]].concat());
        }
    }
    for tiny in [-100f32, -1000.] {
        let logits = Tensor::from_slice(&[tiny; 8], &[1, 8], device)?;
        assert_near("underflow", check(&logits, &options(2, 2, 1))?.weights(), &[1.25; 2], 2e-6);
    }
    Ok(())
}
