//! The NCCL transport, between processes that share the first GPU.

use std::{env, net::TcpListener, process::Command, time::Duration};

use moeloom_parallel::{Nccl, Placement};

use crate::{ranks::checks::*, records::SPECS, support::*};

/// Starts `ranks` copies of the test `name`, or in one of those copies runs its rank.
fn in_processes(name: &str, ranks: usize) -> Result<()> {
    if env::var_os("NCCL_HOSTID").is_some() {
        return run_rank(&Placement::from_env()?);
    }
    let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    let start = |rank: usize| {
        let mut command = Command::new(env::current_exe().unwrap());
        command.args(["--ignored", "--exact", "--quiet", &format!("nccl::{name}")]);
        command.env("RANK", rank.to_string()).env("WORLD_SIZE", ranks.to_string());
        command.env("MASTER_ADDR", "127.0.0.1").env("MASTER_PORT", (port - 1).to_string());
        // NCCL lets processes share a GPU only if they seem to be on different machines.
        command.env("NCCL_HOSTID", format!("{name}-{rank}"));
        command.env("NCCL_SOCKET_IFNAME", "lo").env("NCCL_IB_DISABLE", "1").spawn().unwrap()
    };
    let children: Vec<_> = (0..ranks).map(start).collect();
    let passed: Vec<bool> =
        children.into_iter().map(|mut child| child.wait().unwrap().success()).collect();
    assert_eq!(passed, vec![true; ranks]);
    Ok(())
}

fn run_rank(placement: &Placement) -> Result<()> {
    let transport = &mut Nccl::connect(placement, &cuda(GemmPath::Auto), Duration::from_secs(10))?;
    check_disagreement(transport)?;
    check_overflow(transport)?;
    check_records(transport)?;
    check_layers(transport)?;

    // Rank 1 dies without a word, once its last records have had time to leave.
    let traffic = Traffic::new(transport, SPECS[0], 1, |_, _| 3)?;
    traffic.finish(transport)?;
    if placement.rank == 1 {
        std::thread::sleep(Duration::from_millis(300));
        std::process::exit(0);
    }
    for _ in 0..2 {
        assert_refused(traffic.finish(transport), "communication between ranks failed");
    }
    Ok(())
}

#[test]
#[ignore = "needs an NVIDIA GPU and libnccl.so.2"]
fn two_processes() -> Result<()> {
    in_processes("two_processes", 2)
}

#[test]
#[ignore = "needs an NVIDIA GPU and libnccl.so.2"]
fn four_processes() -> Result<()> {
    in_processes("four_processes", 4)
}
