//! Encryption of every secret and every item's body.
//!
//! Bodies are included because they hold webhooks' tokens and backends' URLs. They are encrypted
//! with data keys, and only those with the operator's secret key, so changing it rewrites a few rows.

use std::collections::BTreeMap;
use std::str::FromStr;
use std::sync::{Arc, PoisonError, RwLock};

use aws_lc_rs::aead::{AES_256_GCM_SIV, Aad, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use engine::ServiceError;
use tokio_postgres::types::Type;
use tokio_postgres::{GenericClient, Row};

use crate::pool::{column, failed};
use crate::{OpenError, Postgres, schema};

pub const KEY_VARIABLE: &str = "A2A_GATEWAY_SECRET_KEY";
const READ_KEYS: &str = "SELECT id, encrypted FROM a2a_gateway.data_keys";

/// GCM-SIV, since a busy gateway would pass GCM's limit on random nonces within weeks.
pub(crate) struct Key {
    bytes: [u8; 32],
    cipher: LessSafeKey,
}

fn random<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    aws_lc_rs::rand::fill(&mut bytes).expect("the system has random numbers");
    bytes
}

impl Key {
    fn new(bytes: [u8; 32]) -> Self {
        let key = UnboundKey::new(&AES_256_GCM_SIV, &bytes).expect("it has the right length");
        Self { bytes, cipher: LessSafeKey::new(key) }
    }

    /// The ciphertext, its tag and its nonce. It opens only for the same `place`.
    fn encrypt(&self, place: &str, mut data: Vec<u8>) -> Vec<u8> {
        let nonce = random();
        let sealed = self.cipher.seal_in_place_append_tag(
            Nonce::assume_unique_for_key(nonce),
            Aad::from(place),
            &mut data,
        );
        sealed.expect("it is far below 64 GiB");
        data.extend(nonce);
        data
    }

    fn decrypt(&self, place: &str, encrypted: &[u8]) -> Option<Vec<u8>> {
        let (data, nonce) = encrypted.split_last_chunk::<NONCE_LEN>()?;
        let (nonce, mut data) = (Nonce::assume_unique_for_key(*nonce), data.to_vec());
        let length = self.cipher.open_in_place(nonce, Aad::from(place), &mut data).ok()?.len();
        data.truncate(length);
        Some(data)
    }
}

/// The operator's keys. Any of them may open the database, and the first is for what is new.
pub struct SecretKeys(Vec<Key>);

impl FromStr for SecretKeys {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let key = |text: &str| Some(Key::new(hex::decode(text.trim()).ok()?.try_into().ok()?));
        let keys = text.split(',').map(key).collect::<Option<_>>();
        keys.map(Self).ok_or("expected 64 hexadecimal digits, as from `openssl rand -hex 32`")
    }
}

impl SecretKeys {
    /// For each key, a name that does not give it away.
    pub fn fingerprints(&self) -> Vec<String> {
        self.0.iter().map(|key| domain::digest(hex::encode(key.bytes))[..16].to_owned()).collect()
    }
}

pub(crate) struct DataKeys {
    secret: SecretKeys,
    by_id: RwLock<Arc<BTreeMap<i32, Key>>>,
}

fn place_of_key(id: i32) -> String {
    format!("data key {id}")
}

impl DataKeys {
    pub(crate) fn new(secret: SecretKeys) -> Self {
        Self { secret, by_id: RwLock::default() }
    }

    fn current(&self) -> Arc<BTreeMap<i32, Key>> {
        self.by_id.read().unwrap_or_else(PoisonError::into_inner).clone()
    }

    fn of_rows(&self, rows: &[Row]) -> Result<BTreeMap<i32, Key>, OpenError> {
        let key = |row| {
            let (id, encrypted) = (column(row, 0)?, column(row, 1)?);
            let bytes =
                self.secret.0.iter().find_map(|it| it.decrypt(&place_of_key(id), encrypted));
            Ok((id, Key::new(bytes.and_then(|it| it.try_into().ok()).ok_or(OpenError::WrongKey)?)))
        };
        rows.iter().map(key).collect()
    }

