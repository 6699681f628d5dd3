//! The public keys of each tenant's issuers, as last fetched.

use domain::issuer_keys::{IssuerKeys, Published, TRUSTED_FOR};
use domain::{Tenant, Time, WriteId};
use serde::{Deserialize, Serialize};
use url::Url;

use super::{Items, keys, record};
use crate::ServiceError;
use crate::ports::table::{Item, Write};

/// Only a worker writes these.
pub struct Issuers(pub(super) Items);

#[derive(Serialize, Deserialize)]
#[serde(remote = "IssuerKeys")]
struct KeysRecord {
    published: Published,
    #[serde(with = "record")]
    began: Time,
    #[serde(with = "record")]
    ended: Time,
    #[serde(with = "record")]
    fetched: Time,
    problem: Option<String>,
}

#[derive(Serialize, Deserialize)]
struct Body(#[serde(with = "KeysRecord")] IssuerKeys);

impl Issuers {
    /// With the write that stored them. Keys that were never fetched read as none.
    pub async fn read(
        &self,
        tenant: &Tenant,
        issuer: &Url,
    ) -> Result<(IssuerKeys, Option<WriteId>), ServiceError> {
        match self.0.table.get(&keys::issuer_keys(tenant, issuer)).await? {
            Some(item) => Ok((item.parse::<Body>()?.0, Some(item.write))),
            None => Ok(Default::default()),
        }
    }

    /// Stores them, and returns that write, unless they have been written since they were `read`.
    pub(crate) async fn put(
        &self,
        (tenant, issuer): (&Tenant, &Url),
        copy: &IssuerKeys,
        read: Option<WriteId>,
    ) -> Result<Option<WriteId>, ServiceError> {
        let (write, expires) = (self.0.write_id(), Some(copy.began + 2 * TRUSTED_FOR));
        let item =
            Item::new(keys::issuer_keys(tenant, issuer), write, &Body(copy.clone()), expires);
        match self.0.table.write(vec![Write::put(item, read.into())]).await {
            Err(ServiceError::Conflict) => Ok(None),
            outcome => outcome.map(|()| Some(write)),
        }
    }
}
