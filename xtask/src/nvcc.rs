//! Finding and running the CUDA compiler.

use std::{
    env,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::Result;

use crate::{root, run};

const PINNED: [&str; 5] = [
    "nvidia-cuda-nvcc==13.0.88",
    "nvidia-cuda-crt==13.0.88",
    "nvidia-nvvm==13.0.88",
    "nvidia-cuda-runtime==13.0.96",
    "nvidia-cuda-cccl==13.0.85",
];

/// `NVCC`, the compiler on `PATH`, or the pinned one, which is installed under `target/`.
pub fn find() -> Result<PathBuf> {
    if let Some(path) = env::var_os("NVCC") {
        return Ok(path.into());
    }
    if run(Command::new("nvcc").arg("--version")).is_ok() {
        return Ok("nvcc".into());
    }
    let folder = root().join("target/cuda");
    let nvcc = folder.join("nvidia/cu13/bin/nvcc");
    if !nvcc.exists() {
        eprintln!("installing nvcc in {}", folder.display());
        run(Command::new("python3")
            .args(["-m", "pip", "install", "--target"])
            .arg(&folder)
            .args(PINNED))?;
    }
    Ok(nvcc)
}

/// The flags for a source. One whose path has `hopper` in it is built for Hopper alone.
///
/// Later cards compile the `compute_90` PTX, which unlike `compute_80` has the waits that
/// dependent launches need.
pub fn flags(source: &str) -> Vec<&'static str> {
    let mut flags =
        vec!["--fatbin", "-std=c++20", "-O3", "--compress-mode=size", "-Xfatbin=-compress-all"];
    flags.extend(["--Werror=all-warnings", "-Xptxas=-v", "-gencode=arch=compute_90a,code=sm_90a"]);
    if !source.contains("hopper") {
        flags.extend([
            "-gencode=arch=compute_80,code=sm_80",
            "-gencode=arch=compute_90,code=compute_90",
        ]);
    }
    flags
}

/// Compiles `source`, which is relative to `folder`, and prints what its kernels use.
pub fn compile(nvcc: &Path, folder: &Path, source: &str, image: &Path) -> Result<()> {
    let mut command = Command::new(nvcc);
    let (_, log) =
        run(command.current_dir(folder).args(flags(source)).arg(source).arg("-o").arg(image))?;
    println!("{source}: {} KiB\n{}", image.metadata()?.len() / 1024, summarize(&log));
    Ok(())
}

/// One line for each kernel of ptxas's report, and its performance warnings.
fn summarize(log: &str) -> String {
    let (mut summary, mut kernel, mut frame) = (String::new(), String::new(), "");
    for line in log.lines().map(str::trim) {
        if let [_, name, _, target, ..] = line.split('\'').collect::<Vec<_>>()[..]
            && line.contains("Compiling entry function")
        {
            kernel = format!("{name} {target}");
        } else if line.contains("bytes stack frame") {
            frame = if line.starts_with("0 bytes stack frame") { "" } else { line };
        } else if let Some((_, used)) = line.split_once("Used ") {
            let registers = used.split(',').next().unwrap_or(used);
            summary += format!("  {kernel:<52} {registers}  {frame}").trim_end();
            summary.push('\n');
        } else if line.contains("Performance") {
            summary += &format!("  {line}\n");
        }
    }
    summary
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_summary_shows_registers_and_spills() {
        let log = "ptxas info : Compiling entry function 'sum_f32' for 'sm_80'\n\
            8 bytes stack frame, 4 bytes spill stores, 4 bytes spill loads\n\
            ptxas info : Used 40 registers, used 0 barriers";
        let summary = super::summarize(log);
        assert!(
            summary.contains("sum_f32 sm_80") && summary.contains("40 registers  8 bytes stack")
        );
    }
}
