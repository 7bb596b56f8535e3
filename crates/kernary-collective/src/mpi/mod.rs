//! MPI: the engine between CPUs, and the carrier of the id between other devices.

mod host;
mod world;

use ::mpi::traits::{Communicator as _, Root};
use kernary_core::{Device, Error, Result};

use self::host::Host;
use self::world::World;
use crate::vendor::{self, Vendor};
use crate::{Communicator, UniqueId};

/// This process's number among the MPI processes of its machine, by which it can pick a device. Every process must
/// call it. It starts MPI as [`Communicator::mpi`] does.
pub fn mpi_local_rank() -> Result<usize> {
    World::join()?.with(|world| world.split_shared(world.rank()).rank() as usize)
}

impl Communicator {
    /// Joins all the processes that `mpirun` started, with their MPI ranks. A process started without it is alone.
    ///
    /// Between CPUs MPI carries the data. Between other devices it carries only the [`UniqueId`]. If the ranks'
    /// devices are of different backends, or one lacks its library, every rank gets an error.
    ///
    /// MPI is started unless the program has done so, and is then finalized when the process exits. With glibc, a
    /// process that exits with a failure skips that, so that `mpirun` ends the others instead of letting them wait.
    /// A failure inside MPI ends the job with MPI's own message.
    pub fn mpi(device: &Device) -> Result<Self> {
        let world = World::join()?;
        let (rank, ranks) = (world.rank, world.ranks);
        let on_cpu = device.name() == "cpu";
        // A rank that cannot go on still tells the others, who would wait for it.
        let offer = match (on_cpu, rank) {
            (true, _) => Ok(String::new()),
            (false, 0) => UniqueId::new(device).map(|id| id.to_string()),
            (false, _) => vendor::require_library(device).map(|()| String::new()),
        };
        let engine = Vendor::of(device).map_or("MPI", Vendor::name);
        let reports = world.with(|world| {
            let from = |root, text: &str| text_of(&world.process_at_rank(root), text);
            let (text, failure) = match &offer {
                Ok(text) => (text.clone(), String::new()),
                Err(error) => (String::new(), error.to_string()),
            };
            let reports =
                Vec::from_iter((0..world.size()).map(|root| (from(root, engine), from(root, &failure))));
            (from(0, &text), reports)
        });
        let (id, reports) = reports?;
        offer?;
        for (rank, (engine, failure)) in reports.iter().enumerate() {
            if !failure.is_empty() {
                return Err(Error::unavailable(format!("rank {rank}"), failure));
            }
            if *engine != reports[0].0 {
                let first = &reports[0].0;
                let message = format!(
                    "`device` needs {first} on rank 0 and {engine} on rank {rank}, but all need the same"
                );
                return Err(Error::invalid("communicator", message));
            }
        }
        if on_cpu {
            return Ok(Self::over(Host::new(world), device, rank, ranks));
        }
        Self::new(device, &id.parse()?, rank, ranks)
    }
}

/// The `text` that `root` gives.
fn text_of(root: &impl Root, text: &str) -> String {
    let (mut bytes, mut len) = (text.as_bytes().to_vec(), text.len() as u64);
    root.broadcast_into(&mut len);
    bytes.resize(len as usize, 0);
    if len > 0 {
        root.broadcast_into(&mut bytes[..]);
    }
    String::from_utf8_lossy(&bytes).into_owned()
}
