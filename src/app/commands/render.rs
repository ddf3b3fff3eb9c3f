//! `fleetrun render`.

use anyhow::{Result, anyhow, bail, ensure};
use itertools::Itertools;
use serde_json::json;

use crate::{
    app::{
        Exit, Format, block_on,
        driver::{Driver, recorder::Recorder},
        ledger_location::LedgerLocation,
        open_ledger::OpenLedger,
        print_json,
        project::{Project, refuse_errors},
    },
    formats::v1::json,
    model::{
        difference::differences,
        key::KeyPath,
        outcome::{Outcome, Stop},
        problem::{Refusal, fold},
        text::{some_of, suggest, visible},
        value::Value,
    },
    repo::{
        affected::filter,
        check,
        config::{
            Clusters,
            cluster::{Cluster, ValueOrigin},
            discover::{self, ClusterFiles},
        },
        fleet::{
            Fleet,
            unit::{Link, Unit},
        },
    },
    report::{
        self,
        document::{Block, Line},
    },
    rollout::{
        history::Actor,
        inputs::{shown::UnitInputs, variables},
    },
    system::{secrets, store::journal::Journal, terminal},
    worker::RunOptions,
};

/// A cluster comes first, if `wanted` could be a cluster or a unit.
pub fn run(
    project: &Project,
    wanted: &str,
    explain: bool,
    options: &RunOptions,
    format: Format,
) -> Result<Exit> {
    let tree = project.tree(None)?;
    let config = project.config(&tree)?;
    let all = config
        .clusters
        .as_ref()
        .map(|clusters| discover::find(&tree, clusters))
        .unwrap_or_default();
    let Some((found, clusters)) = pick(&all, wanted)?.zip(config.clusters.as_ref()) else {
        let fleet = project.fleet(None)?;
        let unit = match filter::one_unit(wanted, fleet.units.keys()) {
            Err(_) if !wanted.contains(':') && (explain || fleet.units.is_empty()) => {
                bail!(no_cluster(&all, wanted))
            }
            id => &fleet.units[id?],
        };
        ensure!(
            !explain,
            "--explain is for a cluster's doc\n  fix: name a cluster, or see `fleetrun why {}`",
            unit.id
        );
        refuse_errors(check::before_selecting(&fleet))?;
        block_on(print_inputs(project, &fleet, unit, options))?;
        return Ok(Exit::Success);
    };
    let cluster = found.load(&tree, clusters, &project.cache.clusters);
    refuse_errors(fold(cluster.problems.clone()))?;
    if explain {
        print_origins(&cluster, clusters, format)?;
    } else {
        print_json(&cluster.doc)?;
    }
    Ok(Exit::Success)
}

async fn print_inputs(
    project: &Project,
    fleet: &Fleet,
    unit: &Unit,
    options: &RunOptions,
) -> Result<()> {
    secrets::learn(|scrubber| fleet.add_secrets(&options.template_env, scrubber));
    let is_handed_outputs = unit
        .needs
        .iter()
        .any(|need| matches!(need.link, Link::Passed { .. }) && !need.used.is_nothing());
    let given = if is_handed_outputs {
        match read_variables(project, fleet, unit, options).await {
            Ok(variables) => Some(variables),
            Err(error) => {
                terminal::note(&format!(
                    "warning: what its upstreams give it is left open: {error:#}"
                ));
                None
            }
        }
    } else {
        let variables = variables::of(fleet, unit, &Default::default(), &options.template_env);
        Some(variables.map_err(|stop| stopped(unit, stop))?)
    };
    let inputs =
        UnitInputs::of(fleet, unit, given, &options.template_env).map_err(Refusal::from)?;
    print_json(&json::inputs(&secrets::scrubbed(inputs)))
}

async fn read_variables(
    project: &Project,
    fleet: &Fleet,
    unit: &Unit,
    options: &RunOptions,
) -> Result<Value> {
    let location = LedgerLocation::choose(project, false)?;
    let open = OpenLedger::open(project, &location)?;
    let journal = Journal::default();
    let worker = project.worker(fleet, options)?;
    let driver = Driver::new(
        project,
        &worker,
        Recorder::new(&journal, open.read()?, Actor::default()),
        open.key(options),
    );
    driver
        .variables(unit)
        .await
        .map_err(|stop| stopped(unit, stop))
}

