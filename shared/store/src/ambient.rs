use std::time::{SystemTime, UNIX_EPOCH};

use domain::Time;

/// The clock and the dice.
pub trait Ambient: Send + Sync {
    fn now(&self) -> Time;
    /// At least 122 bits that no one can guess.
    fn random(&self) -> u128;
}

pub struct System;

impl Ambient for System {
    fn now(&self) -> Time {
        Time(0) + SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default()
    }

    fn random(&self) -> u128 {
        uuid::Uuid::new_v4().as_u128()
    }
}
