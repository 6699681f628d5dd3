//! An issuer's keys as they were last fetched, and when to fetch them again.
//!
//! All instances share one stored copy. So a new instance has keys during an outage, and no number
//! of instances or wrong tokens asks an issuer more often than [`FETCH_GAP`].

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::Time;
use crate::identity::TokenRefusal;

/// The least time between two fetches, and so the longest that a new key can be refused.
pub const FETCH_GAP: Duration = Duration::from_secs(20);
/// How long a fetch may take.
pub const FETCH_TIMEOUT: Duration = Duration::from_secs(8);
/// How long keys serve while their issuer is down.
pub const TRUSTED_FOR: Duration = Duration::from_hours(6);
/// Keys this old are fetched again, while they go on serving.
const REFRESH_AFTER: Duration = Duration::from_mins(5);
/// After this long with no fetch, a call waits for one, since its key may have been withdrawn.
const WAIT_AFTER: Duration = Duration::from_mins(10);

/// The fields of a JWK that checking a signature needs.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PublicKey {
    pub kid: Option<String>,
    pub alg: Option<String>,
    #[serde(flatten)]
    pub material: KeyMaterial,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "kty")]
pub enum KeyMaterial {
    #[serde(rename = "RSA")]
    Rsa { n: String, e: String },
    #[serde(rename = "EC")]
    EllipticCurve { crv: String, x: String, y: String },
}

/// What an issuer publishes.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Published {
    /// Its `iss`, exactly.
    pub issuer: String,
    pub keys: Vec<PublicKey>,
}

/// The stored copy.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct IssuerKeys {
    pub published: Published,
    /// When the last fetch began, when the last one ended, and when the last good one did.
    pub began: Time,
    pub ended: Time,
    pub fetched: Time,
    /// Why the last fetch failed, for the operator.
    pub problem: Option<String>,
}

/// What must happen before a token is judged.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum KeyNeed {
    Nothing,
    /// Have the keys fetched, and judge by these meanwhile.
    Refresh,
    /// Wait for a fetch.
    Fetch,
}

impl IssuerKeys {
    /// Whether a fetch may begin.
    pub fn is_due(&self, now: Time) -> bool {
        now >= self.began + FETCH_GAP
    }

    /// For a token that this copy gave `outcome`.
    pub fn need<T>(&self, outcome: &Result<T, TokenRefusal>, now: Time) -> KeyNeed {
        // However old this copy is, the store may have that fetch's result by now.
        let is_under_way = self.began > self.ended;
        let is_usable = outcome.is_ok() && self.is_trusted(now) && now < self.ended + WAIT_AFTER;
        let is_due = self.is_due(now);
        match outcome {
            _ if is_usable && is_due && now >= self.fetched + REFRESH_AFTER => KeyNeed::Refresh,
            _ if is_usable => KeyNeed::Nothing,
            Ok(_) | Err(TokenRefusal::UnknownKey | TokenRefusal::Signature)
                if is_due || is_under_way =>
            {
                KeyNeed::Fetch
            }
            _ => KeyNeed::Nothing,
        }
    }

    /// `outcome`, unless this copy is too old to stand behind it.
    pub fn verdict<T>(
        &self,
        outcome: Result<T, TokenRefusal>,
        now: Time,
    ) -> Result<T, TokenRefusal> {
        let is_current = self.fetched >= self.began && !self.is_due(now);
        match outcome {
            Ok(_) if !self.is_trusted(now) => Err(TokenRefusal::IssuerUnreachable),
            Err(TokenRefusal::UnknownKey) if !is_current => Err(TokenRefusal::IssuerUnreachable),
            outcome => outcome,
        }
    }

    /// Takes the result of the fetch that is under way. A failure keeps the keys.
    pub fn end_fetch(&mut self, result: Result<Published, String>, now: Time) {
        self.ended = now.max(self.began);
        match result {
            Ok(published) => {
                (self.published, self.fetched, self.problem) = (published, self.ended, None)
            }
            Err(problem) => self.problem = Some(problem),
        }
    }

    fn is_trusted(&self, now: Time) -> bool {
        now < self.fetched + TRUSTED_FOR
    }
}

#[cfg(test)]
mod tests {
    use super::KeyNeed::{Fetch, Nothing, Refresh};
    use super::TokenRefusal::{Expired, IssuerUnreachable, Signature, UnknownKey};
    use super::*;
    use crate::fixtures::at;

    #[test]
    fn keys_serve_are_fetched_again_and_outlast_an_outage_for_six_hours() {
        const END: u64 = 6 * 3600;
        let (good, down) = (Ok(()), Err(IssuerUnreachable));
        // Seconds after the good fetch: when another began, whether it has failed, and now.
        for (outcome, later, now, need, verdict) in [
            (good, None, 299, Nothing, good),
            (good, None, 300, Refresh, good),
            (good, Some((300, false)), 301, Nothing, good),
            (good, None, 600, Fetch, good),
            (good, Some((600, false)), 601, Fetch, good),
            (good, Some((600, true)), 601, Nothing, good),
            (good, Some((600, true)), 620, Refresh, good),
            (good, Some((END - 2, true)), END - 1, Nothing, good),
            (good, Some((END - 2, true)), END, Nothing, down),
            (good, Some((END - 2, true)), END + 18, Fetch, down),
            (Err(UnknownKey), None, 19, Nothing, Err(UnknownKey)),
            (Err(UnknownKey), None, 20, Fetch, down),
            (Err(UnknownKey), Some((20, false)), 39, Fetch, down),
            (Err(UnknownKey), Some((20, true)), 39, Nothing, down),
            (Err(Signature), None, 20, Fetch, Err(Signature)),
            (Err(Expired), None, END, Nothing, Err(Expired)),
        ] {
            let mut keys = IssuerKeys { began: at(0), ..IssuerKeys::default() };
            keys.end_fetch(Ok(Published::default()), at(0));
            if let Some((began, has_failed)) = later {
                keys.began = at(began);
                if has_failed {
                    keys.end_fetch(Err("down".to_owned()), at(began));
                }
            }
            let found = (keys.need(&outcome, at(now)), keys.verdict(outcome, at(now)));
            assert_eq!(found, (need, verdict), "{outcome:?}, {later:?}, {now}");
        }
    }
}
