//! Stories with real providers, against the servers that scripts/test-real starts.

mod aws;
mod backends;
mod kubernetes;

use std::{fs, path::PathBuf};

use serde_json::Value as Json;

use crate::support::{Repo, fixture};

/// Goes into a stage's or stack's entry, for `record_plan`.
const KEEPS_PLAN: &str = "hooks: {after_plan: 'cp $FLEETRUN_PLAN_JSON $FLEET_STATE/plan.json'}";

fn connected(mut repo: Repo) -> Repo {
    let servers = PathBuf::from(std::env::var("REAL_SERVERS").expect("run scripts/test-real"));
    // The providers hold far more than the tool alone does.
    repo.env.remove("GOGC");
    repo.set("TF_CLI_CONFIG_FILE", servers.join("cli.tfrc").display());
    repo.set("KUBECONFIG", servers.join("kubeconfig").display());
    for (name, value) in [
        ("AWS_ENDPOINT_URL", "http://127.0.0.1:5000"),
        ("AWS_REGION", "us-east-1"),
        ("AWS_ACCESS_KEY_ID", "made-up"),
        ("AWS_SECRET_ACCESS_KEY", "made-up-secret-key"),
        ("AWS_EC2_METADATA_DISABLED", "true"),
    ] {
        repo.set(name, value);
    }
    repo
}

/// Keeps the changes of the last plan as a fixture, if scripts/test-real was asked to.
fn record_plan(repo: &Repo, name: &str) {
    let mut plan: Json = serde_json::from_str(&repo.read("../state/plan.json")).unwrap();
    let kept = [
        "format_version",
        "resource_changes",
        "resource_drift",
        "relevant_attributes",
    ];
    plan.as_object_mut()
        .unwrap()
        .retain(|key, _| kept.contains(&key.as_str()));
    for key in ["resource_changes", "resource_drift"] {
        for entry in plan
            .get_mut(key)
            .and_then(Json::as_array_mut)
            .into_iter()
            .flatten()
        {
            entry.as_object_mut().unwrap().remove("provider_name");
        }
    }
    if std::env::var_os("RECORD_PLANS").is_some() {
        fs::create_dir_all(fixture("plans")).unwrap();
        fs::write(fixture(&format!("plans/{name}.json")), format!("{plan}\n")).unwrap();
    }
}
