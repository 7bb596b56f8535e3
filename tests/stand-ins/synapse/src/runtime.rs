//! All of the library's state, and the life cycle of the session and its one card.

use std::collections::BTreeMap;
use std::ffi::c_int;
use std::sync::Arc;

use stand_in_shared::Member;

use crate::abi::{DEVICE_ANY, Status};
use crate::graph::{Graph, Section, Tensor};
use crate::handles::Table;
use crate::memory::{DeviceMemory, HostMemory};
use crate::queue::{Event, Stream};
use crate::recipe::Recipe;
use crate::refusal::{Result, require};
use crate::settings::Settings;

pub struct Runtime {
    pub settings: Settings,
    pub is_initialized: bool,
    is_acquired: bool,
    pub memory: DeviceMemory,
    pub host: HostMemory,
    pub streams: Table<Stream>,
    pub events: Table<Event>,
    pub graphs: Table<Graph>,
    pub sections: Table<Section>,
    pub tensors: Table<Tensor>,
    pub recipes: Table<Arc<Recipe>>,
    pub communicators: Table<Member>,
    /// How many nodes of each kernel have been compiled.
    pub kernel_uses: BTreeMap<String, u64>,
}

impl Runtime {
    pub fn new(settings: Settings) -> Self {
        Self {
            is_initialized: false,
            is_acquired: false,
            memory: DeviceMemory::new(settings.memory, settings.card.alignment),
            host: HostMemory::default(),
            streams: Table::new("Stream", Status::InvalidArgument),
            events: Table::new("Event", Status::InvalidEventHandle),
            graphs: Table::new("Graph", Status::InvalidArgument),
            sections: Table::new("Section", Status::InvalidArgument),
            tensors: Table::new("Tensor", Status::InvalidArgument),
            recipes: Table::new("Recipe", Status::InvalidArgument),
            communicators: Table::new("Communicator", Status::InvalidArgument),
            kernel_uses: BTreeMap::new(),
            settings,
        }
    }

    pub fn cards_of_type(&self, device_type: c_int) -> u32 {
        let matches = [self.settings.card.device_type, DEVICE_ANY].contains(&device_type);
        if matches { self.settings.cards } else { 0 }
    }

    /// Returns the device's id, which is always 0.
    pub fn acquire(&mut self, device_type: c_int, module: u32) -> Result<u32> {
        require!(!self.is_acquired, DeviceAlreadyAcquired, "a process can hold only one card");
        if module >= self.settings.cards {
            return Err(Status::NoDeviceFound.mishap(format!("there is no module {module}")));
        }
        if self.cards_of_type(device_type) == 0 {
            return Err(Status::DeviceTypeMismatch.mishap(format!("no card has type {device_type}")));
        }
        self.is_acquired = true;
        Ok(0)
    }

    pub fn device(&mut self, id: u32) -> Result<&mut Self> {
        require!(self.is_acquired && id == 0, InvalidArgument, "device {id} is not acquired");
        Ok(self)
    }

    /// Whatever the caller has not freed stays in the census.
    pub fn release(&mut self) -> Result {
        self.is_acquired = false;
        let is_idle = self.streams.objects.values().all(Stream::is_empty);
        require!(is_idle, "the card was released with work pending");
        Ok(())
    }

    /// How many objects of each kind are alive.
    pub fn census(&self) -> [(&'static str, usize); 11] {
        [
            ("Device", self.is_acquired.into()),
            ("DeviceMemory", self.memory.buffers.len()),
            ("HostMemory", self.host.count(true)),
            ("Mapping", self.host.count(false)),
            self.streams.census(),
            self.events.census(),
            self.graphs.census(),
            self.sections.census(),
            self.tensors.census(),
            self.recipes.census(),
            self.communicators.census(),
        ]
    }
}
