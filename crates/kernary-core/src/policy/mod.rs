//! The choices that tune a backend: each has a default with a reason, and can be overridden.
//!
//! A backend lists its settings in [`PolicyDefaults`](crate::backend::PolicyDefaults). A user's [`Overrides`] make
//! those the [`Policy`] of a target, which never changes afterwards.

pub(crate) mod defaults;
mod file;
mod kernels;
mod overrides;
mod setting;

use std::time::Duration;

pub(crate) use kernels::exclusions;
pub use overrides::Overrides;
pub use setting::{Origin, Setting, Value};

use crate::Evidence;

const FORCE: &str = "force";
const FORBID: &str = "forbid";
const GRADIENT_COLLECTIVE: &str = "gradient_collective";
const BUCKET_BYTES: &str = "bucket_bytes";
const COLLECTIVE_TIMEOUT: &str = "collective_timeout_seconds";
const FIRST_USE_CHECK: &str = "first_use_check";
/// Starts the key of a list whose items go to a compiler unchecked.
const UNSAFE_PREFIX: &str = "unsafe_";

const DEFAULT_BUCKET_BYTES: usize = 25 << 20;
const DEFAULT_TIMEOUT_SECONDS: usize = 600;

/// The settings in effect on a target. Two are equal if their values are, wherever those came from.
///
/// ```
/// use kernary::policy::{self, GradientCollective, Overrides};
///
/// let overrides = Overrides::new().set("cpu", "gradient_collective", GradientCollective::Auto);
/// let target = policy::target_with("cpu", &overrides)?;
/// assert_eq!(target.policy().gradient_collective(), GradientCollective::Auto);
/// for setting in target.policy().settings() {
///     println!("{} = {} ({}): {}", setting.key(), setting.value(), setting.origin(), setting.reason());
/// }
/// # Ok::<(), kernary::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Policy {
    backend: &'static str,
    settings: Vec<Setting>,
}

/// How data-parallel ranks sum their gradients.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum GradientCollective {
    /// Every rank receives the whole sum, and keeps its shard.
    AllReduce,
    /// Each rank receives only its shard of the sum.
    ReduceScatter,
    /// Both are timed at the start, and every rank takes the faster.
    Auto,
}

impl GradientCollective {
    const ALL: [Self; 3] = [Self::AllReduce, Self::ReduceScatter, Self::Auto];
    const NAMES: [&str; 3] = ["all_reduce", "reduce_scatter", "auto"];

    /// Its spelling in a policy file.
    pub fn name(self) -> &'static str {
        Self::NAMES[self as usize]
    }
}

impl Policy {
    /// The backend, which is also the section of a file that overrides this policy.
    pub fn backend(&self) -> &'static str {
        self.backend
    }

    /// Every setting of the backend.
    pub fn settings(&self) -> &[Setting] {
        &self.settings
    }

    /// The setting with this key, if the backend has it.
    pub fn get(&self, key: &str) -> Option<&Setting> {
        self.settings.iter().find(|setting| setting.key() == key)
    }

    /// How gradients are summed over ranks.
    pub fn gradient_collective(&self) -> GradientCollective {
        let named = self.get(GRADIENT_COLLECTIVE).and_then(|setting| setting.value().as_word());
        let found = GradientCollective::ALL.into_iter().find(|collective| Some(collective.name()) == named);
        found.unwrap_or(GradientCollective::ReduceScatter)
    }

    /// How many bytes of gradients go into one collective. It is at least 4.
    pub fn bucket_bytes(&self) -> usize {
        self.get(BUCKET_BYTES).and_then(|setting| setting.value().as_count()).unwrap_or(DEFAULT_BUCKET_BYTES)
    }

    /// How long a rank on a card waits for the others, to join or in one collective, before it fails.
    pub fn collective_timeout(&self) -> Duration {
        let seconds = self.get(COLLECTIVE_TIMEOUT).and_then(|setting| setting.value().as_count());
        Duration::from_secs(seconds.unwrap_or(DEFAULT_TIMEOUT_SECONDS) as u64)
    }

    /// Whether kernels with this `evidence` prove themselves before they serve.
    #[doc(hidden)]
    pub fn checks_on_first_use(&self, evidence: Evidence) -> bool {
        match self.get(FIRST_USE_CHECK).and_then(|setting| setting.value().as_word()) {
            Some("auto") => evidence < Evidence::Hardware,
            word => word == Some("always"),
        }
    }
}

impl PartialEq for Policy {
    fn eq(&self, other: &Self) -> bool {
        let same = |ours: &Setting| other.get(ours.key()).map(Setting::value) == Some(ours.value());
        self.backend == other.backend && self.settings.iter().all(same)
    }
}

impl Eq for Policy {}

/// The end of a message about a misspelt name: the one of `valid` that is spelt most like it.
pub(crate) fn nearest<'a>(typed: &str, valid: impl IntoIterator<Item = &'a str>) -> String {
    let typed = format!("{typed:.64}").to_lowercase();
    let distance = |name: &&str| {
        let name = name.to_lowercase();
        // A key cut short, such as `flags`, is many edits from the one that was meant.
        (!name.contains(&typed), strsim::damerau_levenshtein(&typed, &name))
    };
    valid
        .into_iter()
        .min_by_key(distance)
        .map_or_else(String::new, |name| format!("; the nearest is `{name}`"))
}
