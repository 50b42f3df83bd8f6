//! Finding this process's place among those that a launcher started.

use std::{
    io::{self, Read, Write},
    net::{Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, TcpStream, ToSocketAddrs},
    thread,
    time::Duration,
};

use moeloom_autograd::{Error, Result};

use crate::transport::{Deadline, failure};

/// The variables of torchrun, Open MPI, MPICH and Slurm: the rank, the ranks and the local rank.
const LAUNCHERS: [[&str; 3]; 4] = [
    ["RANK", "WORLD_SIZE", "LOCAL_RANK"],
    ["OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"],
    ["PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID"],
    ["SLURM_PROCID", "SLURM_NTASKS", "SLURM_LOCALID"],
];
const DEFAULT_MASTER_PORT: usize = 29_500;
const GREETING: [u8; 8] = *b"moeloom1";
const RETRY: Duration = Duration::from_millis(10);

/// A process's place among the ranks.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Placement {
    /// Its number, from 0.
    pub rank: usize,
    /// The number of ranks.
    pub ranks: usize,
    /// Its number on its own machine, which is usually its GPU's.
    pub local_rank: usize,
    /// The machine of rank 0.
    pub host: String,
    /// The port on which rank 0 waits for the others.
    pub port: u16,
}

impl Placement {
    /// Reads the variables that torchrun, mpirun or srun sets.
    ///
    /// The host is `MASTER_ADDR`, or else this machine. The port is the one after `MASTER_PORT`
    /// (29500 by default), since torchrun itself listens on that.
    pub fn from_env() -> Result<Self> {
        Self::from_variables(|name| std::env::var(name).ok())
    }

