//! GitHub's OIDC issuer, Entra's token endpoint and a key vault.

use std::{
    collections::BTreeMap,
    net::SocketAddr,
    path::{Path, PathBuf},
    process::Command,
    sync::{Arc, LazyLock},
};

use axum::response::Response;
use jsonwebtoken::{Algorithm, DecodingKey, EncodingKey, Header, Validation, errors::ErrorKind};
use serde_json::{Value as Json, json};
use tokio::net::{TcpListener, TcpStream};
use tokio_rustls::{
    TlsAcceptor,
    rustls::{
        ServerConfig,
        pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    },
    server::TlsStream,
};

use super::{Request, refuse, reply};

pub const REQUEST_TOKEN: &str = "canary-request-token";
const ISSUER: &str = "https://token.actions.githubusercontent.com";
const SUBJECT: &str = "repo:acme/fleet:environment:prod";
const SIGNING_KEY: &[u8] = b"known to the issuer and to Entra";

/// Holds `ca.pem`, the server's certificate, and the GitHub App's `app.pem` and `app.pub`.
pub fn keys() -> &'static Path {
    static FOLDER: LazyLock<PathBuf> = LazyLock::new(|| {
        let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR"))
            .unwrap()
            .keep();
        let new = "req -x509 -newkey rsa:2048 -nodes -days 2";
        for line in [
            format!("{new} -subj /CN=authority -keyout ca.key -out ca.pem"),
            format!(
                "{new} -subj /CN=server -keyout server.key -out server.pem -CA ca.pem -CAkey ca.key -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE"
            ),
            "genrsa -traditional -out app.pem 2048".into(),
            "rsa -in app.pem -pubout -out app.pub".into(),
        ] {
            let made = Command::new(crate::support::tool("openssl"))
                .args(line.split(' '))
                .current_dir(&folder)
                .output()
                .unwrap();
            assert!(made.status.success(), "{made:?}");
        }
        folder
    });
    &FOLDER
}

pub struct Tls(pub TcpListener);

impl axum::serve::Listener for Tls {
    type Io = TlsStream<TcpStream>;
    type Addr = SocketAddr;

    async fn accept(&mut self) -> (Self::Io, SocketAddr) {
        loop {
            let (stream, address) = self.0.accept().await.unwrap();
            let chain = vec![CertificateDer::from_pem_file(keys().join("server.pem")).unwrap()];
            let key = PrivateKeyDer::from_pem_file(keys().join("server.key")).unwrap();
            let config = ServerConfig::builder_with_provider(Arc::new(
                tokio_rustls::rustls::crypto::aws_lc_rs::default_provider(),
            ))
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_no_client_auth()
            .with_single_cert(chain, key)
            .unwrap();
            if let Ok(stream) = TlsAcceptor::from(Arc::new(config)).accept(stream).await {
                return (stream, address);
            }
        }
    }

    fn local_addr(&self) -> std::io::Result<SocketAddr> {
        self.0.local_addr()
    }
}

pub struct Identity {
    /// How many seconds each of the next ID tokens lives. The last goes on for ever.
    pub lives: Vec<i64>,
    pub access_life: u64,
    /// The federated credentials: a client's id, a subject and an audience.
    pub trusted: Vec<[&'static str; 3]>,
    /// The audience of each ID token.
    pub issued: Vec<String>,
    /// The client and scope of each access token.
    pub granted: Vec<String>,
}

impl Default for Identity {
    fn default() -> Self {
        let trusted = vec![["client", SUBJECT, "api://AzureADTokenExchange"]];
        Self {
            lives: vec![300],
            access_life: 3600,
            trusted,
            issued: Vec::new(),
            granted: Vec::new(),
        }
    }
}

impl Identity {
    pub(super) fn serve(&mut self, parts: &[&str], request: &Request) -> Response {
        match parts {
            ["oidc"]
                if request.bearer == REQUEST_TOKEN && request.query.contains_key("api-version") =>
            {
                let life = if self.lives.len() > 1 {
                    self.lives.remove(0)
                } else {
                    self.lives[0]
                };
                let audience = &request.query["audience"];
                let expiry = jsonwebtoken::get_current_timestamp() as i64 + life;
                self.issued.push(audience.clone());
                let claims = json!({"iss": ISSUER, "sub": SUBJECT, "aud": audience, "exp": expiry, "jti": self.issued.len()});
                let token = jsonwebtoken::encode(
                    &Header::default(),
                    &claims,
                    &EncodingKey::from_secret(SIGNING_KEY),
                );
                reply(200, json!({"value": token.unwrap()}))
            }
            ["tenant", "oauth2", "v2.0", "token"] => {
                self.exchange(&form_urlencoded::parse(&request.body).into_owned().collect())
            }
            ["secrets", "app-key"]
                if request.query.contains_key("api-version")
                    && self.is_for_the_vault(&request.bearer) =>
            {
                reply(200, json!({"value": app_key()}))
            }
            _ => refuse(401, "Unauthorized"),
        }
    }

    fn is_for_the_vault(&self, token: &str) -> bool {
        let number: Option<usize> = token
            .strip_prefix("canary-access-")
            .and_then(|number| number.parse().ok());
        number.is_some_and(|number| {
            self.granted[number - 1].ends_with(" https://vault.azure.net/.default")
        })
    }

    fn exchange(&mut self, form: &BTreeMap<String, String>) -> Response {
        let refusal = |status, code: u32, text: &str| {
            reply(
                status,
                json!({"error": "invalid_client", "error_description": format!("AADSTS{code}: {text}"), "error_codes": [code]}),
            )
        };
        if form["grant_type"] != "client_credentials"
            || form["client_assertion_type"]
                != "urn:ietf:params:oauth:client-assertion-type:jwt-bearer"
        {
            return refusal(
                400,
                900144,
                "The request body must contain a client assertion.",
            );
        }
        let mut validation = Validation::new(Algorithm::HS256);
        validation.leeway = 0;
        validation.validate_aud = false;
        let claims: Json = match jsonwebtoken::decode(
            &form["client_assertion"],
            &DecodingKey::from_secret(SIGNING_KEY),
            &validation,
        ) {
            Ok(token) => token.claims,
            Err(error) if *error.kind() == ErrorKind::ExpiredSignature => {
                return refusal(
                    401,
                    700024,
                    "Client assertion is not within its valid time range.",
                );
            }
            Err(_) => return refusal(401, 700027, "Client assertion failed signature validation."),
        };
        if !self.trusted.iter().any(|trusted| {
            json!(trusted) == json!([form["client_id"], claims["sub"], claims["aud"]])
        }) {
            return refusal(
                401,
                700213,
                "No matching federated identity record found for presented assertion subject.",
            );
        }
        self.granted
            .push(format!("{} {}", form["client_id"], form["scope"]));
        let token = format!("canary-access-{}", self.granted.len());
        let life = self.access_life;
        reply(
            200,
            json!({"token_type": "Bearer", "expires_in": life, "ext_expires_in": life, "access_token": token}),
        )
    }
}

pub fn app_key() -> String {
    std::fs::read_to_string(keys().join("app.pem")).unwrap()
}
