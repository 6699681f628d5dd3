//! Enough of Secrets Manager for `make test` to need nothing but Rust. `make interop` also runs
//! the same code against ministack's.

use std::collections::BTreeMap;

use serde_json::{Value, json};

const CURRENT: &str = "AWSCURRENT";
const MISSING: &str = "ResourceNotFoundException";
const DELETED: &str = "InvalidRequestException";

#[derive(Default)]
pub(crate) struct Vault(BTreeMap<String, Secret>);

#[derive(Default)]
struct Secret {
    versions: BTreeMap<String, String>,
    /// The version that each label is on.
    stages: BTreeMap<String, String>,
    deleted: bool,
}

fn text<'a>(request: &'a Value, field: &str) -> &'a str {
    request[field].as_str().unwrap_or_default()
}

impl Vault {
    pub(crate) fn call(&mut self, operation: &str, request: &Value) -> (u16, String) {
        match self.answer(operation, request) {
            Ok(answer) => (200, answer.to_string()),
            Err(kind) => (400, json!({ "__type": kind, "Message": kind }).to_string()),
        }
    }

    fn answer(&mut self, operation: &str, request: &Value) -> Result<Value, &'static str> {
        match operation {
            "GetRandomPassword" => return Ok(json!({ "RandomPassword": uuid::Uuid::new_v4() })),
            "BatchGetSecretValue" => return self.batch(request),
            "CreateSecret" if self.0.contains_key(text(request, "Name")) => {
                return Err("ResourceExistsException");
            }
            "CreateSecret" => {
                return self.0.entry(text(request, "Name").to_owned()).or_default().put(request);
            }
            _ => {}
        }
        let name = text(request, "SecretId");
        let secret = self.0.get_mut(name).ok_or(MISSING)?;
        match operation {
            "RestoreSecret" => secret.deleted = false,
            "DescribeSecret" => {
                let mut stages: BTreeMap<_, Vec<_>> = BTreeMap::new();
                secret
                    .stages
                    .iter()
                    .for_each(|(stage, version)| stages.entry(version).or_default().push(stage));
                return Ok(json!({ "Name": name, "VersionIdsToStages": stages }));
            }
            _ if secret.deleted => return Err(DELETED),
            "DeleteSecret" => secret.deleted = true,
            "DeleteResourcePolicy" => {}
            "PutSecretValue" => return secret.put(request),
            // Stands for a secret under a key that the caller may not use.
            "GetSecretValue" if secret.versions.values().any(|value| value == "undecryptable") => {
                return Err("DecryptionFailure");
            }
            "GetSecretValue" => {
                let stage = request["VersionStage"].as_str().unwrap_or(CURRENT);
                let version = request["VersionId"]
                    .as_str()
                    .or(secret.stages.get(stage).map(String::as_str))
                    .ok_or(MISSING)?;
                return Ok(
                    json!({ "Name": name, "VersionId": version, "SecretString": secret.versions.get(version).ok_or(MISSING)? }),
                );
            }
            "UpdateSecretVersionStage" => {
                let stage = text(request, "VersionStage");
                if secret
                    .stages
                    .get(stage)
                    .is_some_and(|version| version != text(request, "RemoveFromVersionId"))
                {
                    return Err("InvalidParameterException");
                }
                match request["MoveToVersionId"].as_str() {
                    Some(version) => secret.stages.insert(stage.to_owned(), version.to_owned()),
                    None => secret.stages.remove(stage),
                };
            }
            _ => return Err("UnknownOperationException"),
        }
        Ok(json!({ "Name": name }))
    }

    fn batch(&mut self, request: &Value) -> Result<Value, &'static str> {
        let ids = request["SecretIdList"].as_array().filter(|ids| (1..=20).contains(&ids.len()));
        let (mut values, mut errors) = (Vec::new(), Vec::new());
        for id in ids.ok_or("InvalidParameterException")? {
            match self.answer("GetSecretValue", &json!({ "SecretId": id })) {
                Ok(value) => values.push(value),
                Err(kind) => errors.push(json!({ "SecretId": id, "ErrorCode": kind })),
            }
        }
        Ok(json!({ "SecretValues": values, "Errors": errors }))
    }
}

impl Secret {
    fn put(&mut self, request: &Value) -> Result<Value, &'static str> {
        let (version, value) = (text(request, "ClientRequestToken"), text(request, "SecretString"));
        if self.versions.entry(version.to_owned()).or_insert(value.to_owned()) != value {
            return Err("ResourceExistsException");
        }
        self.stages.insert(
            request["VersionStages"][0].as_str().unwrap_or(CURRENT).to_owned(),
            version.to_owned(),
        );
        Ok(json!({ "VersionId": version }))
    }
}
