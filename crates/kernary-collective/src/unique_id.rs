//! The name of a group, and its form as text.

use std::fmt;
use std::str::FromStr;

use kernary_core::{Device, Error, Result};

use crate::vendor::{self, Vendor};

/// The version of the text.
const FORMAT: &str = "v1";

/// Names one group of ranks, for one [`Communicator::new`](crate::Communicator::new) on each.
///
/// One rank makes it, and its process must live until all have joined. The others get it by any means: `to_string`
/// gives a line of ASCII, and `parse` reads that back.
///
/// ```no_run
/// use kernary::collective::{Communicator, UniqueId};
///
/// let text = UniqueId::new(&kernary::open("cuda:0")?)?.to_string();
/// // On each rank, once it has the text:
/// let (rank, ranks) = (0, 1);
/// let group = Communicator::new(&kernary::open(&format!("cuda:{rank}"))?, &text.parse()?, rank, ranks)?;
/// # Ok::<(), kernary::Error>(())
/// ```
#[derive(Clone, PartialEq, Eq)]
pub struct UniqueId {
    pub(crate) vendor: Vendor,
    /// The vendor's struct, which [`Vendor::is_id`] accepts.
    pub(crate) bytes: Vec<u8>,
}

impl UniqueId {
    /// A new id from the engine that serves `device`.
    pub fn new(device: &Device) -> Result<Self> {
        vendor::new_id(device)
    }
}

impl fmt::Display for UniqueId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{FORMAT}-", self.vendor.name())?;
        self.bytes.iter().try_for_each(|byte| write!(f, "{byte:02x}"))
    }
}

/// The bytes let anyone join the group, so they stay out of logs.
impl fmt::Debug for UniqueId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "an id of {}", self.vendor.name())
    }
}

impl FromStr for UniqueId {
    type Err = Error;

    /// A byte-order mark and white space around the text are ignored.
    fn from_str(text: &str) -> Result<Self> {
        let invalid = |message: String| Error::invalid("unique_id", message);
        let text = text.trim_start_matches('\u{feff}').trim();
        let start = |vendor: Vendor| format!("{}-{FORMAT}-", vendor.name());
        let known = Vendor::ALL.into_iter().find_map(|v| Some((v, text.strip_prefix(&start(v))?)));
        let Some((vendor, digits)) = known else {
            let (found, needed) = (String::from_iter(text.chars().take(8)), Vendor::ALL.map(start));
            return Err(invalid(format!(
                "the text starts with {found:?}, but must start with one of {needed:?}"
            )));
        };
        let (name, needed) = (vendor.name(), 2 * vendor.id_bytes());
        let nibbles =
            digits.chars().map(|digit| digit.to_digit(16).ok_or(digit)).collect::<Result<Vec<_>, _>>();
        let nibbles =
            nibbles.map_err(|odd| invalid(format!("the text holds {odd:?}, but must be hexadecimal")))?;
        if nibbles.len() != needed {
            return Err(invalid(format!(
                "the text has {} digits, but an id of {name} has {needed}",
                nibbles.len()
            )));
        }
        let bytes: Vec<_> = nibbles.chunks(2).map(|pair| (16 * pair[0] + pair[1]) as u8).collect();
        if !vendor.is_id(&bytes) {
            return Err(invalid(format!("the text is damaged: {name} makes no such id")));
        }
        Ok(Self { vendor, bytes })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_id_survives_a_file_from_windows() {
        let id = UniqueId { vendor: Vendor::Rccl, bytes: (100..228).collect() };
        assert_eq!(format!("\u{feff}{id}\r\n").parse::<UniqueId>().unwrap(), id);
    }

    #[test]
    fn damaged_text_is_named() {
        for (text, expected) in [
            (String::new(), "starts with \"\", but must start with one of [\"NCCL-v1-\""),
            ("NCCL-v2-00".into(), "starts with \"NCCL-v2-\""),
            ("NCCL-v1-00é".into(), "holds 'é'"),
            ("NCCL-v1-001".into(), "has 3 digits, but an id of NCCL has 256"),
            (format!("HCCL-v1-{}", "ff".repeat(1032)), "HCCL makes no such id"),
        ] {
            let message = text.parse::<UniqueId>().unwrap_err().to_string();
            assert!(message.contains(expected), "{message}");
        }
    }
}
