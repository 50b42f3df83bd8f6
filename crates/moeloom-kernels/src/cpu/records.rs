//! Token records in host memory.

use moeloom_core::{Error, HostSlice, HostSliceMut, Result, Tensor, Tuning};

use crate::records::{RecordRows, Workers};

/// A CPU [`RecordRows`], borrowed with `Bytes` as the memory of each part.
struct Borrowed<'a, Bytes> {
    rows: &'a RecordRows,
    parts: Vec<Bytes>,
    map: Option<HostSlice<'a, u32>>,
}

impl<'a, Bytes> Borrowed<'a, Bytes> {
    fn new(rows: &'a RecordRows, borrow: impl Fn(&'a Tensor) -> Result<Bytes>) -> Result<Self> {
        let map = rows.map.as_ref().map(Tensor::host).transpose()?;
        Ok(Self { rows, parts: rows.parts.iter().map(borrow).collect::<Result<_>>()?, map })
    }

    /// Where an entry's row starts in each part, and that part's place in the record.
    fn places(
        &self,
        entry: usize,
    ) -> Result<impl Iterator<Item = (usize, std::ops::Range<usize>)> + use<'a, Bytes>> {
        let rows = self.rows;
        let row =
            self.map.as_ref().map_or(Some(entry), |map| map.get(entry).map(|&row| row as usize));
        let Some(row) = row.filter(|&row| row < rows.rows) else {
            let expected = format!("a row below {}", rows.rows);
            return Err(Error::invalid("map", expected, format!("out of range at entry {entry}")));
        };
        let start = move |part: &Tensor| {
            if part.elements() == 0 { 0 } else { row * part.strides()[0] * part.dtype().size() }
        };
        Ok(rows.parts.iter().map(start).zip(rows.layout().parts().iter().cloned()))
    }
}

/// Packs the entries of a [`RecordRows`] on the CPU, one at a time.
pub struct RecordReader<'a> {
    source: Borrowed<'a, HostSlice<'a, u8>>,
    record: Vec<u8>,
}

impl<'a> RecordReader<'a> {
    /// Borrows the rows.
    pub fn new(rows: &'a RecordRows) -> Result<Self> {
        let record = vec![0; rows.layout().packed_bytes()];
        Ok(Self { source: Borrowed::new(rows, Tensor::host_bytes)?, record })
    }

    /// The record of `entry`.
    pub fn read(&mut self, entry: usize) -> Result<&[u8]> {
        for ((start, place), part) in self.source.places(entry)?.zip(&self.source.parts) {
            self.record[place.clone()].copy_from_slice(&part[start..][..place.len()]);
        }
        Ok(&self.record)
    }
}

/// Unpacks records to the entries of a [`RecordRows`] on the CPU, one at a time.
pub struct RecordWriter<'a>(Borrowed<'a, HostSliceMut<'a, u8>>);

impl<'a> RecordWriter<'a> {
    /// Borrows the rows for writing.
    pub fn new(rows: &'a RecordRows) -> Result<Self> {
        Borrowed::new(rows, Tensor::host_bytes_mut).map(Self)
    }

    /// Unpacks `record` to `entry`.
    pub fn write(&mut self, entry: usize, record: &[u8]) -> Result<()> {
        let bytes = self.0.rows.layout().packed_bytes();
        if record.len() != bytes {
            return Err(Error::invalid("record", format!("{bytes} bytes"), record.len()));
        }
        for ((start, place), part) in self.0.places(entry)?.zip(&mut self.0.parts) {
            part[start..][..place.len()].copy_from_slice(&record[place]);
        }
        Ok(())
    }
}

pub(crate) fn copy(
    _: Tuning,
    source: &RecordRows,
    target: &RecordRows,
    _: Option<Workers>,
) -> Result<()> {
    let (mut reader, mut writer) = (RecordReader::new(source)?, RecordWriter::new(target)?);
    (0..source.entries()).try_for_each(|entry| writer.write(entry, reader.read(entry)?))
}
