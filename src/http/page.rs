//! The status page, and the policy under which a browser runs it.

use std::sync::LazyLock;

use base64::prelude::{BASE64_STANDARD, Engine};
use sha2::{Digest, Sha256};

pub(super) const HTML: &str = include_str!("page.html");

/// Allows the page's own script and style, requests to this server, and nothing else.
pub(super) static POLICY: LazyLock<String> = LazyLock::new(|| {
    let [script, style] = ["script", "style"].map(|tag| {
        let rest = HTML.split(&format!("<{tag}>")).nth(1).unwrap_or_default();
        BASE64_STANDARD.encode(Sha256::digest(rest.split(&format!("</{tag}>")).next().unwrap_or_default()))
    });
    format!(
        "default-src 'none'; script-src 'sha256-{script}'; style-src 'sha256-{style}'; connect-src 'self'; \
         img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
    )
});
