//! The auto traits of the public types, which a private field could take away unnoticed.

use std::fmt::Debug;

use kernary::checkpoint::{Checkpoint, Quantizer};
use kernary::collective::{Communicator, UniqueId};
use kernary::optim::{AdamW, Builder, Lamb, LambConfig, Sharded};
use kernary::policy::{Overrides, Policy};
use kernary::{Call, Device, Error, Fp6Weight, Graph, Plan, Probe, Support, Target, Tensor, View, ViewMut};

const fn crosses_threads<T: Debug + Send + Sync>() {}

const _: [(); 21] = [
    crosses_threads::<AdamW>(),
    crosses_threads::<Builder<LambConfig>>(),
    crosses_threads::<Call<'_>>(),
    crosses_threads::<Checkpoint>(),
    crosses_threads::<Communicator>(),
    crosses_threads::<Device>(),
    crosses_threads::<Error>(),
    crosses_threads::<Fp6Weight>(),
    crosses_threads::<Graph>(),
    crosses_threads::<Lamb>(),
    crosses_threads::<Overrides>(),
    crosses_threads::<Plan>(),
    crosses_threads::<Policy>(),
    crosses_threads::<Probe>(),
    crosses_threads::<Quantizer>(),
    crosses_threads::<Sharded<LambConfig>>(),
    crosses_threads::<Support>(),
    crosses_threads::<Target>(),
    crosses_threads::<Tensor>(),
    crosses_threads::<UniqueId>(),
    crosses_threads::<(View<'_>, ViewMut<'_>)>(),
];
