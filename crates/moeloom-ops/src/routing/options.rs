//! The ways to turn logits into a choice of experts and their weights.

use moeloom_core::{DType, Device, Error, Result, Tensor};
pub use moeloom_kernels::routing::Scoring as RouterScoring;
use moeloom_kernels::routing::{self as kernels, GroupedRule, WeightRule};

use crate::check;

/// Softmax top-k routing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RoutingOptions {
    /// Experts for each token: from 1 to E, and at most [`MAX_TOP_K`](crate::MAX_TOP_K).
    pub top_k: usize,
    /// Divides a token's weights by their sum.
    pub renormalize: bool,
}

impl RoutingOptions {
    /// With one expert and finite logits, this gives every token the weight 1.
    pub(crate) const ONLY_EXPERT: Self = Self { top_k: 1, renormalize: true };
}

/// How a group of experts is ranked.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GroupScore {
    /// By its best expert.
    Best,
    /// By the sum of its best two.
    BestTwo,
}

/// Sigmoid routing that takes experts from the best groups only, as DeepSeek-V3 does.
#[derive(Clone, Debug)]
pub struct GroupedRoutingOptions {
    /// Experts for each token.
    pub top_k: usize,
    /// The number of equal groups of neighbouring experts.
    pub groups: usize,
    /// How many groups a token may use.
    pub top_groups: usize,
    /// How groups are ranked.
    pub group_score: GroupScore,
    /// f32 `[E]`, added to the scores for selection but not for the weights.
    pub bias: Option<Tensor>,
    /// Divides a token's weights by their sum.
    pub renormalize: bool,
    /// Multiplies the weights last. Positive and finite.
    pub scale: f32,
}

impl GroupedRoutingOptions {
    pub(super) fn rule<'a>(&self, bias: Option<&'a Tensor>) -> GroupedRule<'a> {
        GroupedRule {
            bias,
            groups: self.groups,
            top_groups: self.top_groups,
            sum_best_two: self.group_score == GroupScore::BestTwo,
            renormalize: self.renormalize,
            scale: self.scale,
        }
    }
}

/// How the logits of already chosen experts become weights.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct RouterWeightOptions {
    /// How logits become scores.
    pub scoring: RouterScoring,
    /// Divides a token's weights by their sum.
    pub renormalize: bool,
    /// Multiplies the weights last.
    pub scale: f32,
}

impl RouterWeightOptions {
    /// Refuses a scale that is 0, negative, NaN or infinite.
    pub fn validate(&self) -> Result<()> {
        if self.scale > 0.0 && self.scale.is_finite() {
            return Ok(());
        }
        Err(Error::invalid("scale", "a positive, finite number", self.scale))
    }

    pub(crate) fn rule(&self) -> Result<WeightRule> {
        let Self { scoring, renormalize, scale } = *self;
        self.validate().map(|()| WeightRule { scoring, renormalize, scale })
    }
}

impl From<RoutingOptions> for RouterWeightOptions {
    fn from(options: RoutingOptions) -> Self {
        Self { scoring: RouterScoring::Softmax, renormalize: options.renormalize, scale: 1.0 }
    }
}

/// Either kind of routing. Both kinds of options convert into it.
#[derive(Clone, Debug)]
pub enum Routing {
    /// As in [`route`](crate::route).
    Softmax(RoutingOptions),
    /// As in [`route_grouped`](crate::route_grouped).
    Grouped(GroupedRoutingOptions),
}

impl From<RoutingOptions> for Routing {
    fn from(options: RoutingOptions) -> Self {
        Self::Softmax(options)
    }
}

impl From<GroupedRoutingOptions> for Routing {
    fn from(options: GroupedRoutingOptions) -> Self {
        Self::Grouped(options)
    }
}

impl Routing {
    /// Experts for each token.
    pub fn top_k(&self) -> usize {
        match self {
            Self::Softmax(options) => options.top_k,
            Self::Grouped(options) => options.top_k,
        }
    }

    /// The options that give this routing's weights for its own selection.
    pub fn weight_options(&self) -> RouterWeightOptions {
        match *self {
            Self::Softmax(options) => options.into(),
            Self::Grouped(GroupedRoutingOptions { renormalize, scale, .. }) => {
                RouterWeightOptions { scoring: RouterScoring::Sigmoid, renormalize, scale }
            }
        }
    }

    /// Checks that it can choose among `experts` experts on `device`.
    pub(crate) fn check(&self, experts: usize, device: &Device) -> Result<()> {
        kernels::check_limits(experts, self.top_k())?;
        self.weight_options().validate()?;
        let Self::Grouped(options) = self else {
            return kernels::check_choosable(self.top_k(), experts);
        };
        if let Some(bias) = &options.bias {
            check::exactly("bias", bias, device, DType::F32, &[experts])?;
        }
        options.rule(None).check(experts, options.top_k)
    }
}
