//! Tensors as lines of elements, read as `f32` and written with rounding.

use std::{marker::PhantomData, ptr, slice};

use moeloom_core::{DType, Element, HostSlice, HostSliceMut, Result, Tensor};

use super::{
    Isa,
    convert::{Format, widen_slice, with_format},
    isa::prefetch,
    row_layout::RowLayout,
    vectorized,
};
use crate::expect::is_same_view;

/// A borrowed tensor.
pub(crate) struct Input<'a> {
    layout: RowLayout<'a>,
    bytes: HostSlice<'a, u8>,
}

impl<'a> Input<'a> {
    pub(crate) fn new(tensor: &'a Tensor) -> Result<Self> {
        Ok(Self { layout: RowLayout::new(tensor), bytes: tensor.host_bytes()? })
    }

    #[inline]
    pub(crate) fn row(&self, row: usize) -> Line<'_> {
        self.line_from(self.layout.offset(row), self.layout.stride)
    }

    /// The elements along `axis`, from the one at `index` on.
    #[inline]
    pub(crate) fn line<const RANK: usize>(&self, index: [usize; RANK], axis: usize) -> Line<'_> {
        let strides = self.layout.tensor.strides();
        let offset = index.iter().zip(strides).map(|(index, stride)| index * stride).sum();
        self.line_from(
            offset,
            if self.layout.tensor.shape()[axis] == 1 { 1 } else { strides[axis] },
        )
    }

    /// A whole row, widened.
    pub(crate) fn row_values(&self, isa: Isa, row: usize) -> Vec<f32> {
        let mut values = vec![0.0; self.layout.width];
        self.row(row).load(isa, &mut values);
        values
    }

    #[inline]
    fn line_from(&self, offset: usize, stride: usize) -> Line<'_> {
        Line::dense(&self.bytes, self.layout.tensor.dtype()).skip(offset).step(stride)
    }
}

/// Evenly spaced elements. `bytes` runs from the first of them to the end of the tensor.
#[derive(Clone, Copy)]
pub(crate) struct Line<'a> {
    bytes: &'a [u8],
    dtype: DType,
    stride: usize,
}

impl<'a> Line<'a> {
    /// Neighbouring elements, in `bytes` that are aligned for them.
    #[inline]
    pub(crate) fn dense(bytes: &'a [u8], dtype: DType) -> Self {
        Self { bytes, dtype, stride: 1 }
    }

    #[inline]
    pub(crate) fn skip(self, count: usize) -> Self {
        let bytes = self.bytes.get(count * self.stride * self.dtype.size()..);
        Self { bytes: bytes.unwrap_or_default(), ..self }
    }

    #[inline]
    fn step(self, step: usize) -> Self {
        Self { stride: self.stride * step, ..self }
    }

    /// The bytes of the first `count` elements of a dense line.
    #[inline]
    pub(crate) fn dense_bytes(self, count: usize) -> &'a [u8] {
        assert!(self.stride == 1 || count <= 1, "a dense line");
        &self.bytes[..count * self.dtype.size()]
    }

    pub(crate) fn dtype(self) -> DType {
        self.dtype
    }

    /// Starts to fetch a short dense line, or as much of a long one as the processor needs to follow it.
    #[inline]
    pub(crate) fn prefetch(self, count: usize) {
        let bytes = (count * self.dtype.size()).min(AHEAD / 4);
        (0..bytes)
            .step_by(64)
            .for_each(|offset| prefetch(self.bytes.as_ptr().wrapping_add(offset)));
    }

    /// Like [`Line::dense_bytes`] for any one of evenly spaced lines, of which `second` is the next.
    #[inline]
    pub(crate) fn dense_runs(self, second: Self, count: usize) -> impl Fn(usize) -> &'a [u8] {
        let (pitch, length) =
            (self.bytes.len() - second.bytes.len(), self.dense_bytes(count).len());
        move |index| &self.bytes[index * pitch..][..length]
    }

    /// The first `values.len()` elements: in place if they are dense `f32`, or else in `values`.
    pub(crate) fn widened<'b>(self, isa: Isa, values: &'b mut [f32]) -> &'b [f32]
    where
        'a: 'b,
    {
        if self.dtype == DType::F32 && self.stride == 1 && !values.is_empty() {
            return bytemuck::cast_slice(self.dense_bytes(values.len()));
        }
        self.load(isa, values);
        values
    }

    /// Fills `values` with the first elements.
    pub(crate) fn load(self, isa: Isa, values: &mut [f32]) {
        if values.is_empty() {
            return;
        }
        with_format!(self.dtype, F => {
            let source: &[<F as Format>::Bits] = bytemuck::cast_slice(self.bytes);
            if self.stride == 1 {
                vectorized!(isa, simd => widen_slice::<_, F>(simd, source, values))
            } else {
                for (index, value) in values.iter_mut().enumerate() {
                    *value = F::widen(source[index * self.stride]);
                }
            }
        })
    }
}

