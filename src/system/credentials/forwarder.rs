//! Gives out ID tokens on loopback, all for one audience.
//!
//! The azurerm backend of OpenTofu 1.11 asks for the public cloud's audience, whatever the address that it was given
//! says. A token in a file would expire during an apply.

use std::sync::Arc;

use anyhow::{Context, Result};
use axum::{
    Json, Router,
    http::{HeaderMap, StatusCode, header::AUTHORIZATION},
};
use secrecy::ExposeSecret;
use serde_json::json;
use tokio::net::TcpListener;

use super::issuer::Issuer;

/// Returns its address. It takes the same bearer token as the issuer, and ends with this process.
pub async fn start(issuer: Arc<Issuer>, audience: &'static str) -> Result<String> {
    let listener = TcpListener::bind("127.0.0.1:0")
        .await
        .context("cannot listen on loopback")?;
    let address = format!("http://{}/", listener.local_addr()?);
    let answer = move |headers: HeaderMap| async move {
        let bearer = headers
            .get(AUTHORIZATION)
            .and_then(|value| value.to_str().ok()?.split(' ').nth(1));
        if bearer != Some(issuer.bearer.expose_secret()) {
            return Err((StatusCode::UNAUTHORIZED, String::new()));
        }
        match issuer.token(audience).await {
            Ok(token) => Ok(Json(json!({"value": token.text.expose_secret()}))),
            Err(error) => Err((StatusCode::FORBIDDEN, format!("{error:#}"))),
        }
    };
    tokio::spawn(axum::serve(listener, Router::new().fallback(answer)).into_future());
    Ok(address)
}
