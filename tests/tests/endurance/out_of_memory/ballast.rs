//! Filling a device's memory with ordinary tensors, to the last bytes.

use std::iter::successors;

use kernary::{DType, Device, Error, Result, Tensor};

use super::Shortage;
use crate::flat_memory::kibibytes_in;
use crate::model::zeros;
use crate::runner::Fallible;

const LARGEST: usize = 1 << 30;
const SMALLEST: usize = 256;

pub struct Ballast {
    device: Device,
    /// The largest first.
    pieces: Vec<Tensor>,
}

impl Ballast {
    pub fn new(device: &Device) -> Self {
        Self { device: device.clone(), pieces: Vec::new() }
    }

    /// Whether there was room.
    fn add(&mut self, bytes: usize) -> Result<bool> {
        match zeros(&self.device, DType::U8, &[bytes]) {
            Err(Error::OutOfMemory { .. }) => Ok(false),
            piece => piece.map(|piece| self.pieces.push(piece)).map(|()| true),
        }
    }
}

impl Shortage for Ballast {
    fn begin(&mut self) -> Fallible<()> {
        // Of the last filling, only what takes long to allocate is kept, less one piece to cut small ones from.
        self.pieces.retain(|piece| piece.layout().len() == LARGEST);
        self.pieces.pop();
        // Rising sizes, so that memory can be given back little by little.
        for bytes in
            successors(Some(SMALLEST), |bytes| Some(bytes + bytes / 4)).take_while(|&bytes| bytes < 1 << 20)
        {
            self.add(bytes)?;
        }
        for bytes in successors(Some(LARGEST), |bytes| Some(bytes / 4)).take_while(|&bytes| bytes >= SMALLEST)
        {
            while self.add(bytes)? {
                if kibibytes_in("/proc/meminfo", "MemAvailable:")? << 10 < 2 * bytes as u64 {
                    return Err("the host is running short, so the device's memory may be its own".into());
                }
            }
        }
        self.pieces.sort_by_key(|piece| std::cmp::Reverse(piece.layout().len()));
        Ok(())
    }

    fn ease(&mut self) {
        self.pieces.pop().expect("what ran before runs again once all the ballast is gone");
    }
}