    pub(crate) async fn read(
        &self,
        client: &impl GenericClient,
    ) -> Result<BTreeMap<i32, Key>, OpenError> {
        self.of_rows(&client.query_typed(READ_KEYS, &[]).await.map_err(failed)?)
    }

    /// Adds a data key, and encrypts them all with the first secret key. The caller has the lock.
    pub(crate) async fn add(&self, client: &impl GenericClient) -> Result<(), OpenError> {
        let mut keys = self.read(client).await?;
        keys.insert(keys.keys().last().map_or(1, |id| id + 1), Key::new(random()));
        for (id, key) in keys {
            let encrypted = self.secret.0[0].encrypt(&place_of_key(id), key.bytes.to_vec());
            let put = "INSERT INTO a2a_gateway.data_keys VALUES ($1, $2) ON CONFLICT (id) DO UPDATE SET encrypted = $2";
            client
                .query_typed(put, &[(&id, Type::INT4), (&encrypted, Type::BYTEA)])
                .await
                .map_err(failed)?;
        }
        Ok(())
    }
}

impl Postgres {
    /// Reads the data keys again, so that what is written from now on has the newest.
    pub async fn load_keys(&self) -> Result<(), OpenError> {
        let keys = self.keys.of_rows(&self.pool.query(READ_KEYS, &[]).await?)?;
        *self.keys.by_id.write().unwrap_or_else(PoisonError::into_inner) = keys.into();
        Ok(())
    }

    /// Makes the first secret key the only one that opens the database. Whoever had an earlier one
    /// and a backup has the old data keys too, so a new one takes over. False if it already was.
    pub async fn change_key(&self) -> Result<bool, OpenError> {
        let mut connection = self.pool.connection().await?;
        let transaction = schema::lock(&mut connection).await?;
        let first = SecretKeys(vec![Key::new(self.keys.secret.0[0].bytes)]);
        if DataKeys::new(first).read(&*transaction).await.is_ok() {
            return Ok(false);
        }
        self.keys.add(&*transaction).await?;
        transaction.commit().await.map_err(failed)?;
        Ok(true)
    }

    /// See [`SecretKeys::fingerprints`].
    pub fn key_fingerprints(&self) -> Vec<String> {
        self.keys.secret.fingerprints()
    }

    /// The result ends with the id of its data key.
    pub(crate) fn encrypt(&self, place: &str, text: String) -> Result<Vec<u8>, ServiceError> {
        let keys = self.keys.current();
        let (id, key) = keys
            .last_key_value()
            .ok_or_else(|| ServiceError::unreadable("there is no data key"))?;
        let mut encrypted = key.encrypt(place, text.into_bytes());
        encrypted.extend(id.to_be_bytes());
        Ok(encrypted)
    }

    pub(crate) async fn decrypt(
        &self,
        place: &str,
        encrypted: &[u8],
    ) -> Result<String, ServiceError> {
        let damaged = || ServiceError::unreadable("it was changed outside the gateway");
        let (encrypted, id) = encrypted.split_last_chunk().ok_or_else(damaged)?;
        let id = i32::from_be_bytes(*id);
        if !self.keys.current().contains_key(&id) {
            self.load_keys()
                .await
                .map_err(|error| ServiceError::transient("a newer data key", error))?;
        }
        let data = self.keys.current().get(&id).and_then(|key| key.decrypt(place, encrypted));
        data.and_then(|data| String::from_utf8(data).ok()).ok_or_else(damaged)
    }
}

#[test]
fn what_is_encrypted_opens_only_unchanged_with_its_key_and_in_its_place() {
    let (key, other) = (Key::new([1; 32]), Key::new([2; 32]));
    let mut encrypted = key.encrypt("here", b"token".to_vec());
    assert_ne!(encrypted, key.encrypt("here", b"token".to_vec()));
    assert_eq!(key.decrypt("here", &encrypted).unwrap(), b"token");
    assert_eq!((key.decrypt("there", &encrypted), other.decrypt("here", &encrypted)), (None, None));
    encrypted[0] ^= 1;
    assert_eq!(key.decrypt("here", &encrypted), None);
}
