//! A public interface as a set of facts, and what it takes to break one.

use std::collections::{BTreeMap, BTreeSet};

use serde::Deserialize;

#[derive(Default, Deserialize)]
pub struct Interface {
    /// What users may rely on, with its description. None may go or change.
    offers: BTreeMap<String, String>,
    /// An offer, and something that its users must supply. An existing offer may not gain one.
    demands: BTreeSet<(String, String)>,
}

impl Interface {
    pub fn offer(&mut self, name: impl Into<String>, description: impl Into<String>) {
        self.offers.insert(name.into(), description.into());
    }

    pub fn demand(&mut self, offer: impl Into<String>, what: impl Into<String>) {
        self.demands.insert((offer.into(), what.into()));
    }

    pub fn len(&self) -> usize {
        self.offers.len()
    }

    pub fn is_empty(&self) -> bool {
        self.offers.is_empty()
    }

    /// A line for each way in which `later` fails a user of this interface.
    pub fn breaks_in(&self, later: &Self) -> Vec<String> {
        let (mut lines, mut gone) = (Vec::new(), Vec::<&str>::new());
        for (name, before) in &self.offers {
            let is_part_of =
                |whole: &&str| name.strip_prefix(whole).is_some_and(|rest| rest.starts_with([':', '.', ' ']));
            match later.offers.get(name) {
                Some(after) if after == before => {}
                Some(after) => lines.push(format!("{name} was `{before}`, and is `{after}`")),
                None if gone.iter().any(is_part_of) => {}
                None => {
                    lines.push(format!("gone: {name}"));
                    gone.push(name);
                }
            }
        }
        let added =
            later.demands.difference(&self.demands).filter(|(name, _)| self.offers.contains_key(name));
        lines.extend(added.map(|(name, what)| format!("{name} now requires {what}")));
        lines
    }
}
