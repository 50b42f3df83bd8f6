//! The reference, against values worked out on paper.

use moeloom_reference::{
    Dispatch, GroupScore, Grouping, NO_ROW, Scoring, WeightOptions, grouped_matmul_nt,
    relative_error, route, route_grouped, selected_router_backward, selected_router_weights,
};

const NONE: f64 = f64::NEG_INFINITY;

#[test]
fn routing_orders_by_logit_and_then_by_id() {
    let (ids, weights) = route(&[1.0f64, 2.0, 4.0, 8.0].map(f64::ln), 4, 2, false);
    assert_eq!(ids, [3, 2]);
    assert!(relative_error(&weights, &[8.0 / 15.0, 4.0 / 15.0]) < 1e-15);
    assert_eq!(route(&[-0.0, 0.0, -0.0, 0.0], 4, 4, false), (vec![0, 1, 2, 3], vec![0.25; 4]));
    assert_eq!(route(&[1.0, NONE, 0.0, NONE], 4, 4, true).0, [0, 2, 1, 3]);
    for row in [[0.0, 1.0, f64::NAN], [0.0, 1.0, f64::INFINITY], [NONE; 3]] {
        let (ids, weights) = route(&row, 3, 2, true);
        assert_eq!(ids, [0, 1]);
        assert!(weights.iter().all(|weight| weight.is_nan()));
    }
}

#[test]
fn grouped_routing_stays_inside_the_best_groups() {
    let select = |score| {
        let grouping = Grouping { groups: 2, top_groups: 1, score };
        route_grouped(&[-2000.0; 4], &[0.9, 0.0, 0.5, 0.6], 2, grouping, true, 3.0)
    };
    assert_eq!(select(GroupScore::Best), (vec![0, 1], vec![1.5; 2]));
    assert_eq!(select(GroupScore::BestTwo), (vec![3, 2], vec![1.5; 2]));
}

#[test]
fn repeated_ids_add_up_and_bad_ones_give_nan() {
    let options = WeightOptions { scoring: Scoring::Sigmoid, renormalize: false, scale: 2.0 };
    assert_eq!(selected_router_weights(&[0.0; 3], 3, &[1, 1, 2], 3, options), [1.0; 3]);
    let grad = selected_router_backward(&[0.0; 3], 3, &[1, 1, 2], &[1.0, 2.0, 4.0], 3, options);
    assert_eq!(grad, [0.0, 1.5, 2.0]);
    assert!(selected_router_weights(&[0.0; 3], 3, &[1 << 40], 1, options)[0].is_nan());
}

#[test]
fn dispatch_skips_slots_with_no_expert() {
    let dispatch = Dispatch::new(&[1, -1, 0, 1, 2, 7], 2, 2);
    assert_eq!(dispatch.offsets, [0, 1, 3]);
    assert_eq!(dispatch.slot_rows, [1, NO_ROW, 0, 2, NO_ROW, NO_ROW]);
    let rows = dispatch.gather(&[10.0, 20.0, 30.0], 1);
    assert_eq!(rows, [20.0, 10.0, 20.0, 0.0, 0.0, 0.0]);
    let tokens = dispatch.combine(&rows, &[0.5, f64::NAN, 1.0, 2.0, 1.0, 1.0], 1);
    assert_eq!(tokens[..2], [5.0, 60.0]);
    assert!(tokens[2].is_nan());
}

#[test]
fn grouped_products_zero_their_padding_rows() {
    let weights = [1.0, 3.0, 2.0, 4.0, 2.0, -1.0, 1.0, 3.0];
    let output =
        grouped_matmul_nt(&[1.0, 2.0, 3.0, 4.0, 5.0, 6.0], &weights, &[0, 1, NO_ROW], 2, 2);
    assert_eq!(output, [7.0, 10.0, 2.0, 15.0, 0.0, 0.0]);
}
