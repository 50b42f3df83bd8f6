//! A transport over any library's all-to-all collective.

use moeloom_autograd::{DType, Device, Error, Result, RoutingPlan, Tensor};

use crate::{
    Exchange, ParallelExperts, Transport, records,
    transport::{check_exchange, check_fingerprint, check_send_offsets, receive_offsets},
};

/// A contiguous matrix with a range of rows for each rank.
#[derive(Clone, Copy, Debug)]
pub struct Shares<'a> {
    /// A whole tensor from the device's allocator.
    pub rows: &'a Tensor,
    /// Rank r's share is the rows `offsets[r]..offsets[r + 1]`.
    pub offsets: &'a [u32],
}

impl Shares<'_> {
    /// Each rank's rows.
    pub fn split(self) -> Result<Vec<Tensor>> {
        let share = |pair: &[u32]| {
            self.rows.narrow(0, pair[0] as usize, pair[1].saturating_sub(pair[0]) as usize)
        };
        self.offsets.windows(2).map(share).collect()
    }
}

/// The one collective that a [`Collective`] needs.
pub trait AllToAll: Send {
    /// Sends each rank its share of `outgoing`, and fills its share of `incoming`, in the order of
    /// the device's other work.
    fn all_to_all(&mut self, outgoing: Shares<'_>, incoming: Shares<'_>) -> Result<()>;
}

/// A rank that reaches the others through an [`AllToAll`].
///
/// That needs counts on the host, so an exchange waits for the GPU and cannot be captured. Every
/// rank sees a differing layout or too small a buffer, and the transport stays usable after them.
pub struct Collective<A> {
    rank: usize,
    ranks: usize,
    device: Device,
    link: A,
}

/// What each rank tells every other before an exchange.
struct Announcement<'a> {
    fingerprint: u64,
    entries: usize,
    capacity: usize,
    send_offsets: &'a [u32],
}

impl<'a> Announcement<'a> {
    const FIXED_WORDS: usize = 4;

    fn parse(words: &'a [u32]) -> Self {
        Self {
            fingerprint: u64::from(words[0]) | u64::from(words[1]) << 32,
            entries: words[2] as usize,
            capacity: words[3] as usize,
            send_offsets: &words[Self::FIXED_WORDS..],
        }
    }

    fn words(&self) -> Vec<u32> {
        let fixed = [
            self.fingerprint as u32,
            (self.fingerprint >> 32) as u32,
            self.entries as u32,
            self.capacity as u32,
        ];
        [&fixed, self.send_offsets].concat()
    }
}

impl<A: AllToAll> Collective<A> {
    /// Rank number `rank` of the `ranks` that `link` joins, with its records on `device`.
    pub fn new(link: A, rank: usize, ranks: usize, device: &Device) -> Result<Self> {
        if rank >= ranks {
            return Err(Error::invalid("rank", format!("less than {ranks}"), rank));
        }
        Ok(Self { rank, ranks, device: device.clone(), link })
    }

    /// `experts` with just the capacity for what reaches them when each rank sends its `tokens` by
    /// its `plan`. Every rank must call it.
    pub fn fit(
        &mut self,
        experts: ParallelExperts,
        tokens: &Tensor,
        plan: &RoutingPlan,
    ) -> Result<ParallelExperts> {
        let offsets = experts.trip(self, tokens, plan, None)?.departures().to_vec::<u32>()?;
        let counts: Vec<u32> = offsets.windows(2).map(|pair| pair[1] - pair[0]).collect();
        Ok(experts.with_capacity(self.swap(&counts)?.iter().map(|&count| count as usize).sum()))
    }

    /// Sends each rank an equal share of `words`, and returns the share that each sent here.
    fn swap(&mut self, words: &[u32]) -> Result<Vec<u32>> {
        let (shape, offsets) =
            ([self.ranks, words.len() / self.ranks], &Vec::from_iter(0..=self.ranks as u32));
        let outgoing = Tensor::from_slice(words, &shape, &self.device)?;
        let incoming = Tensor::empty(&shape, DType::U32, &self.device)?;
        self.link
            .all_to_all(Shares { rows: &outgoing, offsets }, Shares { rows: &incoming, offsets })?;
        incoming.to_vec()
    }

    /// Checks every rank's part, so that all fail together. Returns this rank's receive offsets.
    fn agree(&mut self, own: &Announcement<'_>) -> Result<Vec<u32>> {
        let words = own.words();
        let table = self.swap(&words.repeat(self.ranks))?;
        let all: Vec<_> = table.chunks(words.len()).map(Announcement::parse).collect();
        for (peer, theirs) in all.iter().enumerate() {
            check_fingerprint(self.rank, own.fingerprint, peer, theirs.fingerprint)?;
            check_send_offsets(peer, theirs.send_offsets, theirs.entries)?;
        }
        let offsets_at = |rank: usize| {
            let count = |sender: &Announcement<'_>| {
                sender.send_offsets[rank + 1] - sender.send_offsets[rank]
            };
            receive_offsets(rank, &all.iter().map(count).collect::<Vec<_>>(), all[rank].capacity)
        };
        (0..self.ranks).try_for_each(|rank| offsets_at(rank).map(drop))?;
        offsets_at(self.rank)
    }

    /// Room for the records up to the last offset.
    fn staging(&self, offsets: &[u32], record_bytes: usize) -> Result<Tensor> {
        Tensor::empty(&[offsets[self.ranks] as usize, record_bytes], DType::U8, &self.device)
    }
}

impl<A: AllToAll> Transport for Collective<A> {
    fn rank(&self) -> usize {
        self.rank
    }

    fn ranks(&self) -> usize {
        self.ranks
    }

    fn device(&self) -> &Device {
        &self.device
    }

    fn exchange(&mut self, exchange: Exchange<'_>) -> Result<()> {
        check_exchange(self, &exchange)?;
        let Exchange { send, receive, .. } = exchange;
        let send_offsets = &exchange.send_offsets.to_vec::<u32>()?;
        let (entries, capacity) = (send.entries(), receive.entries());
        let offsets = self.agree(&Announcement {
            fingerprint: exchange.fingerprint(),
            entries,
            capacity,
            send_offsets,
        })?;
        exchange.receive_offsets.write_slice(&offsets)?;

        let record_bytes = send.layout().packed_bytes();
        let sent = self.staging(send_offsets, record_bytes)?;
        let received = self.staging(&offsets, record_bytes)?;
        records::pack(&send.first(sent.shape()[0])?, &sent, None)?;
        let outgoing = Shares { rows: &sent, offsets: send_offsets };
        self.link.all_to_all(outgoing, Shares { rows: &received, offsets: &offsets })?;
        records::unpack(&received, &receive.first(received.shape()[0])?, None)
    }
}
