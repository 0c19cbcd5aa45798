//! Embeds the pipeline: brings the registered caches up to date, lists them, and stops.
//!
//! `cargo run --example embed -- postgres://user@host/database redis://127.0.0.1:6379`

use std::time::Duration;

use walcache::{Pipeline, Settings};

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [database_url, redis_url] = &arguments[..] else { return Err("usage: embed DATABASE_URL REDIS_URL".into()) };
    let mut settings = Settings::new(database_url);
    settings.redis_url = redis_url.clone();

    let pipeline = Pipeline::start(&settings)?;
    // A service would call this after each write that it must be able to read back from Redis.
    pipeline.wait(Duration::from_secs(60)).await?;
    for cache in pipeline.status().caches {
        println!("{}: {}, {} rows", cache.name, cache.state.name(), cache.rows);
    }

    pipeline.stop();
    Ok(pipeline.finished().await?)
}
