//! The options that every command takes.

use std::{path::Path, str::FromStr};

use anyhow::{Result, ensure};
use moeloom_core::{DType, Device};

/// Where to run, and in what precision.
#[derive(clap::Args, Clone, Copy, Debug)]
pub struct Target {
    /// Where to run: auto (the first GPU, or else the CPU), cpu, cuda or cuda:N
    #[arg(long, default_value = "auto")]
    device: DeviceChoice,
    /// The type of tokens and weights: bf16, f16 or f32
    #[arg(long, default_value = "bf16", value_parser = parse_dtype)]
    pub dtype: DType,
}

impl Target {
    /// Opens the chosen device.
    pub fn device(&self) -> Result<Device> {
        Ok(match self.device {
            DeviceChoice::Auto => Device::auto(),
            DeviceChoice::Cpu => Device::cpu(),
            DeviceChoice::Cuda(ordinal) => Device::cuda(ordinal)?,
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum DeviceChoice {
    Auto,
    Cpu,
    Cuda(usize),
}

impl FromStr for DeviceChoice {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text {
            "auto" => Ok(Self::Auto),
            "cpu" => Ok(Self::Cpu),
            "cuda" => Ok(Self::Cuda(0)),
            _ => {
                let ordinal = text.strip_prefix("cuda:").and_then(|ordinal| ordinal.parse().ok());
                ordinal.map(Self::Cuda).ok_or("expected auto, cpu, cuda or cuda:N")
            }
        }
    }
}

fn parse_dtype(text: &str) -> Result<DType, &'static str> {
    DType::FLOATS.into_iter().find(|dtype| dtype.name() == text).ok_or("expected bf16, f16 or f32")
}

/// Refuses, before any work is done, an output path that cannot be written or must not be replaced.
pub fn check_destination(option: &str, output: &Path, input: Option<&Path>) -> Result<()> {
    let (name, folder) =
        (output.display(), output.parent().filter(|folder| !folder.as_os_str().is_empty()));
    ensure!(folder.is_none_or(Path::is_dir), "the folder of {option} {name} does not exist");
    if let Ok(existing) = output.canonicalize() {
        ensure!(existing.is_file(), "{option} {name} is not a regular file");
        ensure!(
            input.and_then(|input| input.canonicalize().ok()) != Some(existing),
            "{option} {name} would replace the input"
        );
    }
    Ok(())
}
