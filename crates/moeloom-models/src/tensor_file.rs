//! Single safetensors files.

use std::{
    borrow::Cow,
    fs::File,
    path::{Path, PathBuf},
    sync::Arc,
};

use memmap2::Mmap;
use moeloom_core::{DType, Device, Tensor};
use safetensors::{Dtype, SafeTensorError, SafeTensors, View, tensor::Metadata};

use crate::{Error, Result};

const DTYPES: [(Dtype, DType); 7] = [
    (Dtype::F32, DType::F32),
    (Dtype::F16, DType::F16),
    (Dtype::BF16, DType::BF16),
    (Dtype::U8, DType::U8),
    (Dtype::U32, DType::U32),
    (Dtype::I32, DType::I32),
    (Dtype::I64, DType::I64),
];

/// The bytes that give the length of the header.
const LENGTH_BYTES: usize = 8;

/// A safetensors file, mapped into memory.
///
/// As with any mapped file, it must not be changed in place while it or its tensors are in use.
/// Replacing it by a rename, as [`write_tensors`] does, is fine.
pub struct TensorFile {
    path: PathBuf,
    bytes: Arc<Mmap>,
    data_start: usize,
    header: Metadata,
}

impl TensorFile {
    /// Maps the file and checks its header.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let bytes = map_file(path)?;
        let (header_length, header) = SafeTensors::read_metadata(&bytes)
            .map_err(|error| Error::file(path, diagnose(&bytes, &error)))?;
        Ok(Self {
            path: path.to_owned(),
            bytes: Arc::new(bytes),
            data_start: LENGTH_BYTES + header_length,
            header,
        })
    }

    /// The names of the tensors, in the order of their data.
    pub fn names(&self) -> Vec<String> {
        self.header.offset_keys()
    }

    /// Whether there is a tensor of this name.
    pub fn contains(&self, name: &str) -> bool {
        self.header.info(name).is_some()
    }

    /// A read-only CPU tensor over the mapped bytes. One stored in `f64` is rounded to `f32`.
    pub fn tensor(&self, name: &str) -> Result<Tensor> {
        let missing =
            || Error::MissingTensor { place: self.path.display().to_string(), name: name.into() };
        let info = self.header.info(name).ok_or_else(missing)?;
        let start = self.data_start + info.data_offsets.0;
        if info.dtype == Dtype::F64 {
            let (doubles, _) = self.bytes[start..self.data_start + info.data_offsets.1].as_chunks();
            let values: Vec<f32> =
                doubles.iter().map(|&bytes| f64::from_le_bytes(bytes) as f32).collect();
            return Ok(Tensor::from_slice(&values, &info.shape, &Device::cpu())?);
        }
        let Some(&(_, dtype)) = DTYPES.iter().find(|(stored, _)| *stored == info.dtype) else {
            let problem = format!(
                "is stored as {}, which is not supported: use bf16, f16 or f32",
                info.dtype
            );
            return Err(Error::Tensor { name: name.into(), problem });
        };
        Ok(Tensor::from_shared_bytes(self.bytes.clone(), start, &info.shape, dtype)?)
    }

    /// The tensor's bytes as u8, if it is stored as e4m3.
    pub(crate) fn fp8_bytes(&self, name: &str) -> Result<Option<Tensor>> {
        let Some(info) = self.header.info(name).filter(|info| info.dtype == Dtype::F8_E4M3) else {
            return Ok(None);
        };
        let start = self.data_start + info.data_offsets.0;
        Ok(Some(Tensor::from_shared_bytes(self.bytes.clone(), start, &info.shape, DType::U8)?))
    }

    /// Like [`TensorFile::tensor`], for one that must hold floating-point values.
    pub fn float_tensor(&self, name: &str) -> Result<Tensor> {
        let tensor = self.tensor(name)?;
        if !tensor.dtype().is_float() {
            let problem = format!("is stored as {}, expected bf16, f16 or f32", tensor.dtype());
            return Err(Error::Tensor { name: name.into(), problem });
        }
        Ok(tensor)
    }
}

pub(crate) fn map_file(path: &Path) -> Result<Mmap> {
    // Opening a pipe would wait for a writer.
    if !path.metadata().map_err(|error| Error::file(path, error))?.is_file() {
        return Err(Error::file(path, "not a regular file"));
    }
    let file = File::open(path).map_err(|error| Error::file(path, error))?;
    // SAFETY: the mapping is read-only, and the documentation of `TensorFile` and of `Checkpoint`
    // forbids changing the file.
    let mapped = unsafe { Mmap::map(&file) }.map_err(|error| Error::file(path, error))?;
    // Weights stream faster from huge pages. It is only advice, so a refusal changes nothing.
    #[cfg(target_os = "linux")]
    let _ = mapped.advise(memmap2::Advice::HugePage);
    Ok(mapped)
}

/// What is wrong with a file whose header was refused.
fn diagnose(bytes: &[u8], error: &SafeTensorError) -> String {
    const LOOKALIKES: [(&[u8], &str); 4] = [
        (b"version https://git-lfs", "a Git LFS pointer: run `git lfs pull` to get the data"),
        (
            b"PK\x03\x04",
            "a zip archive, as torch.save and numpy.savez write: save it with safetensors",
        ),
        (b"\x93NUMPY", "a NumPy array: save it with safetensors"),
        (b"GGUF", "a GGUF file"),
    ];
    if let Some((_, kind)) = LOOKALIKES.iter().find(|(magic, _)| bytes.starts_with(magic)) {
        return format!("not a safetensors file but {kind}");
    }
    let has_header = bytes.get(LENGTH_BYTES).is_none_or(|&byte| byte == b'{');
    match error {
        SafeTensorError::HeaderTooSmall
        | SafeTensorError::InvalidHeaderLength
        | SafeTensorError::MetadataIncompleteBuffer
            if has_header =>
        {
            format!(
                "truncated or damaged: its {} bytes are not what its header describes",
                bytes.len()
            )
        }
        _ => format!("not a valid safetensors file ({error})"),
    }
}

/// Writes tensors from any device as a safetensors file.
///
/// The file appears only when it is whole, so a failure leaves an existing one as it was.
pub fn write_tensors<'a>(
    path: impl AsRef<Path>,
    tensors: impl IntoIterator<Item = (&'a str, &'a Tensor)>,
) -> Result<()> {
    let path = path.as_ref();
    let mut views = Vec::new();
    for (name, tensor) in tensors {
        let unsupported = || Error::Tensor {
            name: name.into(),
            problem: format!("is {}, which cannot be saved", tensor.dtype()),
        };
        let &(dtype, _) =
            DTYPES.iter().find(|(_, dtype)| *dtype == tensor.dtype()).ok_or_else(unsupported)?;
        views.push((name, Saved { dtype, shape: tensor.shape(), bytes: tensor.to_bytes()? }));
    }
    safetensors::serialize_to_file(views, None, path).map_err(|error| Error::file(path, error))
}

struct Saved<'a> {
    dtype: Dtype,
    shape: &'a [usize],
    bytes: Vec<u8>,
}

impl View for Saved<'_> {
    fn dtype(&self) -> Dtype {
        self.dtype
    }

    fn shape(&self) -> &[usize] {
        self.shape
    }

    fn data(&self) -> Cow<'_, [u8]> {
        Cow::Borrowed(&self.bytes)
    }

    fn data_len(&self) -> usize {
        self.bytes.len()
    }
}
