//! Entries in an S3 bucket, set up by the usual `AWS_*` variables.

use std::{
    env,
    sync::{Once, OnceLock},
    time::Duration,
};

use object_store::{
    ClientConfigKey, ObjectStoreExt, RetryConfig,
    aws::{AmazonS3, AmazonS3Builder, AmazonS3ConfigKey as Key},
    path::Path,
};
use reqwest::Url;

use super::{
    Reply, Transport,
    network::{CONNECT_TIMEOUT, cause, unanswered, within},
};
use crate::{
    cache::{Entry, Id, Wanted, entry},
    compiler::min_drivers,
};

pub(super) struct Store {
    url: Url,
    prefix: Path,
    bucket: OnceLock<Result<AmazonS3, String>>,
    denied_warning: Once,
}

impl Store {
    pub fn new(url: Url) -> Result<Self, String> {
        let prefix = Path::from_url_path(url.path());
        let prefix = prefix.map_err(|error| format!("has a bad prefix: {}", cause(error)))?;
        Ok(Self { url, prefix, bucket: OnceLock::new(), denied_warning: Once::new() })
    }

    fn bucket(&self) -> Result<&AmazonS3, String> {
        let build = || {
            let mut builder = AmazonS3Builder::from_env()
                .with_bucket_name(self.url.host_str().unwrap_or_default())
                .with_retry(RetryConfig { max_retries: 2, ..RetryConfig::default() });
            if env::var_os("AWS_PROFILE").is_some()
                && builder.get_config_value(&Key::AccessKeyId).is_none()
            {
                tracing::warn!(
                    "AWS_PROFILE is not read; `aws configure export-credentials --format env` gives its keys"
                );
            }
            let mut settings = vec![
                // Connections would outlive their runtime.
                (ClientConfigKey::PoolMaxIdlePerHost, "0".into()),
                (ClientConfigKey::ConnectTimeout, format!("{CONNECT_TIMEOUT:?}")),
            ];
            let endpoint = (builder.get_config_value(&Key::S3Endpoint))
                .or_else(|| builder.get_config_value(&Key::Endpoint));
            if endpoint.is_some_and(|endpoint| endpoint.starts_with("http://")) {
                settings.push((ClientConfigKey::AllowHttp, "true".into()));
                settings.push((ClientConfigKey::NoSystemCertificates, "true".into()));
            }
            for (key, value) in settings {
                builder = builder.with_config(Key::Client(key), value);
            }
            builder.build().map_err(cause)
        };
        self.bucket.get_or_init(build).as_ref().map_err(String::clone)
    }

    /// The name can be worked out by a reader, who therefore needs no right to list.
    fn path(&self, id: &Id, min_driver: u32) -> Path {
        self.prefix.clone().join("v1").join(format!("{id}-{min_driver}.kernel"))
    }

    async fn read(&self, bucket: &AmazonS3, path: &Path) -> object_store::Result<Option<Vec<u8>>> {
        match bucket.get(path).await {
            Ok(object) if object.meta.size > entry::MAX_BYTES as u64 => Ok(None),
            Ok(object) => Ok(Some(object.bytes().await?.into())),
            Err(object_store::Error::NotFound { .. }) => Ok(None),
            Err(error @ object_store::Error::PermissionDenied { .. }) if !blames_keys(&error) => {
                self.denied_warning.call_once(|| {
                    tracing::warn!(
                        "{} answered 403, which counts as a miss: S3 says so of a missing object to those who may not list the bucket",
                        self.url
                    );
                });
                Ok(None)
            }
            Err(error) => Err(error),
        }
    }
}

impl Transport for Store {
    fn get(&self, wanted: &Wanted<'_>, limit: Duration) -> Result<Reply, String> {
        within(limit, async {
            for min_driver in min_drivers(wanted.platform) {
                let path = self.path(wanted.id, min_driver);
                let bytes = match self.read(self.bucket()?, &path).await {
                    Ok(Some(bytes)) => bytes,
                    Ok(None) => continue,
                    Err(error @ object_store::Error::Generic { .. }) => return unanswered(error),
                    Err(error) => return Err(cause(error)),
                };
                // One bad object is no fault of the store, and is replaced after the compile.
                return Ok(match is_entry_of(&bytes, wanted.id) {
                    true => Reply::Entry(bytes),
                    false => Reply::Declined(format!("the object {path} is damaged")),
                });
            }
            Ok(Reply::Absent)
        })
    }

    fn put(&self, entry: &Entry, limit: Duration) -> Result<(), String> {
        let made = &entry.description;
        let path = self.path(&made.id, made.min_driver);
        within(limit, async {
            let stored = self.read(self.bucket()?, &path).await.map_err(cause)?;
            if !stored.is_some_and(|bytes| is_entry_of(&bytes, &made.id)) {
                self.bucket()?.put(&path, entry.encode().into()).await.map_err(cause)?;
            }
            Ok(())
        })
    }
}

/// S3 answers 403 to wrong credentials too, and names that cause in the body.
fn blames_keys(error: &object_store::Error) -> bool {
    let answer = error.to_string();
    ["InvalidAccessKeyId", "SignatureDoesNotMatch", "RequestTimeTooSkewed"]
        .iter()
        .any(|code| answer.contains(code))
}

fn is_entry_of(bytes: &[u8], id: &Id) -> bool {
    Entry::decode(bytes).is_ok_and(|entry| entry.description.id == *id)
}
