//! Comparing the ranks' set-up, with collectives whose sizes cannot differ between them.

use std::fmt::Display;

use kernary_core::{DType, Error, Layout, Result};

use crate::Communicator;

/// A name and a value.
type Fact = (String, String);

impl Communicator {
    /// Checks that every rank gives the same `facts`, which are names with values, in the same order.
    ///
    /// If they differ, every rank gets the same [`Error::Invalid`] for `op`, which names the first difference, and
    /// the communicator stays usable. It waits for the device and for the other ranks, so call it before any check
    /// that could fail on one rank alone, or make that check's outcome a fact.
    pub fn agree(
        &self,
        op: &'static str,
        facts: impl IntoIterator<Item = (impl Display, impl Display)>,
    ) -> Result<()> {
        let texts = facts.into_iter().flat_map(|(name, value)| [name.to_string(), value.to_string()]);
        let descriptions: Vec<_> = self.exchange(&encode(texts))?.iter().map(|bytes| decode(bytes)).collect();
        let mut differences =
            (1..self.ranks()).filter_map(|rank| difference(&descriptions[0], &descriptions[rank], rank));
        differences.next().map_or(Ok(()), |difference| {
            Err(Error::invalid(op, format!("{difference}, but must be the same on every rank")))
        })
    }

    /// Every rank's bytes, however many each has.
    fn exchange(&self, own: &[u8]) -> Result<Vec<Vec<u8>>> {
        let lengths = self.gather_words(&(own.len() as u64).to_le_bytes())?;
        let lengths: Vec<_> = lengths.as_chunks().0.iter().map(|&n| u64::from_le_bytes(n) as usize).collect();
        let width = lengths.iter().fold(1, |widest, &len| len.max(widest)).next_multiple_of(4);
        let mut padded = own.to_vec();
        padded.resize(width, 0);
        let all = self.gather_words(&padded)?;
        Ok(all.chunks(width).zip(lengths).map(|(bytes, len)| bytes[..len].to_vec()).collect())
    }

    /// The bytes travel in words, since HCCL moves no type of one byte.
    #[allow(unsafe_code)]
    fn gather_words(&self, own: &[u8]) -> Result<Vec<u8>> {
        let (device, words) = (self.device(), bytemuck::pod_collect_to_vec::<u8, i32>(own));
        let input = device.upload(&words, &[words.len()])?;
        let mut output = device.zeros(Layout::new(DType::I32, &[self.ranks(), words.len()])?)?;
        self.all_gather(&input, &mut output)?;
        let mut all = vec![0; self.ranks() * own.len()];
        // `download` would return an earlier kernel's fault, and so take one rank out between two collectives.
        // SAFETY: the tensor is this device's, and has exactly this many bytes.
        unsafe { device.accelerator().read(output.view().mem(), &mut all)? };
        Ok(all)
    }
}

/// No UTF-8 holds this byte.
const TERMINATOR: u8 = 0xff;

fn encode(texts: impl Iterator<Item = String>) -> Vec<u8> {
    texts.flat_map(|text| text.into_bytes().into_iter().chain([TERMINATOR])).collect()
}

fn decode(bytes: &[u8]) -> Vec<Fact> {
    let mut texts = bytes.split(|&byte| byte == TERMINATOR).map(|text| String::from_utf8_lossy(text).into());
    std::iter::from_fn(|| texts.next().zip(texts.next())).collect()
}

/// The first difference between the facts of rank 0 and those of `rank`.
fn difference(first: &[Fact], other: &[Fact], rank: usize) -> Option<String> {
    let at = (0..first.len().max(other.len())).find(|&at| first.get(at) != other.get(at))?;
    let lacks = |facts: &[Fact], name: &str| facts[at..].iter().all(|fact| fact.0 != name);
    Some(match (first.get(at), other.get(at)) {
        (Some((name, a)), Some((same, b))) if name == same => {
            format!("`{name}` is {a} on rank 0 and {b} on rank {rank}")
        }
        (Some((name, a)), _) if lacks(other, name) => {
            format!("`{name}` is {a} on rank 0 and missing on rank {rank}")
        }
        (_, Some((name, b))) if lacks(first, name) => {
            format!("`{name}` is missing on rank 0 and {b} on rank {rank}")
        }
        (a, b) => format!("the order has `{}` on rank 0 where it has `{}` on rank {rank}", a?.0, b?.0),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn facts(texts: &[&str]) -> Vec<Fact> {
        decode(&encode(texts.iter().map(ToString::to_string)))
    }

    #[test]
    fn the_first_difference_is_named() {
        let first = facts(&["w", "[2, 3]", "", "é\n"]);
        let cases: [(&[&str], _); 6] = [
            (&["w", "[2, 3]", "", "é\n"], None),
            (&["w", "[3, 2]", "", "x"], Some("`w` is [2, 3] on rank 0 and [3, 2] on rank 5")),
            (&[], Some("`w` is [2, 3] on rank 0 and missing on rank 5")),
            (&["b", "1", "w", "[2, 3]"], Some("`b` is missing on rank 0 and 1 on rank 5")),
            (&["w", "[2, 3]", "", "é\n", "b", ""], Some("`b` is missing on rank 0 and  on rank 5")),
            (&["", "é\n", "w", "[2, 3]"], Some("the order has `w` on rank 0 where it has `` on rank 5")),
        ];
        for (other, expected) in cases {
            assert_eq!(difference(&first, &facts(other), 5).as_deref(), expected);
        }
    }
}