/// A tensor borrowed for writing, whose rows threads can write side by side.
pub(crate) struct Output<'a> {
    layout: RowLayout<'a>,
    first: *mut u8,
    _lease: HostSliceMut<'a, u8>,
}

// SAFETY: a shared reference gives access only through `part`, whose callers keep threads apart.
unsafe impl Sync for Output<'_> {}

impl<'a> Output<'a> {
    pub(crate) fn new(tensor: &'a Tensor) -> Result<Self> {
        let mut lease = tensor.host_bytes_mut()?;
        Ok(Self { layout: RowLayout::new(tensor), first: lease.as_mut_ptr(), _lease: lease })
    }

    pub(crate) fn rows(&self) -> usize {
        self.layout.rows
    }

    pub(crate) fn width(&self) -> usize {
        self.layout.width
    }

    /// `length` elements of `row`, from `start` on.
    ///
    /// # Safety
    ///
    /// No other [`LineMut`] may cover any of them while this one lives.
    #[inline]
    pub(crate) unsafe fn part(&self, row: usize, start: usize, length: usize) -> LineMut<'_> {
        assert!(length == 0 || (start + length <= self.width() && row < self.rows()));
        let (dtype, stride) = (self.layout.tensor.dtype(), self.layout.stride);
        let offset = if length == 0 { 0 } else { self.layout.offset(row) + start * stride };
        let first = self.first.wrapping_add(offset * dtype.size());
        LineMut { first, length, dtype, stride, _output: PhantomData }
    }
}

/// The input of an operator whose output may be that input itself.
pub(crate) struct Source<'a>(Option<Input<'a>>);

impl<'a> Source<'a> {
    pub(crate) fn new(input: &'a Tensor, output: &Tensor) -> Result<Self> {
        Ok(Self(if is_same_view(input, output) { None } else { Some(Input::new(input)?) }))
    }

    /// A row, unless the operator works in place.
    pub(crate) fn row(&self, row: usize) -> Option<Line<'_>> {
        self.0.as_ref().map(|input| input.row(row))
    }

    /// Like [`Line::widened`] on a row, given that row of the output.
    pub(crate) fn widened<'b>(
        &'b self,
        isa: Isa,
        row: usize,
        output: &mut LineMut<'_>,
        values: &'b mut [f32],
    ) -> &'b [f32] {
        let Some(input) = &self.0 else {
            output.load(isa, values);
            return values;
        };
        input.row(row).widened(isa, values)
    }
}

/// Sole access to `length` evenly spaced, aligned elements.
pub(crate) struct LineMut<'a> {
    first: *mut u8,
    length: usize,
    dtype: DType,
    stride: usize,
    _output: PhantomData<&'a mut [u8]>,
}

