//! Where the rollout and each unit stand, for the commands that show it and for the page on the ledger's branch.

use std::{collections::BTreeMap, time::Instant};

use itertools::Itertools;
use tracing::info;

use crate::{
    app::{applied_configs::AppliedConfigs, project::Project},
    model::{key::KeyPath, text::count},
    repo::fleet::Fleet,
    report::{self, glance::RolloutSummary},
    rollout::{
        cluster_values,
        ledger::Ledger,
        overview,
        reconcile::{self, Decisions, ReconcileRequest},
        status::{self, Row},
    },
    system::{
        clock, secrets,
        store::branch::{Branch, BranchStore},
    },
};

/// GitHub stops rendering a page at about half a megabyte.
const MAX_PAGE_ROWS: usize = 1500;
/// How many settings the page shows beside those of `columns`.
const MAX_FURTHER_COLUMNS: usize = 4;

/// How the rollout stands. `ledger` is a copy that is not saved.
pub fn look(head: &Fleet, ledger: &mut Ledger) -> Decisions {
    let now = clock::now();
    ledger.record_all(&reconcile::upkeep(head, ledger, now), now);
    let start = Instant::now();
    let decisions = reconcile::reconcile(head, ledger, ReconcileRequest::of_a_reader(ledger), now);
    let units = count(head.units.len(), "unit");
    info!(
        "reconciled {units} with {} in {:.2?}",
        count(ledger.commits.len(), "commit"),
        start.elapsed()
    );
    decisions
}

/// The ledger on `branch`, which keeps the page there up to date.
pub fn store_on<'a>(project: &'a Project, branch: &'a Branch) -> BranchStore<'a> {
    BranchStore {
        branch,
        page: Box::new(|ledger| page(project, ledger)),
    }
}

/// Columns show what was applied, so a unit that is behind takes them from the commit that it is at.
pub fn rows(
    project: &Project,
    fleet: &Fleet,
    ledger: &Ledger,
    decisions: &Decisions,
    columns: &[KeyPath],
) -> Vec<Row> {
    let newer = if columns.is_empty() {
        Vec::new()
    } else {
        status::with_a_newer_doc(fleet, ledger)
    };
    let mut as_applied = BTreeMap::new();
    for configs in AppliedConfigs::in_turn(project, ledger, newer) {
        let docs = configs
            .units()
            .into_iter()
            .filter(|(id, _)| configs.is_exact(id))
            .filter_map(|(id, (_, unit))| Some((id, unit.cluster.as_ref()?)));
        as_applied.extend(docs.map(|(id, cluster)| (id.clone(), cluster.doc.clone())));
    }
    secrets::scrubbed(status::rows(fleet, ledger, decisions, columns, |id| {
        as_applied.get(id)
    }))
}

/// The README of the ledger's branch. `None` if the ledger's head cannot be loaded.
fn page(project: &Project, ledger: &Ledger) -> Option<String> {
    let commit = project.fetch_commit(ledger.head()?.commit.as_ref()?).ok()?;
    Some(page_of(
        project,
        &project.fleet(Some(&commit)).ok()?,
        ledger,
    ))
}

pub fn page_of(project: &Project, head: &Fleet, ledger: &Ledger) -> String {
    let mut ledger = ledger.clone();
    let decisions = look(head, &mut ledger);
    let columns = &head.config.columns;
    let stepwise = head.config.stepwise.iter().map(|entry| entry.path.clone());
    let is_set = |path: &KeyPath| {
        head.clusters
            .values()
            .any(|cluster| cluster.doc.at(path).is_some())
    };
    let further = stepwise
        .chain(cluster_values::settings_under_way(&ledger))
        .unique()
        .filter(|path| !columns.contains(path) && is_set(path));
    let paths = columns
        .iter()
        .cloned()
        .chain(further.take(MAX_FURTHER_COLUMNS))
        .collect_vec();
    let mut units = rows(project, head, &ledger, &decisions, &paths);
    let clusters = secrets::scrubbed(cluster_values::of_clusters(head, &ledger, &units, &paths));
    for row in &mut units {
        row.columns.truncate(columns.len());
    }
    let mut blocks = report::status::table(&units, columns, MAX_PAGE_ROWS);
    // GitHub resolves a README's links from `OWNER/NAME/blob/BRANCH/`.
    let summary = RolloutSummary::new(head, "../..", false);
    blocks.splice(
        1..1,
        summary.waves(&secrets::scrubbed(overview::rows(
            head, &ledger, &decisions,
        ))),
    );
    blocks.splice(
        1..1,
        report::status::clusters(&clusters, &paths, MAX_PAGE_ROWS),
    );
    report::to_markdown(&blocks)
}
