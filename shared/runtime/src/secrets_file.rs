//! [`Secrets`] in a file, for `dev` and `make watch`.

use std::collections::BTreeMap;
use std::fs::{File, OpenOptions};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use async_trait::async_trait;
use engine::ServiceError;
use engine::ports::{SecretWriter, Secrets};

type Values = BTreeMap<String, String>;

/// Secrets in a JSON file that only its owner can read, for local use.
pub struct SecretsFile(pub PathBuf);

impl SecretsFile {
    /// Replaces a file in one step, so that a reader or a crash never sees half of it.
    pub fn write_private(path: &Path, contents: &[u8]) -> io::Result<()> {
        let draft = path.with_extension("draft");
        let mut options = OpenOptions::new();
        #[cfg(unix)]
        std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
        let mut file = options.write(true).create(true).truncate(true).open(&draft)?;
        file.write_all(contents)?;
        file.sync_data()?;
        std::fs::rename(draft, path)
    }

    fn read(&self) -> Result<Values, ServiceError> {
        match std::fs::read(&self.0) {
            Ok(bytes) => Ok(serde_json::from_slice(&bytes)?),
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Values::new()),
            Err(error) => Err(self.failed(error)),
        }
    }

    fn edit(&self, change: impl FnOnce(&mut Values)) -> Result<(), ServiceError> {
        let lock =
            File::create(self.0.with_extension("lock")).map_err(|error| self.failed(error))?;
        lock.lock().map_err(|error| self.failed(error))?;
        let mut values = self.read()?;
        change(&mut values);
        Self::write_private(&self.0, &serde_json::to_vec_pretty(&values)?)
            .map_err(|error| self.failed(error))
    }

    fn failed(&self, error: io::Error) -> ServiceError {
        ServiceError::transient(self.0.display().to_string(), error)
    }
}

#[async_trait]
impl Secrets for SecretsFile {
    async fn get(&self, name: &str) -> Result<Option<String>, ServiceError> {
        Ok(self.read()?.remove(name))
    }

    async fn get_many(
        &self,
        names: &[String],
    ) -> Result<BTreeMap<String, Option<String>>, ServiceError> {
        let mut values = self.read()?;
        Ok(names.iter().map(|name| (name.clone(), values.remove(name))).collect())
    }
}

#[async_trait]
impl SecretWriter for SecretsFile {
    async fn put(&self, name: &str, value: &str) -> Result<(), ServiceError> {
        self.edit(|values| drop(values.insert(name.to_owned(), value.to_owned())))
    }

    async fn delete(&self, name: &str) -> Result<(), ServiceError> {
        self.edit(|values| drop(values.remove(name)))
    }
}
