//! Awkward layouts, with NaN in every gap.

use moeloom_autograd::{DType, Device, Result, Tensor};

/// Elements of NaN before and after a view.
const GUARD: usize = 64;

/// A way to lay out a tensor.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Layout {
    Contiguous,
    /// The last two dimensions exchanged in memory.
    Transposed,
    /// A slice of a wider tensor, with aligned rows.
    Sliced,
    /// Contiguous, but one element off a 16-byte boundary.
    Misaligned,
    /// Every other element, so dense along no dimension.
    Sparse,
}

pub const LAYOUTS: [Layout; 5] =
    [Layout::Contiguous, Layout::Transposed, Layout::Sliced, Layout::Misaligned, Layout::Sparse];

/// A view into a larger buffer of `0xFF` bytes.
pub struct Guarded {
    pub view: Tensor,
    buffer: Tensor,
    /// Where each of the view's elements lies in the buffer.
    places: Vec<usize>,
}

impl Guarded {
    pub fn new(shape: &[usize], dtype: DType, layout: Layout, device: &Device) -> Result<Self> {
        let mut inner_first: Vec<usize> = (0..shape.len()).rev().collect();
        if layout == Layout::Transposed && shape.len() > 1 {
            inner_first.swap(0, 1);
        }
        let mut strides = vec![0; shape.len()];
        let mut step = if layout == Layout::Sparse { 2 } else { 1 };
        for (rank, &axis) in inner_first.iter().enumerate() {
            strides[axis] = step;
            step *= shape[axis];
            if layout == Layout::Sliced && rank == 0 {
                step = step.next_multiple_of(8) + 24;
            }
        }
        let buffer = Tensor::empty(&[step + 2 * GUARD], dtype, device)?;
        buffer.fill_bytes(0xFF)?;
        let first = GUARD + usize::from(layout == Layout::Misaligned);
        let places = shape.iter().zip(&strides).fold(vec![first], |outer, (&extent, &stride)| {
            outer.iter().flat_map(|start| (0..extent).map(move |i| start + i * stride)).collect()
        });
        Ok(Self { view: buffer.as_strided(shape, &strides, first)?, buffer, places })
    }

    /// Nothing outside the view has been written.
    #[track_caller]
    pub fn assert_intact(&self, what: &str) {
        let (mut bytes, size) = (self.buffer.to_bytes().unwrap(), self.view.dtype().size());
        self.places.iter().for_each(|place| bytes[place * size..][..size].fill(0xFF));
        let stray = bytes.iter().position(|&byte| byte != 0xFF).map(|byte| byte / size);
        assert_eq!(stray, None, "{what}: a write outside {:?}, which starts at {GUARD}", self.view);
    }
}

/// The values of `tensor` in `layout`. They are placed by the host, and not by a copy kernel.
pub fn relaid(tensor: &Tensor, layout: Layout) -> Result<Tensor> {
    let guarded = Guarded::new(tensor.shape(), tensor.dtype(), layout, tensor.device())?;
    let (mut bytes, size) = (vec![0xFF; guarded.buffer.bytes()], tensor.dtype().size());
    for (element, place) in tensor.to_bytes()?.chunks(size).zip(&guarded.places) {
        bytes[place * size..][..size].copy_from_slice(element);
    }
    guarded.buffer.write_bytes(&bytes).map(|()| guarded.view)
}
