//! Expert ids when the experts are spread over ranks.

use moeloom_core::{Result, Tensor, Tuning};

use crate::{packing::NONE, sharding::Sharding};

pub(crate) fn destinations(
    _: Tuning,
    sharding: Sharding,
    ids: &Tensor,
    output: &Tensor,
) -> Result<()> {
    let (Sharding { experts, ranks }, top_k) = (sharding, ids.shape()[1]);
    let (ids, mut output) = (ids.host::<u32>()?, output.host_mut::<u32>()?);
    output.fill(NONE);
    for (ids, list) in ids.chunks(top_k).zip(output.chunks_mut(top_k.min(ranks))) {
        for id in ids.iter().map(|&id| id as usize).filter(|&id| id < experts) {
            let owner = (((id + 1) * ranks - 1) / experts) as u32;
            if let Some(place) = list.iter_mut().find(|place| [owner, NONE].contains(place)) {
                *place = owner;
            }
        }
    }
    Ok(())
}

pub(crate) fn localize(
    _: Tuning,
    sharding: Sharding,
    rank: usize,
    ids: &Tensor,
    output: &Tensor,
) -> Result<()> {
    let own = sharding.experts_of(rank);
    for (&id, local) in ids.host::<u32>()?.iter().zip(output.host_mut::<u32>()?.iter_mut()) {
        *local = if own.contains(&(id as usize)) { id - own.start as u32 } else { NONE };
    }
    Ok(())
}
