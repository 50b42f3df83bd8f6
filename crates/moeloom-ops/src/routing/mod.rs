//! Choosing experts for tokens, and the gradient of their weights.

mod losses;
mod options;
mod plan;
mod selected;

pub use losses::{RouterLosses, router_losses};
pub use options::{
    GroupScore, GroupedRoutingOptions, RouterScoring, RouterWeightOptions, Routing, RoutingOptions,
};
pub use plan::{RoutingPlan, route, route_grouped, route_into};
pub use selected::{RoutingTape, selected_router_backward, selected_router_weights};
