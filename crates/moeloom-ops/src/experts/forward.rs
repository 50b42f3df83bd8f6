//! The forward pass through the experts.

use moeloom_core::{Carver, DType, Result, Tensor, WeightsRef, Workspace};
use moeloom_kernels::{
    activation,
    few_tokens::{self, FewTokens},
    gemm::{self, Operand, Projection, SwiGlu},
    packing::{Packing, PackingBuffers, pack},
    rows,
};

use super::{ExpertsTape, SwiGluExperts};
use crate::{
    Dispatched, Routing, RoutingOptions, RoutingPlan, check,
    layout::{aligned_rows, allocate, contiguous, dense_rows, empty_like, write_rows},
};

/// The packed rows between the two products, and after them.
struct RowScratch {
    /// Plain SwiGLU needs these only for a tape.
    pre_activations: Option<Tensor>,
    activations: Tensor,
    outputs: Tensor,
}

impl RowScratch {
    /// Carves all but the pre-activations and the outputs that the caller brings.
    fn carve(
        carver: &mut Carver<'_>,
        experts: &SwiGluExperts,
        rows: usize,
        [pre_activations, outputs]: [Option<&Tensor>; 2],
    ) -> Result<Self> {
        let mut matrix = |width| carver.take(&[rows, width], experts.dtype());
        let pre_activations = match pre_activations {
            None if !experts.is_plain_swiglu() => Some(matrix(experts.pre_width())?),
            given => given.cloned(),
        };
        let activations = matrix(experts.intermediate())?;
        let outputs = match outputs {
            None => aligned_rows(carver, [rows, experts.hidden()], experts.dtype())?,
            Some(given) => given.clone(),
        };
        Ok(Self { pre_activations, activations, outputs })
    }
}

/// All the scratch of a forward pass that saves nothing.
pub(crate) struct RoutedScratch {
    /// For a caller that has logits and not yet a plan.
    plan: RoutingPlan,
    buffers: PackingBuffers,
    rows: RowScratch,
}

impl RoutedScratch {
    pub(crate) fn carve(
        carver: &mut Carver<'_>,
        experts: &SwiGluExperts,
        tokens: usize,
        top_k: usize,
    ) -> Result<Self> {
        Ok(Self {
            buffers: PackingBuffers::carve(carver, tokens, top_k, experts.count())?,
            plan: RoutingPlan::carve(carver, [tokens, top_k], experts.count())?,
            rows: RowScratch::carve(carver, experts, tokens * top_k, [None; 2])?,
        })
    }

    /// Runs `experts` on checked arguments, as `self.plan` says.
    fn run(self, experts: &SwiGluExperts, tokens: &Tensor, output: &Tensor) -> Result<()> {
        let (experts, tokens) = (&experts.readable()?, &dense_rows(tokens)?);
        let (ids, weights) = (self.plan.expert_indices(), self.plan.weights());
        write_rows(output, |output| {
            let routing = few_tokens::Routing::Given { ids, weights };
            if self.try_few_tokens(experts, tokens, routing, output)? {
                return Ok(());
            }
            let packing = pack(ids, self.buffers.clone())?;
            experts.apply(&packing, Operand::by_token(tokens), &self.rows)?;
            rows::sum_slots(&packing, &self.rows.outputs, Some(weights), None, output)
        })
    }

    /// Like `run`, routing by checked `logits` first.
    pub(crate) fn route_and_run(
        self,
        logits: &Tensor,
        routing: &Routing,
        experts: &SwiGluExperts,
        tokens: &Tensor,
        output: &Tensor,
    ) -> Result<()> {
        let (experts, tokens, logits) =
            (&experts.readable()?, &dense_rows(tokens)?, &dense_rows(logits)?);
        write_rows(output, |output| {
            if let Routing::Softmax(RoutingOptions { top_k, renormalize }) = *routing
                && logits.dtype() == DType::F32
            {
                let routing = few_tokens::Routing::Softmax { logits, top_k, renormalize };
                if self.try_few_tokens(experts, tokens, routing, output)? {
                    return Ok(());
                }
            }
            self.plan.fill(logits, routing)?;
            self.run(experts, tokens, output)
        })
    }

