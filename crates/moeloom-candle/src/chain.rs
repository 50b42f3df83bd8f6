//! Putting a result with any number of inputs into candle's graph.
//!
//! A custom op takes three inputs at most. Further ones go through links, ops whose one-element
//! result is an input of the next. The last op computes every gradient, and leaves the links theirs.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    thread::{self, ThreadId},
};

use candle_core::{
    CpuStorage, CudaStorage, CustomOp3, DType, Error, Layout, Result, Shape, Storage, Tensor,
};

use crate::call::Output;

type Backward = Box<dyn Fn(&Tensor) -> Result<Vec<Tensor>> + Send + Sync>;

/// The gradients that are still to be handed on, for each thread that is in a backward pass.
type Pending = Arc<Mutex<HashMap<ThreadId, Vec<Tensor>>>>;

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// An op on the link before it, if there is one, and two tracked inputs.
struct Op {
    /// Already computed, and given away in the forward pass.
    result: Mutex<Option<Output>>,
    /// Only the last op has it.
    backward: Option<Backward>,
    pending: Pending,
    /// Whether this op has two inputs, and not one and a filler.
    is_full: bool,
}

/// `output` as a function of `inputs`, which are tracked. `backward` gives their gradients in order.
pub(crate) fn record(
    output: Output,
    inputs: Vec<Tensor>,
    backward: impl Fn(&Tensor) -> Result<Vec<Tensor>> + Send + Sync + 'static,
) -> Result<Tensor> {
    let device = inputs[0].device();
    let (filler, pending) = (Tensor::zeros(1, DType::F32, device)?, Pending::default());
    let mut last = Some((output, Box::new(backward) as Backward));
    let (mut previous, mut pairs) = (filler.clone(), inputs.chunks(2));
    while let Some(pair) = pairs.next() {
        let (result, backward) = last.take_if(|_| pairs.len() == 0).unzip();
        let result = result.map_or_else(|| Output::placeholder(device), Ok)?;
        let (result, is_full) = (Mutex::new(Some(result)), pair.len() == 2);
        let op = Op { result, backward, pending: pending.clone(), is_full };
        previous = previous.apply_op3(&pair[0], pair.get(1).unwrap_or(&filler), op)?;
    }
    Ok(previous)
}

impl Op {
    fn take_result(&self) -> Result<(Storage, Shape)> {
        let result = lock(&self.result).take();
        result
            .map(|result| (result.storage, result.shape))
            .ok_or_else(|| Error::msg("moeloom's op ran twice"))
    }
}

impl CustomOp3 for Op {
    fn name(&self) -> &'static str {
        "moeloom"
    }

    fn cpu_fwd(
        &self,
        _: &CpuStorage,
        _: &Layout,
        _: &CpuStorage,
        _: &Layout,
        _: &CpuStorage,
        _: &Layout,
    ) -> Result<(CpuStorage, Shape)> {
        match self.take_result()? {
            (Storage::Cpu(storage), shape) => Ok((storage, shape)),
            _ => Err(Error::msg("moeloom's result is not on the CPU")),
        }
    }

    fn cuda_fwd(
        &self,
        _: &CudaStorage,
        _: &Layout,
        _: &CudaStorage,
        _: &Layout,
        _: &CudaStorage,
        _: &Layout,
    ) -> Result<(CudaStorage, Shape)> {
        match self.take_result()? {
            (Storage::Cuda(storage), shape) => Ok((storage, shape)),
            _ => Err(Error::msg("moeloom's result is not on a GPU")),
        }
    }

    fn bwd(
        &self,
        previous: &Tensor,
        _: &Tensor,
        _: &Tensor,
        _: &Tensor,
        grad: &Tensor,
    ) -> Result<(Option<Tensor>, Option<Tensor>, Option<Tensor>)> {
        let this_thread = thread::current().id();
        let mut gradients = match &self.backward {
            // candle detaches gradients unless it is asked for second derivatives.
            Some(_) if grad.track_op() => {
                return Err(Error::msg("moeloom has no second derivatives"));
            }
            Some(backward) => backward(grad)?,
            None => lock(&self.pending).remove(&this_thread).unwrap_or_default(),
        };
        let second = self.is_full.then(|| gradients.pop()).flatten();
        let first = gradients.pop();
        if gradients.is_empty() {
            return Ok((None, first, second));
        }
        lock(&self.pending).insert(this_thread, gradients);
        Ok((Some(previous.zeros_like()?), first, second))
    }
}
