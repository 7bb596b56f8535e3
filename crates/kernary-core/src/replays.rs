//! Launches that come again with the same memory, as graphs.
#![allow(unsafe_code, reason = "a recording names memory that it does not borrow")]

use std::fmt;
use std::num::NonZeroUsize;
use std::sync::{Arc, Mutex, PoisonError};

use lru::LruCache;

use crate::backend::{Recording, Stream};
use crate::target::Built;
use crate::{Plan, Result, ViewMut};

/// Each block of a model has a few.
const MOST_LAUNCHES: NonZeroUsize = NonZeroUsize::new(2048).unwrap();
/// A graph pays from its second replay on, so memory must first have shown that it recurs.
const LAUNCHES_BEFORE_RECORDING: u32 = 2;
/// Without credits it must have shown that for longer.
const LAUNCHES_WITHOUT_CREDITS: u32 = 16;

/// Where memory recurs only briefly, recordings must not cost more than replays save. Each takes so many credits, and a
/// replay earns one.
const CREDITS_FOR_A_RECORDING: u32 = 4;
const MOST_CREDITS: u32 = 512 * CREDITS_FOR_A_RECORDING;

/// Launches plans for a framework whose allocator gives each step the memory that it gave the last.
///
/// A plan that keeps coming with the same addresses and scalars is recorded, and from then on takes the host one call,
/// however many kernels it has. Recording takes a little of the device's memory. Where the backend or the stream has no
/// graphs, every launch is an ordinary one.
///
/// ```
/// use kernary::{Replays, backend::Stream, ops::Gemm};
///
/// let (dev, replays) = (kernary::best()?, Replays::default());
/// let (one, mut sum) = (dev.upload(&[1.0f32], &[1, 1])?, dev.upload(&[0.0f32], &[1, 1])?);
/// for alpha in [1.0, 1.0, 1.0, 1.0, 10.0] {
///     let plan = dev.plan(Gemm::new(&one, &one, &mut sum).alpha(alpha).beta(1.0))?;
///     let mut scratch = dev.zeros(kernary::Layout::new(kernary::DType::U8, &[plan.scratch_bytes()])?)?;
///     // SAFETY: the tensors are alive, and are next used on the same queue.
///     unsafe { replays.launch(&plan, Stream::Own, Some(scratch.view_mut()))? };
/// }
/// assert_eq!(dev.download::<f32>(&sum)?, [14.0]);
/// # Ok::<(), kernary::Error>(())
/// ```
pub struct Replays {
    history: Mutex<History>,
    exclusively: fn(&mut dyn FnMut()),
}

struct History {
    launches: LruCache<Vec<u64>, Seen, foldhash::fast::RandomState>,
    credits: u32,
}

struct Seen {
    /// Its address is part of the key, so no other may take it.
    _built: Arc<Built>,
    count: u32,
    was_tried: bool,
    recording: Option<Arc<dyn Recording>>,
}

impl Default for Replays {
    fn default() -> Self {
        Self::new(|record| record())
    }
}

impl Replays {
    /// While a recording is made, another thread's wait for the whole device fails. `exclusively` is given each
    /// recording to run, and can hold such threads back meanwhile.
    pub fn new(exclusively: fn(&mut dyn FnMut())) -> Self {
        let launches = LruCache::with_hasher(MOST_LAUNCHES, Default::default());
        Self { history: Mutex::new(History { launches, credits: MOST_CREDITS }), exclusively }
    }

    /// As [`Plan::launch`].
    ///
    /// # Safety
    /// As for that.
    pub unsafe fn launch(&self, plan: &Plan, stream: Stream, mut scratch: Option<ViewMut<'_>>) -> Result<()> {
        let (accelerator, place) = (plan.device.accelerator(), plan.checked_scratch(scratch.as_mut())?);
        // SAFETY: the caller vouches for the memory and the stream, and one that records runs nothing.
        let mut launch = |stream| unsafe { plan.launch_with(stream, place) };
        // SAFETY: the caller vouches for the stream.
        if !unsafe { accelerator.replays_on(stream) }? {
            return launch(stream);
        }
        let (key, lock) =
            (plan.identity(place), || self.history.lock().unwrap_or_else(PoisonError::into_inner));
        let (is_due, mut recording) = lock().note(&key, &plan.built);
        if is_due {
            (self.exclusively)(&mut || match accelerator.capture(&mut launch) {
                Ok(captured) => recording = captured.map(Arc::from),
                // A card that is too full for a graph may still have room for the launches.
                Err(error) => log::debug!("{plan:?}: {error}"),
            });
            lock().launches.get_mut(&key).into_iter().for_each(|seen| seen.recording.clone_from(&recording));
        }
        // SAFETY: it was recorded from the same kernel, addresses and scalars.
        recording.map_or_else(|| launch(stream), |recording| unsafe { recording.replay_on(stream) })
    }
}

impl History {
    /// Whether to record this launch now, and its recording if it has one.
    fn note(&mut self, key: &[u64], built: &Arc<Built>) -> (bool, Option<Arc<dyn Recording>>) {
        let new = || Seen { _built: Arc::clone(built), count: 0, was_tried: false, recording: None };
        let seen = self.launches.get_or_insert_mut_ref(key, new);
        seen.count = seen.count.saturating_add(1);
        let has_credits = self.credits >= CREDITS_FOR_A_RECORDING;
        let wait = if has_credits { LAUNCHES_BEFORE_RECORDING } else { LAUNCHES_WITHOUT_CREDITS };
        let is_due = !seen.was_tried && seen.count > wait;
        if is_due {
            (seen.was_tried, self.credits) = (true, self.credits.saturating_sub(CREDITS_FOR_A_RECORDING));
        } else if seen.recording.is_some() {
            self.credits = MOST_CREDITS.min(self.credits + 1);
        }
        (is_due, seen.recording.clone())
    }
}

impl fmt::Debug for Replays {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Replays").finish_non_exhaustive()
    }
}