    fn try_few_tokens(
        &self,
        experts: &SwiGluExperts,
        tokens: &Tensor,
        routing: few_tokens::Routing<'_>,
        output: &Tensor,
    ) -> Result<bool> {
        let Some([gate, up]) = &experts.swiglu_halves()? else { return Ok(false) };
        let (down, activations) = (&experts.down, &self.rows.activations);
        let (gate, up, down) = (gate.as_ref(), up.as_ref(), down.as_ref());
        FewTokens { tokens, routing, gate, up, down, activations, output }.try_run()
    }
}

impl SwiGluExperts {
    /// Routes `tokens [T,H]` by `logits [T,E]`, and gives each one's weighted sum of its experts.
    ///
    /// It never builds the packed input, and has the bits of the separate steps.
    pub fn forward(
        &self,
        tokens: &Tensor,
        logits: &Tensor,
        routing: impl Into<Routing>,
    ) -> Result<Tensor> {
        let routing = routing.into();
        let (output, mut workspace) = self.output_and_workspace(tokens, routing.top_k())?;
        self.forward_into(tokens, logits, routing, &output, &mut workspace).map(|()| output)
    }

    /// Like [`forward`](Self::forward), into `output [T,H]`.
    pub fn forward_into(
        &self,
        tokens: &Tensor,
        logits: &Tensor,
        routing: impl Into<Routing>,
        output: &Tensor,
        workspace: &mut Workspace,
    ) -> Result<()> {
        let (routing, count) = (routing.into(), self.check_tokens(tokens)?);
        check::float::<2>("logits", logits)?;
        check::exactly("logits", logits, self.device(), logits.dtype(), &[count, self.count()])?;
        routing.check(self.count(), self.device())?;
        let scratch = self.scratch(tokens, routing.top_k(), output, workspace)?;
        scratch.route_and_run(logits, &routing, self, tokens, output)
    }

    /// Like [`forward`](Self::forward), for tokens that are already routed.
    pub fn forward_routed(&self, tokens: &Tensor, plan: &RoutingPlan) -> Result<Tensor> {
        let (output, mut workspace) = self.output_and_workspace(tokens, plan.top_k())?;
        self.forward_routed_into(tokens, plan, &output, &mut workspace).map(|()| output)
    }

    /// Like [`forward_routed`](Self::forward_routed), into `output [T,H]`.
    pub fn forward_routed_into(
        &self,
        tokens: &Tensor,
        plan: &RoutingPlan,
        output: &Tensor,
        workspace: &mut Workspace,
    ) -> Result<()> {
        self.check_plan(tokens, plan)?;
        let scratch = self.scratch(tokens, plan.top_k(), output, workspace)?;
        RoutedScratch { plan: plan.clone(), ..scratch }.run(self, tokens, output)
    }

    /// The workspace that the `_into` forms need for up to `tokens` tokens.
    pub fn workspace_bytes(&self, tokens: usize, top_k: usize) -> Result<usize> {
        Workspace::measure(self.device(), |carver| {
            RoutedScratch::carve(carver, self, tokens, top_k)
        })
    }

    /// Applies each packed row's expert to it, giving `[T·k,H]`. Padding rows give zeros.
    pub fn forward_dispatched(&self, dispatched: &Dispatched) -> Result<Tensor> {
        let (packing, values) = (&dispatched.packing, dispatched.values());
        self.check_matrix("dispatched", values, [packing.rows(), self.hidden()])?;
        self.check_count("dispatched", packing.experts())?;
        let outputs = empty_like(values, values.shape())?;
        let scratch = allocate(self.device(), |carver| {
            RowScratch::carve(carver, self, packing.rows(), [None, Some(&outputs)])
        })?;
        self.readable()?.apply(packing, Operand::in_order(&dense_rows(values)?), &scratch)?;
        rows::zero_padding(packing, false, &scratch.outputs).map(|()| scratch.outputs)
    }

