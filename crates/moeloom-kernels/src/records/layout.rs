//! Where a token's slots, scales and fields lie in its record.

use std::ops::Range;

use moeloom_core::{Error, Result};
use smallvec::SmallVec;

use crate::routing::MAX_TOP_K;

/// The most payload fields in a record.
pub const MAX_FIELDS: usize = 8;
/// The largest record, in bytes.
pub const MAX_RECORD_BYTES: usize = 1 << 30;

/// One payload field of a record.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FieldLayout {
    /// 1, 2, 4, 8 or 16 bytes.
    pub element_size: usize,
    /// The elements in a row.
    pub elements: usize,
}

/// A token's record: k slots, then at once k scales, then each field on a 16-byte boundary.
///
/// ```
/// use moeloom_kernels::records::{FieldLayout, RecordLayout};
///
/// let layout = RecordLayout::new(3, true, &[FieldLayout { element_size: 2, elements: 9 }])?;
/// assert_eq!(layout.parts(), [0..12, 12..24, 32..50]);
/// assert_eq!(layout.packed_bytes(), 64);
/// # Ok::<(), moeloom_core::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RecordLayout {
    pub(super) top_k: usize,
    pub(super) has_scales: bool,
    pub(super) fields: SmallVec<[FieldLayout; MAX_FIELDS]>,
    parts: SmallVec<[Range<usize>; MAX_FIELDS + 2]>,
}

impl RecordLayout {
    /// A record of `top_k` i32 slots, as many f32 scales if `has_scales`, and `fields`.
    pub fn new(top_k: usize, has_scales: bool, fields: &[FieldLayout]) -> Result<Self> {
        Error::check_limit("top_k", top_k as u128, MAX_TOP_K)?;
        Error::check_limit("the number of fields", fields.len() as u128, MAX_FIELDS)?;
        if has_scales && top_k == 0 {
            return Err(Error::invalid("scales", "slots before them", "given without slots"));
        }
        let words = usize::from(top_k > 0) + usize::from(has_scales);
        let parts = (0..words).map(|index| 4 * top_k * index..4 * top_k * (index + 1)).collect();
        let mut layout = Self { top_k, has_scales, fields: fields.into(), parts };
        for &FieldLayout { element_size, elements } in fields {
            if !(element_size.is_power_of_two() && element_size <= 16) {
                return Err(Error::invalid("element_size", "1, 2, 4, 8 or 16", element_size));
            }
            let start = layout.packed_bytes();
            let end = start as u128 + element_size as u128 * elements as u128;
            Error::check_limit("a record's size in bytes", end, MAX_RECORD_BYTES)?;
            layout.parts.push(start..end as usize);
        }
        Ok(layout)
    }

    /// The bytes of the slots, the scales and each field, for those that the record has.
    pub fn parts(&self) -> &[Range<usize>] {
        &self.parts
    }

    /// The size of a record: a multiple of 16, with zeros in the gaps.
    pub fn packed_bytes(&self) -> usize {
        self.parts.last().map_or(0, |part| part.end.next_multiple_of(16))
    }

    /// A hash of the layout and `tag` that is the same in every process (FNV-1a).
    pub fn fingerprint(&self, tag: u64) -> u64 {
        let fields = self.fields.iter().flat_map(|field| [field.element_size, field.elements]);
        let words =
            [self.top_k, self.has_scales.into()].into_iter().chain(fields).map(|word| word as u64);
        let bytes = words.chain([tag]).flat_map(u64::to_le_bytes);
        bytes.fold(0xcbf2_9ce4_8422_2325, |hash, byte| {
            (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3)
        })
    }
}
