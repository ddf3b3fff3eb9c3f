//! Conversion between a stored type and the type that the logic uses.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::Value as Json;

use crate::model::{
    digest::Digest,
    edit::ShortHash,
    id::{CommitId, CommitNumber, HeldId, Lineage, PullNumber, ReservationId, UnitId},
    reason::Reason,
    time::Moment,
};

pub trait Stored: Sized {
    type Model;

    fn store(model: &Self::Model) -> Self;
    fn load(self) -> Self::Model;
}

/// Declares a stored type that has the same fields or variants as its model. `#[serde(rename)]` gives the stored name
/// where that differs. When the model gains a field, this stops compiling until the format has an answer for it.
macro_rules! stored {
    () => {};
    (
        $(#[$outer:meta])*
        $vis:vis struct $name:ident for $model:ident { $($(#[$inner:meta])* $field:ident: $kind:ty,)* }
        $($rest:tt)*
    ) => {
        #[derive(serde::Serialize, serde::Deserialize)]
        $(#[$outer])*
        $vis struct $name { $($(#[$inner])* $field: $kind,)* }

        impl $crate::formats::convert::Stored for $name {
            type Model = $model;

            fn store(model: &$model) -> Self {
                Self { $($field: <$kind as $crate::formats::convert::Stored>::store(&model.$field),)* }
            }

            fn load(self) -> $model {
                $model { $($field: $crate::formats::convert::Stored::load(self.$field),)* }
            }
        }
        stored!($($rest)*);
    };
    (
        $(#[$outer:meta])*
        $vis:vis enum $name:ident for $model:ident {
            $($(#[$inner:meta])* $variant:ident $(($($field:ident: $kind:ty),*))?,)*
        }
        $($rest:tt)*
    ) => {
        #[derive(serde::Serialize, serde::Deserialize)]
        #[serde(rename_all = "kebab-case")]
        $(#[$outer])*
        $vis enum $name { $($(#[$inner])* $variant $(($($kind),*))?,)* }

        impl $crate::formats::convert::Stored for $name {
            type Model = $model;

            fn store(model: &$model) -> Self {
                match model {
                    $($model::$variant $(($($field),*))? =>
                        Self::$variant $(($(<$kind as $crate::formats::convert::Stored>::store($field)),*))?,)*
                }
            }

            fn load(self) -> $model {
                match self {
                    $(Self::$variant $(($($field),*))? =>
                        $model::$variant $(($($crate::formats::convert::Stored::load($field)),*))?,)*
                }
            }
        }
        stored!($($rest)*);
    };
}

/// These are a text or a number in every format. A `Reason` is only in files that live for one run, or in a cache.
macro_rules! stored_as_is {
    ($($kind:ty),*) => {$(
        impl Stored for $kind {
            type Model = Self;

            fn store(model: &Self) -> Self {
                model.clone()
            }

            fn load(self) -> Self {
                self
            }
        }
    )*};
}

stored_as_is!(
    bool, char, u64, usize, String, Json, Digest, Moment, ShortHash, Reason
);
stored_as_is!(
    ReservationId,
    CommitId,
    HeldId,
    Lineage,
    PullNumber,
    CommitNumber,
    UnitId
);
stored_as_is!(
    BTreeSet<CommitNumber>,
    BTreeSet<Digest>,
    BTreeSet<UnitId>,
    BTreeSet<ReservationId>
);
stored_as_is!(
    BTreeSet<String>,
    BTreeSet<Vec<String>>,
    BTreeSet<CommitId>,
    BTreeSet<PullNumber>,
    Arc<BTreeSet<String>>
);

impl<T: Stored> Stored for Option<T> {
    type Model = Option<T::Model>;

    fn store(model: &Self::Model) -> Self {
        model.as_ref().map(T::store)
    }

    fn load(self) -> Self::Model {
        self.map(T::load)
    }
}

impl<T: Stored> Stored for Vec<T> {
    type Model = Vec<T::Model>;

    fn store(model: &Self::Model) -> Self {
        model.iter().map(T::store).collect()
    }

    fn load(self) -> Self::Model {
        self.into_iter().map(T::load).collect()
    }
}

impl<K: Clone + Ord, T: Stored> Stored for BTreeMap<K, T> {
    type Model = BTreeMap<K, T::Model>;

    fn store(model: &Self::Model) -> Self {
        model
            .iter()
            .map(|(key, value)| (key.clone(), T::store(value)))
            .collect()
    }

    fn load(self) -> Self::Model {
        self.into_iter()
            .map(|(key, value)| (key, value.load()))
            .collect()
    }
}

impl<A: Stored, B: Stored> Stored for (A, B) {
    type Model = (A::Model, B::Model);

    fn store((first, second): &Self::Model) -> Self {
        (A::store(first), B::store(second))
    }

    fn load(self) -> Self::Model {
        (self.0.load(), self.1.load())
    }
}

pub fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

pub fn version_of(bytes: &[u8]) -> Result<u32> {
    #[derive(Deserialize)]
    struct Versioned {
        version: u32,
    }
    Ok(serde_json::from_slice::<Versioned>(bytes)
        .context("it is corrupt")?
        .version)
}

/// Looks at `version` first, so that a newer format is not taken for damage.
pub fn read_versioned<T: DeserializeOwned>(bytes: &[u8], known: u32) -> Result<T> {
    let version = version_of(bytes)?;
    ensure!(
        version == known,
        "it has format {version}, and this fleetrun reads format {known}"
    );
    serde_json::from_slice(bytes).context("it is corrupt")
}