    /// Like [`forward_routed`](Self::forward_routed) and with its bits, also giving a tape.
    ///
    /// The tape shares `tokens`, the plan and the weights, which must not change before its
    /// backward pass. The only activations that it owns are the pre-activations `[T·k,2I]`.
    pub fn forward_training(
        &self,
        tokens: &Tensor,
        plan: &RoutingPlan,
    ) -> Result<(Tensor, ExpertsTape)> {
        self.check_plan(tokens, plan)?;
        let (rows, tokens) = (plan.tokens() * plan.top_k(), dense_rows(tokens)?);
        let pre_activations = empty_like(&tokens, &[rows, self.pre_width()])?;
        let output = empty_like(&tokens, tokens.shape())?;
        let scratch = allocate(tokens.device(), |carver| {
            RowScratch::carve(carver, self, rows, [Some(&pre_activations), None])
        })?;
        let (experts, packing, weights) = (self.readable()?, plan.pack()?, plan.weights().clone());
        experts.apply(&packing, Operand::by_token(&tokens), &scratch)?;
        rows::sum_slots(&packing, &scratch.outputs, Some(&weights), None, &output)?;
        Ok((output, ExpertsTape { experts, tokens, packing, weights, pre_activations }))
    }

    /// The tape of an earlier [`forward_training`](Self::forward_training) with these arguments, for
    /// a framework that keeps only tensors between the passes.
    pub fn restore_tape(
        &self,
        tokens: &Tensor,
        plan: &RoutingPlan,
        pre_activations: &Tensor,
    ) -> Result<ExpertsTape> {
        self.check_plan(tokens, plan)?;
        let shape = [plan.tokens() * plan.top_k(), self.pre_width()];
        check::like("pre_activations", pre_activations, tokens, &shape)?;
        Ok(ExpertsTape {
            experts: self.readable()?,
            tokens: dense_rows(tokens)?,
            packing: plan.pack()?,
            weights: plan.weights().clone(),
            pre_activations: contiguous(pre_activations)?,
        })
    }

    fn output_and_workspace(&self, tokens: &Tensor, top_k: usize) -> Result<(Tensor, Workspace)> {
        let bytes = self.workspace_bytes(self.check_tokens(tokens)?, top_k)?;
        Ok((empty_like(tokens, tokens.shape())?, Workspace::new(bytes, tokens.device())?))
    }

    /// Checks `output`, and cuts up `workspace`.
    fn scratch(
        &self,
        tokens: &Tensor,
        top_k: usize,
        output: &Tensor,
        workspace: &mut Workspace,
    ) -> Result<RoutedScratch> {
        check::like("output", output, tokens, tokens.shape())?;
        RoutedScratch::carve(
            &mut workspace.carver(tokens.device())?,
            self,
            tokens.shape()[0],
            top_k,
        )
    }

    /// Both products of readable experts, leaving each real row's result in `scratch.outputs`.
    fn apply(&self, packing: &Packing, input: Operand<'_>, scratch: &RowScratch) -> Result<()> {
        let (pre_activations, activations) =
            (scratch.pre_activations.as_ref(), &scratch.activations);
        if let Some([gate, up]) = &self.swiglu_halves()? {
            let (gate, up) = (gate.as_ref(), up.as_ref());
            gemm::swiglu(SwiGlu { packing, input, gate, up, activations, pre_activations })?;
        } else if let Some(both) = pre_activations {
            let (first, second) = self.gate_up.parts();
            for (index, part) in [first].into_iter().chain(second).enumerate() {
                let width = part.shape()[1];
                project(
                    packing,
                    input,
                    (part, None),
                    false,
                    &both.narrow(1, index * width, width)?,
                )?;
            }
            activation::activate(
                self.units(packing, both),
                self.gate_up_bias.as_ref(),
                activations,
            )?;
        }
        project(
            packing,
            Operand::in_order(activations),
            (self.down.as_ref(), None),
            false,
            &scratch.outputs,
        )?;
        let add = |bias| activation::add_bias(packing, bias, &scratch.outputs);
        self.down_bias.as_ref().map_or(Ok(()), add)
    }
}

/// Each packed row times its expert's weights `[N,K]`, or `[K,N]` if `transposed`. The second
/// continue the first along K.
pub(super) fn project(
    packing: &Packing,
    input: Operand<'_>,
    (weights, more_weights): (WeightsRef<'_>, Option<WeightsRef<'_>>),
    transposed: bool,
    output: &Tensor,
) -> Result<()> {
    let packing = Some(packing);
    gemm::project(Projection {
        packing,
        input,
        weights,
        more_weights,
        transposed,
        output,
        output_by_slot: false,
    })
}
