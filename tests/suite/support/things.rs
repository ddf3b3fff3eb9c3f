//! Code that stands for something real, and a backend that may refuse to store its state.

use std::sync::{Arc, Mutex, MutexGuard};

use axum::{
    body::Bytes,
    extract::State,
    http::{Method, StatusCode, Uri},
};

use super::{Repo, team::ROOT};

pub const LOCAL: &str = "terraform {\n  backend \"local\" {}\n}\n";
/// Its making and its destruction are written to `$FLEET_STATE/events`.
pub const THING: &str = r#"
variable "name" { default = "net" }
variable "size" { default = 1 }
resource "terraform_data" "thing" {
  for_each = toset([var.name])
  input    = var.size
  provisioner "local-exec" { command = "echo made ${each.key} >>$FLEET_STATE/events" }
  provisioner "local-exec" {
    when    = destroy
    command = "echo destroyed ${each.key} >>$FLEET_STATE/events"
  }
}
output "size" { value = var.size }
"#;
pub const STACKS: &str = "version: 1\nstacks:\n  - path: live/{name}\n";
pub const BY_NAME: &str = "    backend: {path: '{{ env.FLEET_STATE }}/{{ stack.name }}.tfstate'}\n";
pub const TERRAGRUNT: &str = "version: 1\ntool: terragrunt\nstacks:\n  - path: live/{name}\n";
pub const CLUSTERS: &str = "version: 1\nclusters: {path: 'clusters/{name}/cluster.yaml'}\nstages:\n  main:\n    root: root\n    \
                            backend: {path: '{{ env.FLEET_STATE }}/{{ cluster.name }}.tfstate'}\n    vars: {name: '{{ label }}'}\n";

/// A Terragrunt backend whose address cannot be told from the code.
pub fn remote_state(key: &str) -> String {
    format!(
        "remote_state {{\n  backend = \"local\"\n  generate = {{ path = \"backend.tf\", if_exists = \"overwrite\" }}\n  config = {{\n    \
         path = \"${{get_env(\"FLEET_STATE\")}}/{key}.tfstate\"\n    workspace_dir = \"${{get_env(\"FLEET_STATE\")}}/{key}\"\n  }}\n}}\n"
    )
}

impl Repo {
    /// A cluster of each name, with one stage of this code.
    pub fn with_clusters(names: &[&str], code: &str) -> Self {
        let repo = Self::of(&[
            ("fleetrun.yaml", CLUSTERS),
            ("root/main.tf", &format!("{LOCAL}{code}")),
        ]);
        for name in names {
            repo.write(
                &format!("clusters/{name}/cluster.yaml"),
                format!("label: {name}\n"),
            );
        }
        repo.commit();
        repo
    }

    /// Clusters of `THING`, each with the state `/NAME.tfstate` and a lock.
    pub fn on_http(backend: &HttpBackend, names: &[&str]) -> Self {
        let repo = Self::with_clusters(names, THING);
        repo.replace("root/main.tf", "backend \"local\"", "backend \"http\"");
        let settings = ["address", "lock_address", "unlock_address"]
            .map(|name| format!("{name}: '{}/{{{{ cluster.name }}}}.tfstate'", backend.url));
        repo.replace(
            "fleetrun.yaml",
            "path: '{{ env.FLEET_STATE }}/{{ cluster.name }}.tfstate'",
            &settings.join(", "),
        );
        repo.commit();
        repo
    }

    /// Clusters of `ROOT`, each named `REGION/NAME`.
    pub fn with_regions(clusters: &[&str], stage: &str, more: &str) -> Self {
        let config = format!(
            "version: 1\nclusters: {{path: 'c/{{region}}/{{name}}/cluster.yaml', defaults: _defaults.yaml}}\n\
         stages:\n  s:\n    root: tf\n    spread: doc\n    backend: {{path: '{{{{ env.FLEET_STATE }}}}/{{{{ cluster.name }}}}.tfstate'}}\n{stage}{more}"
        );
        let repo = Self::of(&[
            ("fleetrun.yaml", &config),
            ("tf/main.tf", ROOT),
            ("c/_defaults.yaml", "size: 1\n"),
        ]);
        for id in clusters {
            repo.write(&format!("c/{id}/cluster.yaml"), "");
        }
        repo.commit();
        repo
    }

