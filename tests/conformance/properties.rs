//! Seeded random shapes, dtypes and layouts against the reference.

use proptest::{prelude::*, sample::select};

use crate::{dispatch, grouped_matmul, routing, selected_routing, support::*};

on_each_kernel_path![routing_and_its_gradient, rows, grouped_products, layers];

fn dtypes() -> impl Strategy<Value = DType> {
    select(&DType::FLOATS[..])
}

fn layouts() -> impl Strategy<Value = Layout> {
    select(&LAYOUTS[..])
}

/// Half of the widths are multiples of 8, which take other kernels.
fn widths() -> impl Strategy<Value = usize> {
    prop_oneof![8..100usize, (1..18usize).prop_map(|eights| 8 * eights)]
}

fn routing_and_its_gradient(device: &Device) -> Result<()> {
    let cases =
        (1..20usize, 2..600usize, 1..=MAX_TOP_K, any::<bool>(), dtypes(), layouts(), any::<u64>());
    for_all(16, cases, |(tokens, experts, top_k, renormalize, dtype, layout, seed)| {
        let logits = Rng(seed).tensor(&[tokens, experts], 2.0, dtype, device)?;
        let options = RoutingOptions { top_k: top_k.min(experts), renormalize };
        let ids = ids_of(routing::check_route(&logits, options)?.expert_indices());
        selected_routing::check_selected(&logits, &ids, options.top_k, options.into(), layout)
            .map(drop)
    });
    Ok(())
}

fn rows(device: &Device) -> Result<()> {
    let cases = (0..50usize, 1..12usize, 1..50usize, widths(), dtypes(), layouts(), any::<u64>());
    for_all(12, cases, |(tokens, top_k, experts, width, dtype, layout, seed)| {
        let ids = dispatch::ids_with_gaps(&mut Rng(seed), tokens * top_k, experts, 6);
        dispatch::check_rows(&ids, [top_k, experts, width], dtype, layout, device)
    });
    Ok(())
}

fn grouped_products(device: &Device) -> Result<()> {
    let cases = (0..200usize, 1..9usize, widths(), widths(), dtypes(), layouts(), any::<u64>());
    for_all(12, cases, |(rows, count, n, k, dtype, layout, seed)| {
        let groups = grouped_matmul::random_groups(rows, count, seed);
        grouped_matmul::check_product(&groups, [count, n, k], dtype, layout, device)
    });
    Ok(())
}

fn layers(device: &Device) -> Result<()> {
    let cases = (4..50usize, widths(), widths(), 4..12usize, 1..=4usize, dtypes(), layouts());
    for_all(10, cases, |(tokens, hidden, width, experts, top_k, dtype, layout)| {
        LayerCase::new([tokens, hidden, width, experts, top_k], dtype, device)?
            .map(|tensor| relaid(tensor, layout))?
            .check()
    });
    Ok(())
}
