//! The tensors that records are packed from or unpacked to.

use moeloom_core::{DType, Device, Error, Result, Tensor};

use super::{FieldLayout, RecordLayout};
use crate::expect;

/// A row for each token in each part of a record. It shares its tensors, which are matrices with
/// dense rows and any row stride.
///
/// Its *entries* are its rows in order, or else the rows that a map names.
#[derive(Clone, Debug)]
pub struct RecordRows {
    pub(crate) rows: usize,
    pub(crate) parts: Vec<Tensor>,
    pub(crate) map: Option<Tensor>,
    layout: RecordLayout,
    device: Device,
}

impl RecordRows {
    /// `rows` empty records, to which slots, scales and fields are then added in that order.
    pub fn new(rows: usize, device: &Device) -> Result<Self> {
        Error::check_limit("the number of rows", rows as u128, u32::MAX as usize)?;
        let layout = RecordLayout::new(0, false, &[])?;
        Ok(Self { rows, parts: Vec::new(), map: None, layout, device: device.clone() })
    }

    /// Adds the expert slots, i32 or u32 `[rows,k]`.
    pub fn with_slots(self, slots: &Tensor) -> Result<Self> {
        let [_, top_k] = slots.dims("slots")?;
        if !self.parts.is_empty() || top_k == 0 {
            return Err(Error::invalid(
                "slots",
                "the first part, with k of 1 or more",
                format!("{slots:?}"),
            ));
        }
        let dtype = if slots.dtype() == DType::U32 { DType::U32 } else { DType::I32 };
        self.with_part("slots", slots, dtype, top_k, RecordLayout::new(top_k, false, &[])?)
    }

    /// Adds the slots' scales, f32 `[rows,k]`.
    pub fn with_scales(self, scales: &Tensor) -> Result<Self> {
        let top_k = self.layout.top_k;
        if self.parts.len() != 1 || top_k == 0 {
            return Err(Error::invalid("scales", "the part after the slots", "another part"));
        }
        self.with_part("scales", scales, DType::F32, top_k, RecordLayout::new(top_k, true, &[])?)
    }

    /// Adds a payload field `[rows,W]` of any dtype, whose rows are whole elements of
    /// `element_size` bytes and start at multiples of it.
    pub fn with_field(self, field: &Tensor, element_size: usize) -> Result<Self> {
        let ([_, width], size) = (field.dims("field")?, field.dtype().size());
        let mut fields = self.layout.fields.clone();
        fields.push(FieldLayout { element_size, elements: width * size / element_size.max(1) });
        let layout = RecordLayout::new(self.layout.top_k, self.layout.has_scales, &fields)?;
        let step = if self.rows > 1 { field.strides()[0].wrapping_mul(size) } else { 0 };
        let placement = if field.elements() > 0 { field.address() | step } else { 0 };
        let is_whole = (placement | (width * size)).is_multiple_of(element_size);
        expect::layout(
            "field",
            field,
            is_whole,
            &format!("aligned elements of {element_size} bytes"),
        )?;
        self.with_part("field", field, field.dtype(), width, layout)
    }

    /// Makes entry i the row `map[i]`, for a contiguous u32 `map`.
    ///
    /// A row out of range is an error, which a GPU reports at the next synchronisation. Rows to be
    /// written should not repeat: one that does gets a mixture of its records.
    pub fn with_map(self, map: &Tensor) -> Result<Self> {
        self.check_device("map", map)?;
        expect::contiguous("map", map, DType::U32, &map.dims::<1>("map")?)?;
        Ok(Self { map: Some(map.clone()), ..self })
    }

    /// The layout of its records.
    pub fn layout(&self) -> &RecordLayout {
        &self.layout
    }

    /// The number of entries.
    pub fn entries(&self) -> usize {
        self.map.as_ref().map_or(self.rows, Tensor::elements)
    }

    /// The device of its tensors.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// Its first `count` entries.
    pub fn first(&self, count: usize) -> Result<Self> {
        if let Some(map) = &self.map {
            return Ok(Self { map: Some(map.narrow(0, 0, count)?), ..self.clone() });
        }
        Error::check_limit("the number of entries", count as u128, self.rows)?;
        let parts =
            self.parts.iter().map(|part| part.narrow(0, 0, count)).collect::<Result<_>>()?;
        Ok(Self { rows: count, parts, ..self.clone() })
    }

    /// Whole records `[entries, packed_bytes]` of this layout, as one field.
    pub(super) fn staged(&self, records: &Tensor) -> Result<Self> {
        expect::rows("records", records, DType::U8, &[self.entries(), self.layout.packed_bytes()])?;
        self.check_device("records", records)?;
        Self::new(self.entries(), &self.device)?.with_field(records, 1)
    }

    /// Checks that `receive` takes this side's records.
    pub(super) fn check_partner(&self, receive: &Self) -> Result<()> {
        if receive.device != self.device {
            return Err(Error::device("receive", &self.device, &receive.device));
        }
        if receive.layout != self.layout {
            return Err(Error::invalid(
                "receive",
                format!("{:?}", self.layout),
                format!("{:?}", receive.layout),
            ));
        }
        Ok(())
    }

    pub(super) fn check_device(&self, name: &'static str, tensor: &Tensor) -> Result<()> {
        if *tensor.device() == self.device {
            return Ok(());
        }
        Err(Error::device(name, &self.device, tensor.device()))
    }

    fn with_part(
        mut self,
        name: &'static str,
        part: &Tensor,
        dtype: DType,
        width: usize,
        layout: RecordLayout,
    ) -> Result<Self> {
        self.check_device(name, part)?;
        expect::rows(name, part, dtype, &[self.rows, width])?;
        self.parts.push(part.clone());
        Ok(Self { layout, ..self })
    }
}
