//! Weights that are either plain or quantised.

use super::{Quantization, QuantizedTensor};
use crate::{Device, Error, Result, Shape, Tensor};

/// Plain or quantised weights. Clones and views share memory.
#[derive(Clone, Debug)]
pub enum Weights {
    /// Floating-point values.
    Plain(Tensor),
    /// Values that kernels decode as they read them.
    Quantized(QuantizedTensor),
}

/// Borrowed [`Weights`]. A reference to either kind of tensor converts to it.
#[derive(Clone, Copy, Debug)]
pub enum WeightsRef<'a> {
    /// Floating-point values.
    Plain(&'a Tensor),
    /// Values that kernels decode as they read them.
    Quantized(&'a QuantizedTensor),
}

impl Weights {
    /// The borrowed form.
    pub fn as_ref(&self) -> WeightsRef<'_> {
        match self {
            Self::Plain(tensor) => WeightsRef::Plain(tensor),
            Self::Quantized(tensor) => WeightsRef::Quantized(tensor),
        }
    }

    /// The extents, in weights.
    pub fn shape(&self) -> &Shape {
        self.as_ref().shape()
    }

    /// The device that holds the memory.
    pub fn device(&self) -> &Device {
        self.as_ref().device()
    }

    /// The tensor, if the weights are plain.
    pub fn plain(&self) -> Option<&Tensor> {
        self.as_ref().plain()
    }

    /// The format, if the weights are quantised.
    pub fn format(&self) -> Option<Quantization> {
        self.as_ref().format()
    }

    /// The stored size.
    pub fn bytes(&self) -> usize {
        match self {
            Self::Plain(tensor) => tensor.bytes(),
            Self::Quantized(tensor) => tensor.bytes(),
        }
    }

    /// [`Tensor::narrow`] or [`QuantizedTensor::narrow`].
    pub fn narrow(&self, axis: usize, start: usize, length: usize) -> Result<Self> {
        match self {
            Self::Plain(tensor) => tensor.narrow(axis, start, length).map(Self::from),
            Self::Quantized(tensor) => tensor.narrow(axis, start, length).map(Self::from),
        }
    }

    /// [`Tensor::select`] or [`QuantizedTensor::select`].
    pub fn select(&self, axis: usize, index: usize) -> Result<Self> {
        match self {
            Self::Plain(tensor) => tensor.select(axis, index).map(Self::from),
            Self::Quantized(tensor) => tensor.select(axis, index).map(Self::from),
        }
    }

    /// [`Tensor::unsqueeze`] or [`QuantizedTensor::unsqueeze`].
    pub fn unsqueeze(&self, axis: usize) -> Result<Self> {
        self.as_ref().unsqueeze(axis)
    }

    /// These weights on `device`: a view if they are there already, and otherwise a copy.
    pub fn to_device(&self, device: &Device) -> Result<Self> {
        match self {
            Self::Plain(tensor) => tensor.to_device(device).map(Self::from),
            Self::Quantized(tensor) => tensor.to_device(device).map(Self::from),
        }
    }
}

impl<'a> WeightsRef<'a> {
    /// The extents, in weights.
    pub fn shape(self) -> &'a Shape {
        match self {
            Self::Plain(tensor) => tensor.shape(),
            Self::Quantized(tensor) => tensor.shape(),
        }
    }

    /// The extents of weights that must have `N` dimensions. An error names `argument`.
    pub fn dims<const N: usize>(self, argument: &'static str) -> Result<[usize; N]> {
        let wrong = |_| Error::shape(argument, format!("{N} dimensions"), self.shape());
        self.shape()[..].try_into().map_err(wrong)
    }

    /// The device that holds the memory.
    pub fn device(self) -> &'a Device {
        match self {
            Self::Plain(tensor) => tensor.device(),
            Self::Quantized(tensor) => tensor.device(),
        }
    }

    /// The tensor, if the weights are plain.
    pub fn plain(self) -> Option<&'a Tensor> {
        if let Self::Plain(tensor) = self { Some(tensor) } else { None }
    }

    /// The format, if the weights are quantised.
    pub fn format(self) -> Option<Quantization> {
        if let Self::Quantized(tensor) = self { Some(tensor.format()) } else { None }
    }

    /// [`Tensor::unsqueeze`] or [`QuantizedTensor::unsqueeze`].
    pub fn unsqueeze(self, axis: usize) -> Result<Weights> {
        match self {
            Self::Plain(tensor) => tensor.unsqueeze(axis).map(Weights::from),
            Self::Quantized(tensor) => tensor.unsqueeze(axis).map(Weights::from),
        }
    }
}

impl From<Tensor> for Weights {
    fn from(tensor: Tensor) -> Self {
        Self::Plain(tensor)
    }
}

impl From<QuantizedTensor> for Weights {
    fn from(tensor: QuantizedTensor) -> Self {
        Self::Quantized(tensor)
    }
}

impl<'a> From<&'a Tensor> for WeightsRef<'a> {
    fn from(tensor: &'a Tensor) -> Self {
        Self::Plain(tensor)
    }
}

impl<'a> From<&'a QuantizedTensor> for WeightsRef<'a> {
    fn from(tensor: &'a QuantizedTensor) -> Self {
        Self::Quantized(tensor)
    }
}

impl<'a> From<&'a Weights> for WeightsRef<'a> {
    fn from(weights: &'a Weights) -> Self {
        weights.as_ref()
    }
}