impl LineMut<'_> {
    /// A dense line as a slice.
    pub(crate) fn as_slice<T: Element>(&mut self) -> &mut [T] {
        assert_eq!(self.dtype, T::DTYPE);
        self.dense()
    }

    /// Rounds `values` into the first elements.
    pub(crate) fn store(&mut self, isa: Isa, values: &[f32]) {
        assert!(values.len() <= self.length);
        with_format!(self.dtype, F => if self.stride == 1 {
            let pairs = self.dense::<<F as Format>::Bits>().iter_mut().zip(values);
            vectorized!(isa, for (bits, &value) in pairs {
                *bits = F::narrow(value);
            })
        } else {
            for (index, &value) in values.iter().enumerate() {
                // SAFETY: the element belongs to this line, and has the type of these bits.
                unsafe { self.element(index).cast::<<F as Format>::Bits>().write(F::narrow(value)) };
            }
        })
    }

    /// Rounds `value(a, b)` of each pair into a dense line. The arithmetic hides the wait for the line's memory.
    #[inline]
    pub(crate) fn store_each(
        &mut self,
        isa: Isa,
        a: &[f32],
        b: &[f32],
        value: impl Fn(f32, f32) -> f32,
    ) {
        // As arguments, the slices and the captured values are known not to alias, so this vectorises.
        #[inline(always)]
        fn store<F: Format>(
            line: &mut [F::Bits],
            a: &[f32],
            b: &[f32],
            value: impl Fn(f32, f32) -> f32,
        ) {
            let (a, b) = (&a[..line.len()], &b[..line.len()]);
            for index in 0..line.len() {
                line[index] = F::narrow(value(a[index], b[index]));
            }
        }
        with_format!(self.dtype, F => vectorized!(isa, store::<F>(self.dense(), a, b, value)))
    }

    /// Like [`store_each`](Self::store_each), straight from two dense lines of this dtype. One pass
    /// with prefetches keeps all three streams of memory moving during the arithmetic.
    #[inline]
    pub(crate) fn stream_each(
        &mut self,
        isa: Isa,
        a: Line<'_>,
        b: Line<'_>,
        value: impl Fn(f32, f32) -> f32,
    ) {
        #[inline(always)]
        fn each<F: Format>(
            line: &mut [F::Bits],
            a: &[F::Bits],
            b: &[F::Bits],
            value: &impl Fn(f32, f32) -> f32,
        ) {
            for ((bits, &a), &b) in line.iter_mut().zip(a).zip(b) {
                *bits = F::narrow(value(F::widen(a), F::widen(b)));
            }
        }
        #[inline(always)]
        fn stream<F: Format>(
            line: &mut [F::Bits],
            a: &[F::Bits],
            b: &[F::Bits],
            value: impl Fn(f32, f32) -> f32,
        ) {
            const BLOCK: usize = 128;
            let ((blocks, tail), (a, a_tail), (b, b_tail)) =
                (line.as_chunks_mut::<BLOCK>(), a.as_chunks::<BLOCK>(), b.as_chunks::<BLOCK>());
            for ((block, a), b) in blocks.iter_mut().zip(a).zip(b) {
                for stream in [&*block, a, b] {
                    prefetch_ahead(stream.as_ptr().cast(), size_of_val(stream));
                }
                each::<F>(block, a, b, &value);
            }
            each::<F>(tail, a_tail, b_tail, &value);
        }
        assert!(a.dtype == self.dtype && b.dtype == self.dtype);
        let [a, b] = [a, b].map(|line| line.dense_bytes(self.length));
        with_format!(self.dtype, F => vectorized!(isa, stream::<F>(self.dense(), bytemuck::cast_slice(a), bytemuck::cast_slice(b), value)))
    }

    /// Fills `values` with the first elements, for operators that work in place.
    pub(crate) fn load(&mut self, isa: Isa, values: &mut [f32]) {
        assert!(values.len() <= self.length);
        let dtype = self.dtype;
        if self.stride == 1 {
            return Line::dense(self.dense(), dtype).load(isa, values);
        }
        with_format!(dtype, F => for (index, value) in values.iter_mut().enumerate() {
            // SAFETY: the element belongs to this line, and has the type of these bits.
            *value = F::widen(unsafe { self.element(index).cast::<<F as Format>::Bits>().read() });
        })
    }

    /// Copies the bits of a line of the same dtype.
    pub(crate) fn copy_from(&mut self, source: Line<'_>) {
        assert_eq!(self.dtype, source.dtype);
        let length = self.length;
        match self.dtype.size() {
            _ if self.stride == 1 && source.stride == 1 => {
                let bytes = source.dense_bytes(length);
                // Short rows end before the processor's own prefetcher has picked them up.
                if bytes.len() < AHEAD {
                    prefetch_ahead(bytes.as_ptr(), bytes.len());
                    prefetch_ahead(self.first, bytes.len());
                }
                self.dense().copy_from_slice(bytes);
            }
            1 => self.copy_strided::<1>(source),
            2 => self.copy_strided::<2>(source),
            4 => self.copy_strided::<4>(source),
            _ => self.copy_strided::<8>(source),
        }
    }

    /// Zeroes a dense line.
    pub(crate) fn zero(&mut self) {
        self.dense().fill(0u8);
    }

    fn copy_strided<const SIZE: usize>(&mut self, source: Line<'_>) {
        assert_eq!(SIZE, self.dtype.size());
        let (elements, _) = source.bytes.as_chunks::<SIZE>();
        for index in 0..self.length {
            // SAFETY: the element belongs to this line, and has `SIZE` bytes.
            unsafe { ptr::write(self.element(index).cast(), elements[index * source.stride]) };
        }
    }

    fn element(&self, index: usize) -> *mut u8 {
        self.first.wrapping_add(index * self.stride * self.dtype.size())
    }

    #[inline]
    fn dense<T: bytemuck::Pod>(&mut self) -> &mut [T] {
        assert!(self.stride == 1, "a dense line");
        if self.length == 0 {
            return &mut [];
        }
        // SAFETY: with no gaps between the elements, all of these bytes belong to this line.
        let bytes =
            unsafe { slice::from_raw_parts_mut(self.first, self.length * self.dtype.size()) };
        bytemuck::cast_slice_mut(bytes)
    }
}

/// How far ahead of a stream to prefetch, in bytes.
const AHEAD: usize = 4096;

/// Prefetches the bytes that follow [`AHEAD`] after these.
#[inline(always)]
fn prefetch_ahead(first: *const u8, bytes: usize) {
    (AHEAD..AHEAD + bytes).step_by(64).for_each(|offset| prefetch(first.wrapping_add(offset)));
}
