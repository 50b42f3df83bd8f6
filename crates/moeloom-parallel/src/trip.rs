//! One batch's way to the ranks that hold its experts, and back.

use moeloom_autograd::{DType, Result, RoutingPlan, Tensor, contiguous};
use moeloom_kernels::{
    packing::{Packing, PackingBuffers, pack},
    rows::sum_slots,
};

use crate::{Exchange, Sharding, Transport, records::RecordRows};

/// Which tokens went to which rank, and how many came from each.
#[derive(Clone, Debug)]
pub(crate) struct Trip {
    /// The tokens sorted by destination, as if each rank were an expert.
    by_rank: Packing,
    arrivals: Tensor,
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
    /// Sends each token once to each rank that holds one of its experts.
    ///
    /// Returns the tokens that arrive, `[capacity,H]`, and their plan among this rank's experts. The
    /// rows that nothing arrives for have no expert.
    pub(crate) fn start(
        transport: &mut dyn Transport,
        sharding: Sharding,
        capacity: usize,
        (tokens, plan): (&Tensor, &RoutingPlan),
    ) -> Result<(Self, Tensor, RoutingPlan)> {
        let (device, rank, ranks) = (tokens.device(), transport.rank(), transport.ranks());
        let (count, ids, places) = (plan.tokens(), plan.expert_indices(), plan.top_k().min(ranks));
        let destinations = Tensor::empty(&[count, places], DType::U32, device)?;
        sharding.destinations(ids, &destinations)?;
        let trip = Self {
            by_rank: pack(&destinations, PackingBuffers::allocate(device, count, places, ranks)?)?,
            arrivals: Tensor::empty(&[ranks + 1], DType::U32, device)?,
            capacity,
            tag: (plan.experts() as u64) << 16 | (tokens.dtype() as u64) << 8,
        };

        let sent = [ids.clone(), plan.weights().clone(), dense_rows(tokens)?];
        let [slots, scales, arrived] = sent.each_ref().map(|part| with_rows(part, capacity));
        let received = [slots?, scales?, arrived?];
        received[0].fill_bytes(0xFF)?;
        let records = |[slots, scales, tokens]: &[Tensor; 3]| {
            let rows = RecordRows::new(slots.shape()[0], device)?.with_slots(slots)?;
            with_fields(rows.with_scales(scales)?, &[tokens])
        };
        trip.go_out(transport, Leg::Tokens, records(&sent)?, &records(&received)?, &trip.arrivals)?;

        let [slots, scales, arrived] = received;
        let local_ids = with_rows(&slots, capacity)?;
        sharding.localize(rank, &slots, &local_ids)?;
        let plan = RoutingPlan::from_weights(&local_ids, &scales, sharding.experts_of(rank).len())?;
        Ok((trip, arrived, plan))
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

    /// Returns each arrival's row of each of `fields` to its token's rank, for [`Trip::sum`].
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

    /// Each token's sum of the rows that came back for it, plus `addend`.
    pub(crate) fn sum(&self, returned: &Tensor, addend: Option<&Tensor>) -> Result<Tensor> {
        let output = with_rows(returned, self.by_rank.tokens())?;
        sum_slots(&self.by_rank, returned, None, addend, &output).map(|()| output)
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
