//! Weights that stay in a quantised form, and are decoded inside the kernels.

mod format;
mod weights;

use std::sync::Arc;

pub use format::{FP8_SCALE_BLOCK, Quantization};
pub use weights::{Weights, WeightsRef};

use crate::{DType, Device, Error, Result, Shape, Tensor};

/// Matrices `[.., N, K]` whose rows are stored in a [`Quantization`]. Clones and views share memory.
///
/// ```
/// use moeloom_core::{DType, Device, Quantization, QuantizedTensor, Tensor};
///
/// let blocks = Tensor::zeros(&[8, 3, 2 * 144], DType::U8, &Device::cpu())?;
/// let experts = QuantizedTensor::from_blocks(Quantization::Q4K, blocks)?;
/// assert_eq!(experts.select(0, 5)?.shape()[..], [3, 512]);
/// # Ok::<(), moeloom_core::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct QuantizedTensor(Arc<Parts>);

#[derive(Debug)]
struct Parts {
    format: Quantization,
    shape: Shape,
    data: Tensor,
    scales: Option<Tensor>,
}

impl QuantizedTensor {
    /// Weights in an integer format, from u8 `blocks [.., N, row bytes]` with dense rows.
    pub fn from_blocks(format: Quantization, blocks: Tensor) -> Result<Self> {
        if format == Quantization::Fp8 {
            return Err(Error::invalid("format", "an integer one: see `from_fp8`", format));
        }
        let shape = logical_shape("blocks", format, &blocks)?;
        Ok(Self(Arc::new(Parts { format, shape, data: blocks, scales: None })))
    }

    /// FP8 weights, from e4m3 bytes `values [.., N, K]` as u8 and the f32 `scales
    /// [.., ⌈N/128⌉, ⌈K/128⌉]` that multiply them. Both have dense rows.
    pub fn from_fp8(values: Tensor, scales: Tensor) -> Result<Self> {
        let shape = logical_shape("values", Quantization::Fp8, &values)?;
        let mut expected = shape.to_vec();
        for extent in &mut expected[shape.len() - 2..] {
            *extent = extent.div_ceil(FP8_SCALE_BLOCK);
        }
        if scales.shape()[..] != expected {
            let expected = format!("{expected:?}, one for each 128×128 block of {shape}");
            return Err(Error::shape("scales", expected, scales.shape()));
        }
        if scales.device() != values.device() {
            return Err(Error::device("scales", values.device(), scales.device()));
        }
        check_rows("scales", &scales, DType::F32)?;
        Ok(Self(Arc::new(Parts {
            format: Quantization::Fp8,
            shape,
            data: values,
            scales: Some(scales),
        })))
    }

    /// The format.
    pub fn format(&self) -> Quantization {
        self.0.format
    }

    /// The extents in weights: `[.., N, K]`.
    pub fn shape(&self) -> &Shape {
        &self.0.shape
    }

    /// The stored bytes: u8 `[.., N, row bytes]` with dense rows and any alignment.
    pub fn data(&self) -> &Tensor {
        &self.0.data
    }

    /// The f32 scales of FP8 weights, with dense rows. The other formats keep theirs in the blocks.
    pub fn scales(&self) -> Option<&Tensor> {
        self.0.scales.as_ref()
    }

    /// The device that holds the memory.
    pub fn device(&self) -> &Device {
        self.0.data.device()
    }

    /// The stored size, scales included.
    pub fn bytes(&self) -> usize {
        self.0.data.bytes() + self.0.scales.as_ref().map_or(0, Tensor::bytes)
    }

    /// Indices `start..start + length` of any axis but the last.
    ///
    /// A range of FP8 rows must start on a multiple of 128, since a block of rows shares its scales.
    pub fn narrow(&self, axis: usize, start: usize, length: usize) -> Result<Self> {
        let rows = self.row_axis();
        check_axis(axis, rows + 1)?;
        let data = self.0.data.narrow(axis, start, length)?;
        let block = if axis == rows { FP8_SCALE_BLOCK } else { 1 };
        let Some(scales) = &self.0.scales else { return Self::from_blocks(self.0.format, data) };
        if !start.is_multiple_of(block) {
            let expected = "a multiple of 128, since that many FP8 rows share their scales";
            return Err(Error::invalid("start", expected, start));
        }
        Self::from_fp8(data, scales.narrow(axis, start / block, length.div_ceil(block))?)
    }

    /// The matrices at `index` of an axis before the rows, without that dimension.
    pub fn select(&self, axis: usize, index: usize) -> Result<Self> {
        check_axis(axis, self.row_axis())?;
        self.map(|tensor| tensor.select(axis, index))
    }

    /// The same weights with a new dimension of extent 1 at `axis`, before the rows.
    pub fn unsqueeze(&self, axis: usize) -> Result<Self> {
        check_axis(axis, self.row_axis() + 1)?;
        self.map(|tensor| tensor.unsqueeze(axis))
    }

    /// These weights on `device`: a view if they are there already, and otherwise a copy.
    pub fn to_device(&self, device: &Device) -> Result<Self> {
        self.map(|tensor| tensor.to_device(device))
    }

    fn row_axis(&self) -> usize {
        self.0.shape.len() - 2
    }

    fn map(&self, change: impl Fn(&Tensor) -> Result<Tensor>) -> Result<Self> {
        match &self.0.scales {
            Some(scales) => Self::from_fp8(change(&self.0.data)?, change(scales)?),
            None => Self::from_blocks(self.0.format, change(&self.0.data)?),
        }
    }
}

fn logical_shape(name: &'static str, format: Quantization, data: &Tensor) -> Result<Shape> {
    let [leading @ .., rows, bytes] = &data.shape()[..] else {
        return Err(Error::shape(name, "at least 2 dimensions", data.shape()));
    };
    check_rows(name, data, DType::U8)?;
    let block = format.block_bytes();
    if !bytes.is_multiple_of(block) {
        let expected = format!("rows of whole {format} blocks, which have {block} bytes");
        return Err(Error::shape(name, expected, data.shape()));
    }
    Shape::new(&[leading, &[*rows, bytes / block * format.block_elements()]].concat())
}

fn check_rows(name: &'static str, tensor: &Tensor, dtype: DType) -> Result<()> {
    if tensor.dtype() != dtype {
        return Err(Error::dtype(name, dtype, tensor.dtype()));
    }
    if !tensor.is_dense_along(tensor.shape().len() - 1) {
        return Err(Error::invalid(name, "dense rows", format!("{tensor:?}")));
    }
    Ok(())
}

fn check_axis(axis: usize, end: usize) -> Result<()> {
    if axis < end {
        return Ok(());
    }
    Err(Error::invalid("axis", format!("less than {end}, to keep quantised blocks whole"), axis))
}
