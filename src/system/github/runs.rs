//! Other runs of the repository's workflows.

use serde_json::Value as Json;

use super::api::Api;

/// False if GitHub cannot say.
pub async fn is_under_way(api: &Api, run: u64) -> bool {
    let found = api.get::<Json>(&format!("/repos/{}/actions/runs/{run}", api.repository)).await;
    found.is_ok_and(|run| run["status"].as_str().is_some_and(|status| status != "completed"))
}
