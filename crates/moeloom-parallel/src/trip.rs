//! One batch's way to the ranks that hold its experts, and back.

use moeloom_autograd::{DType, Error, Result, RoutingPlan, SlotGradients, Tensor, contiguous};
use moeloom_kernels::packing::{Packing, PackingBuffers, pack};

use crate::{Exchange, Sharding, Transport, records::RecordRows};

/// Which tokens went to which rank, and how many came from each.
#[derive(Clone, Debug)]
pub(crate) struct Trip {
    /// The tokens sorted by destination, as if each rank were an expert.
    by_rank: Packing,
    arrivals: Tensor,
    sharding: Sharding,
    capacity: usize,
    /// What the ranks' layers must agree on.
    tag: u64,
}

/// What a leg of the trip carries. Ranks that are on different legs get an error.
#[derive(Clone, Copy)]
pub(crate) enum Leg {
    Tokens,
    Outputs,
    OutputGradients,
    InputGradients,
}

fn with_fields(rows: RecordRows, fields: &[&Tensor]) -> Result<RecordRows> {
    fields.iter().try_fold(rows, |rows, field| rows.with_field(field, field.dtype().size()))
}

fn with_rows(like: &Tensor, rows: usize) -> Result<Tensor> {
    Tensor::empty(&[rows, like.shape()[1]], like.dtype(), like.device())
}

/// `matrix`, copied unless its rows are dense.
fn dense_rows(matrix: &Tensor) -> Result<Tensor> {
    if matrix.is_dense_along(1) { Ok(matrix.clone()) } else { contiguous(matrix) }
}

impl Trip {
    /// Sorts the tokens by destination. `arrivals` are those of a trip that has already started.
    pub(crate) fn new(
        sharding: Sharding,
        ranks: usize,
        capacity: usize,
        (tokens, plan): (&Tensor, &RoutingPlan),
        arrivals: Option<Tensor>,
    ) -> Result<Self> {
        let (device, count, places) = (tokens.device(), plan.tokens(), plan.top_k().min(ranks));
        if plan.device() != device {
            return Err(Error::device("plan", device, plan.device()));
        }
        let destinations = Tensor::empty(&[count, places], DType::U32, device)?;
        sharding.destinations(plan.expert_indices(), &destinations)?;
        Ok(Self {
            by_rank: pack(&destinations, PackingBuffers::allocate(device, count, places, ranks)?)?,
            arrivals: arrivals
                .map_or_else(|| Tensor::empty(&[ranks + 1], DType::U32, device), Ok)?,
            sharding,
            capacity,
            tag: (plan.experts() as u64) << 16 | (tokens.dtype() as u64) << 8,
        })
    }

    pub(crate) fn tokens(&self) -> usize {
        self.by_rank.tokens()
    }

    /// u32 `[ranks+1]`: where the tokens for each rank start.
    pub(crate) fn departures(&self) -> &Tensor {
        self.by_rank.offsets()
    }

    /// u32 `[ranks+1]`: where the tokens from each rank start.
    pub(crate) fn arrivals(&self) -> &Tensor {
        &self.arrivals
    }

    /// Sends each token once to each rank that holds one of its experts.
    ///
    /// Returns the tokens that arrive, `[capacity,H]`, and their plan among this rank's experts. The
    /// rows that nothing arrives for have no expert.
    pub(crate) fn start(
        &self,
        transport: &mut dyn Transport,
        tokens: &Tensor,
        plan: &RoutingPlan,
    ) -> Result<(Tensor, RoutingPlan)> {
        let Self { sharding, capacity, .. } = *self;
        let (device, rank, ids) = (tokens.device(), transport.rank(), plan.expert_indices());
        let sent = [ids.clone(), plan.weights().clone(), dense_rows(tokens)?];
        let [slots, scales, arrived] = sent.each_ref().map(|part| with_rows(part, capacity));
        let received = [slots?, scales?, arrived?];
        received[0].fill_bytes(0xFF)?;
        let records = |[slots, scales, tokens]: &[Tensor; 3]| {
            let rows = RecordRows::new(slots.shape()[0], device)?.with_slots(slots)?;
            with_fields(rows.with_scales(scales)?, &[tokens])
        };
        self.go_out(transport, Leg::Tokens, records(&sent)?, &records(&received)?, &self.arrivals)?;

        let [slots, scales, arrived] = received;
        let local_ids = with_rows(&slots, capacity)?;
        sharding.localize(rank, &slots, &local_ids)?;
        let plan = RoutingPlan::from_weights(&local_ids, &scales, sharding.experts_of(rank).len())?;
        Ok((arrived, plan))
    }

    /// Sends a row for each token after the tokens, so that the rows arrive in the same places.
    pub(crate) fn follow(
        &self,
        transport: &mut dyn Transport,
        leg: Leg,
        rows: &Tensor,
    ) -> Result<Tensor> {
        let (device, arrived) = (rows.device(), with_rows(rows, self.capacity)?);
        let send =
            with_fields(RecordRows::new(self.by_rank.tokens(), device)?, &[&dense_rows(rows)?])?;
        let receive = with_fields(RecordRows::new(self.capacity, device)?, &[&arrived])?;
        self.go_out(transport, leg, send, &receive, &self.spare_offsets()?).map(|()| arrived)
    }

    /// Returns each arrival's row of each of `fields` to its token's rank, for [`Trip::shares`].
    pub(crate) fn come_back(
        &self,
        transport: &mut dyn Transport,
        leg: Leg,
        fields: &[&Tensor],
    ) -> Result<Vec<Tensor>> {
        let (device, rows) = (fields[0].device(), self.by_rank.rows());
        let returned: Vec<Tensor> =
            fields.iter().map(|field| with_rows(field, rows)).collect::<Result<_>>()?;
        transport.exchange(Exchange {
            send: &with_fields(RecordRows::new(self.capacity, device)?, fields)?,
            send_offsets: &self.arrivals,
            receive: &with_fields(
                RecordRows::new(rows, device)?,
                &returned.iter().collect::<Vec<_>>(),
            )?,
            receive_offsets: &self.spare_offsets()?,
            tag: self.tag | leg as u64,
        })?;
        Ok(returned)
    }

    /// The rows that came back, as each token's terms of a sum.
    pub(crate) fn shares(&self, returned: &Tensor) -> SlotGradients {
        SlotGradients::from_packed(self.by_rank.clone(), returned.clone())
    }

    fn go_out(
        &self,
        transport: &mut dyn Transport,
        leg: Leg,
        send: RecordRows,
        receive: &RecordRows,
        receive_offsets: &Tensor,
    ) -> Result<()> {
        transport.exchange(Exchange {
            send: &send.with_map(self.by_rank.row_tokens())?,
            send_offsets: self.by_rank.offsets(),
            receive,
            receive_offsets,
            tag: self.tag | leg as u64,
        })
    }

    /// For a leg whose offsets are already known from the first.
    fn spare_offsets(&self) -> Result<Tensor> {
        Tensor::empty(self.arrivals.shape(), DType::U32, self.arrivals.device())
    }
}