    fn from_variables(variable: impl Fn(&str) -> Option<String>) -> Result<Self> {
        let number = |name: &'static str| {
            let parse = |text: String| {
                text.parse::<usize>().map_err(|_| Error::invalid(name, "a number", text))
            };
            variable(name).map(parse).transpose()
        };
        let Some([rank, ranks, local_rank]) =
            LAUNCHERS.into_iter().find(|names| variable(names[0]).is_some())
        else {
            return Err(Error::invalid("RANK", "a start by torchrun, mpirun or srun", "not set"));
        };
        let required =
            |name| number(name)?.ok_or_else(|| Error::invalid(name, "a number", "not set"));
        let port = number("MASTER_PORT")?.unwrap_or(DEFAULT_MASTER_PORT);
        let placement = Self {
            rank: required(rank)?,
            ranks: required(ranks)?,
            local_rank: number(local_rank)?.unwrap_or(0),
            host: variable("MASTER_ADDR").unwrap_or_else(|| "127.0.0.1".into()),
            port: u16::try_from(port.saturating_add(1))
                .map_err(|_| Error::invalid("MASTER_PORT", "at most 65534", port))?,
        };
        placement.check().map(|()| placement)
    }

    fn check(&self) -> Result<()> {
        Error::check_limit(
            "the number of ranks",
            self.ranks as u128,
            moeloom_autograd::MAX_EXPERTS,
        )?;
        if self.rank >= self.ranks {
            return Err(Error::invalid(
                "rank",
                format!("one below the {} ranks", self.ranks),
                self.rank,
            ));
        }
        Ok(())
    }

    /// Gives every rank the `message` of rank 0, such as the id that NCCL starts from.
    ///
    /// It returns at rank 0 once all ranks have it. Nothing is authenticated or encrypted.
    pub fn share(&self, message: &mut [u8], deadline: Duration) -> Result<()> {
        self.check()?;
        if self.ranks == 1 {
            return Ok(());
        }
        let broken =
            |error| failure(format!("could not meet at {}:{}: {error}", self.host, self.port));
        let mut addresses = (self.host.as_str(), self.port).to_socket_addrs().map_err(broken)?;
        let address = addresses.next().ok_or_else(|| broken(io::ErrorKind::NotFound.into()))?;
        let deadline = Deadline::after(deadline);
        if self.rank == 0 {
            self.serve(&self.listen(address).map_err(broken)?, message, deadline)
        } else {
            self.fetch(address, message, deadline)
        }
    }

    /// A machine's name may resolve to loopback on that machine alone, so only an explicit
    /// loopback address keeps the listener local.
    fn listen(&self, mut address: SocketAddr) -> io::Result<TcpListener> {
        if self.host != "localhost" && self.host.parse::<std::net::IpAddr>().is_err() {
            address.set_ip(if address.is_ipv4() {
                Ipv4Addr::UNSPECIFIED.into()
            } else {
                Ipv6Addr::UNSPECIFIED.into()
            });
        }
        let listener = TcpListener::bind(address)?;
        listener.set_nonblocking(true).map(|()| listener)
    }

    fn serve(&self, listener: &TcpListener, message: &[u8], deadline: Deadline) -> Result<()> {
        let mut missing: Vec<usize> = (1..self.ranks).collect();
        while !missing.is_empty() {
            let left = deadline.left(format_args!("ranks {missing:?} to start"))?;
            let greeted = listener.accept().and_then(|(mut stream, _)| {
                let mut words = [[0; 8]; 3];
                stream.set_nonblocking(false)?;
                stream.set_read_timeout(Some(left.min(Duration::from_secs(2))))?;
                stream.read_exact(words.as_flattened_mut()).map(|()| (stream, words))
            });
            let Ok((mut stream, [GREETING, rank, ranks])) = greeted else {
                thread::sleep(RETRY);
                continue;
            };
            let [rank, ranks] = [rank, ranks].map(|word| u64::from_le_bytes(word) as usize);
            if ranks != self.ranks {
                return Err(failure(format!(
                    "rank {rank} expects {ranks} ranks, and rank 0 expects {}",
                    self.ranks
                )));
            }
            if stream.write_all(message).is_ok() {
                missing.retain(|&other| other != rank);
            }
        }
        Ok(())
    }

    fn fetch(&self, address: SocketAddr, message: &mut [u8], deadline: Deadline) -> Result<()> {
        let [rank, ranks] = [self.rank, self.ranks].map(|word| (word as u64).to_le_bytes());
        loop {
            let left = deadline.left(format_args!("rank 0 at {address}"))?;
            let fetched = TcpStream::connect_timeout(&address, left).and_then(|mut stream| {
                stream.set_read_timeout(Some(left))?;
                stream.write_all([GREETING, rank, ranks].as_flattened())?;
                stream.read_exact(message)
            });
            if fetched.is_ok() {
                return Ok(());
            }
            thread::sleep(RETRY);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn placement(variables: &str) -> Result<Placement> {
        let pairs: Vec<_> = variables.split(' ').filter_map(|pair| pair.split_once('=')).collect();
        Placement::from_variables(|name| {
            pairs.iter().find(|pair| pair.0 == name).map(|pair| pair.1.into())
        })
    }

    #[test]
    fn each_launcher_is_understood() {
        let expected =
            Placement { rank: 5, ranks: 8, local_rank: 1, host: "node0".into(), port: 1235 };
        for [rank, ranks, local_rank] in LAUNCHERS {
            let variables =
                format!("{rank}=5 {ranks}=8 {local_rank}=1 MASTER_ADDR=node0 MASTER_PORT=1234");
            assert_eq!(placement(&variables).unwrap(), expected);
        }
        // torchrun inside a Slurm job numbers its own ranks.
        assert_eq!(placement("SLURM_PROCID=0 SLURM_NTASKS=1 RANK=1 WORLD_SIZE=2").unwrap().rank, 1);
    }

    #[test]
    fn bad_variables_are_named() {
        for (variables, words) in [
            ("", "`RANK` is not set"),
            ("RANK=0", "`WORLD_SIZE` is not set"),
            ("RANK=x WORLD_SIZE=2", "`RANK` is x"),
            ("RANK=2 WORLD_SIZE=2", "below the 2 ranks"),
            ("RANK=0 WORLD_SIZE=2 MASTER_PORT=65535", "`MASTER_PORT` is 65535"),
        ] {
            let message = placement(variables).unwrap_err().to_string();
            assert!(message.contains(words), "{message}");
        }
    }

    /// What each of `present` ranks out of three gets from a rank 0 on a free loopback port.
    fn meet(present: usize, deadline: Duration) -> Vec<Result<[u8; 4]>> {
        let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
        let run = move |rank| {
            let placement =
                Placement { rank, ranks: 3, local_rank: 0, host: "127.0.0.1".into(), port };
            let mut message = [7 + rank as u8; 4];
            placement.share(&mut message, deadline).map(|()| message)
        };
        let ranks: Vec<_> = (0..present).map(|rank| thread::spawn(move || run(rank))).collect();
        ranks.into_iter().map(|rank| rank.join().unwrap()).collect()
    }

    #[test]
    fn all_ranks_get_the_message_and_a_missing_one_is_named() {
        assert_eq!(meet(3, Duration::from_secs(30)), vec![Ok([7; 4]); 3]);
        let message = meet(1, Duration::from_millis(50)).remove(0).unwrap_err().to_string();
        assert!(message.contains("waiting for ranks [1, 2]"), "{message}");
    }
}