fn stopped(unit: &Unit, stop: Stop) -> anyhow::Error {
    anyhow!(Outcome::stopped(unit.id.clone(), stop).problem())
}

fn no_cluster(all: &[ClusterFiles], wanted: &str) -> String {
    match all {
        [] => format!(
            "there is no cluster `{wanted}`, nor any other\n  fix: set or correct `clusters.path` in fleetrun.yaml"
        ),
        _ => format!(
            "there is no cluster `{wanted}`\n  fix: {}",
            suggest(wanted, all.iter().map(|found| found.id.as_str()))
        ),
    }
}

/// Finds a cluster by its id, by the path of its folder or file as a shell completes it, or by a unique last part.
fn pick<'a>(all: &'a [ClusterFiles], wanted: &str) -> Result<Option<&'a ClusterFiles>> {
    let wanted = wanted.trim_end_matches('/').trim_start_matches("./");
    let ends_so = |path: &str| {
        path.strip_suffix(wanted)
            .is_some_and(|start| start.is_empty() || start.ends_with('/'))
    };
    let is_loose_match = |found: &&ClusterFiles| {
        [
            found.id.as_str(),
            found.file.as_str(),
            found.file.parent().as_str(),
        ]
        .into_iter()
        .any(ends_so)
    };
    let mut matching = all
        .iter()
        .filter(|found| found.id.as_str() == wanted)
        .collect_vec();
    if matching.is_empty() {
        matching = all.iter().filter(is_loose_match).collect();
    }
    match matching.as_slice() {
        [] => Ok(None),
        [only] => Ok(Some(only)),
        several => {
            bail!(
                "`{wanted}` could be {}\n  fix: give the whole id",
                some_of(several.iter().map(|found| &found.id), 5)
            )
        }
    }
}

fn print_origins(cluster: &Cluster, config: &Clusters, format: Format) -> Result<()> {
    let origin = |path: &KeyPath| match cluster.origin(path, config) {
        Some(ValueOrigin::File(layer, key)) => {
            (layer.source.name.clone(), layer.source.place(&key).line)
        }
        Some(ValueOrigin::Derived(derivation)) => {
            (derivation.at.source.name.clone(), derivation.place().line)
        }
        Some(ValueOrigin::Path) | None => (format!("the path of {}", cluster.file), None),
    };
    let leaves = differences(&KeyPath::default(), None, Some(&cluster.doc));
    let explained = leaves.into_iter().map(|leaf| {
        let (file, line) = origin(&leaf.path);
        json::ExplainedValue {
            key: leaf.path.to_string(),
            value: json!(leaf.after),
            file,
            line,
        }
    });
    let values = explained.collect_vec();
    let setting = |value: &json::ExplainedValue| format!("{}: {}", value.key, value.value);
    let place = |value: &json::ExplainedValue| match value.line {
        Some(line) => format!("{}:{line}", value.file),
        None => value.file.clone(),
    };
    match format {
        Format::Json => print_json(&json::origins(&values)),
        Format::Markdown => {
            let lines = values.iter().map(|value| {
                Line::default()
                    .code(setting(value))
                    .words(" from ")
                    .code(place(value))
            });
            terminal::print(&report::to_markdown(&[Block::List(lines.collect())]))
        }
        Format::Text => {
            let settings = values
                .iter()
                .map(|value| visible(&setting(value)))
                .collect_vec();
            let width = settings
                .iter()
                .map(|setting| setting.chars().count())
                .max()
                .unwrap_or(0)
                .min(72);
            let lines = settings.iter().zip(&values).map(|(setting, value)| {
                format!(
                    "{setting:width$}  {}",
                    console::style(format!("# {}", visible(&place(value)))).dim()
                )
            });
            terminal::print(&lines.collect_vec().join("\n"))
        }
    }
}