    /// The stack `live/a`. `more` goes into its entry.
    pub fn with_stack(code: &str, more: &str) -> Self {
        Self::of(&[
            ("fleetrun.yaml", &format!("{STACKS}{BY_NAME}{more}")),
            ("live/a/main.tf", &format!("{LOCAL}{code}")),
        ])
    }

    /// The Terragrunt unit `live/NAME`, with a `THING` of that name.
    pub fn add_terragrunt_unit(&self, name: &str, config: &str) {
        self.write(&format!("live/{name}/terragrunt.hcl"), config);
        self.write(
            &format!("live/{name}/main.tf"),
            THING.replace("\"net\"", &format!("\"{name}\"")),
        );
    }

    /// What follows `kind` on the lines of `$FLEET_STATE/events`, sorted.
    pub fn events(&self, kind: &str) -> Vec<String> {
        let all = std::fs::read_to_string(self.beside("state/events")).unwrap_or_default();
        let mut found: Vec<_> = all
            .lines()
            .filter_map(|line| Some(line.strip_prefix(kind)?.trim().to_owned()))
            .collect();
        found.sort();
        found
    }

    pub fn output(&self, state: &str, name: &str) -> serde_json::Value {
        let state: serde_json::Value =
            serde_json::from_str(&self.read(&format!("../state/{state}.tfstate"))).unwrap();
        state["outputs"][name]["value"].clone()
    }
}

/// The server side of the `http` backend.
pub struct HttpBackend {
    pub url: String,
    store: Arc<Mutex<Store>>,
    _runtime: tokio::runtime::Runtime,
}

#[derive(Default)]
pub struct Store {
    pub states: std::collections::BTreeMap<String, Bytes>,
    pub refuses_writes: bool,
    pub refused_locks: usize,
    /// What each holder said of itself.
    pub locks: std::collections::BTreeMap<String, Bytes>,
}

impl HttpBackend {
    pub fn start() -> Self {
        async fn answer(
            State(store): State<Arc<Mutex<Store>>>,
            method: Method,
            uri: Uri,
            body: Bytes,
        ) -> (StatusCode, Bytes) {
            let mut store = store.lock().unwrap();
            match method {
                Method::GET => store
                    .states
                    .get(uri.path())
                    .map_or((StatusCode::NOT_FOUND, Bytes::new()), |state| {
                        (StatusCode::OK, state.clone())
                    }),
                Method::POST if store.refuses_writes => (StatusCode::FORBIDDEN, Bytes::new()),
                Method::POST => {
                    store.states.insert(uri.path().to_owned(), body);
                    (StatusCode::OK, Bytes::new())
                }
                _ if method == "LOCK" => {
                    let held = store
                        .locks
                        .entry(uri.path().to_owned())
                        .or_insert(body.clone())
                        .clone();
                    store.refused_locks += usize::from(held != body);
                    if held == body {
                        (StatusCode::OK, Bytes::new())
                    } else {
                        (StatusCode::LOCKED, held)
                    }
                }
                _ if method == "UNLOCK" => {
                    store.locks.remove(uri.path());
                    (StatusCode::OK, Bytes::new())
                }
                _ => (StatusCode::METHOD_NOT_ALLOWED, Bytes::new()),
            }
        }
        let runtime = tokio::runtime::Builder::new_multi_thread()
            .worker_threads(1)
            .enable_all()
            .build()
            .unwrap();
        let listener = runtime
            .block_on(tokio::net::TcpListener::bind("127.0.0.1:0"))
            .unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let store = Arc::<Mutex<Store>>::default();
        runtime.spawn(
            axum::serve(
                listener,
                axum::Router::new()
                    .fallback(answer)
                    .with_state(store.clone()),
            )
            .into_future(),
        );
        Self {
            url,
            store,
            _runtime: runtime,
        }
    }

    /// As an apply that was killed leaves it.
    pub fn lock(&self, path: &str, id: &str) {
        let holder = serde_json::json!({"ID": id, "Operation": "OperationTypeApply", "Who": "runner@job", "Created": "2026-01-05T09:00:00Z"});
        self.store()
            .locks
            .insert(path.to_owned(), holder.to_string().into());
    }

    pub fn store(&self) -> MutexGuard<'_, Store> {
        self.store.lock().unwrap()
    }
}
