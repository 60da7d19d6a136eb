//! Sends the library's messages to standard error, for the command and the Python package.

use tracing::level_filters::LevelFilter;

/// `WARPSMITH_LOG` sets the level. A subscriber that is installed already stays.
pub fn to_stderr() {
    let named = std::env::var("WARPSMITH_LOG").ok().filter(|name| !name.is_empty());
    let level = named.as_deref().map_or(Ok(LevelFilter::WARN), str::parse);
    let _ = tracing_subscriber::fmt()
        .with_max_level(*level.as_ref().unwrap_or(&LevelFilter::WARN))
        .with_writer(std::io::stderr)
        .without_time()
        .try_init();
    if level.is_err() {
        tracing::warn!("WARPSMITH_LOG must be off, error, warn, info or debug; using warn");
    }
}
