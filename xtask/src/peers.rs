//! Timing moeloom beside its peers on a GPU.

use std::{
    fs,
    process::{Command, Stdio},
};

use anyhow::Result;

use crate::{bundle, report, root, run};

/// Gathers the benchmarks and the peers' wheels. Unless `pack_only`, runs them and records that.
pub fn compare(pack_only: bool) -> Result<()> {
    let folder = root().join("target/peers");
    fs::create_dir_all(&folder)?;
    fs::copy(bundle::gather()?.join("moeloom"), folder.join("moeloom"))?;
    for file in ["gpu.sh", "gpu_common.py", "gpu_infer.py", "gpu_train.py"] {
        fs::copy(root().join("benches/peers").join(file), folder.join(file))?;
    }
    let script = |arguments: &[&str]| {
        run(Command::new(folder.join("gpu.sh")).args(arguments).stderr(Stdio::inherit()))
    };
    if !folder.join("sonic/site.tar.xz").exists() {
        script(&["download"])?;
    }
    if pack_only {
        println!(
            "Run {}/gpu.sh on the GPU machine, save its output as {}, then run `cargo xtask report`.",
            folder.display(),
            report::RESULTS
        );
        return Ok(());
    }
    fs::write(root().join(report::RESULTS), script(&[])?.0)?;
    report::write()
}
