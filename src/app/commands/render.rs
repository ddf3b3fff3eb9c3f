//! `fleetrun render`.

use anyhow::{Context, Result, bail};
use itertools::Itertools;
use serde_json::json;

use crate::{
    app::{
        Exit, Format, print_json,
        project::{Project, refuse_errors},
    },
    formats::v1::json,
    model::{
        difference::differences,
        key::KeyPath,
        problem::fold,
        text::{some_of, suggest, visible},
    },
    repo::config::{
        Clusters,
        cluster::{Cluster, Origin},
        discover,
        discover::Found,
    },
    report,
    report::document::{Block, Line},
    system::terminal,
};

pub fn run(project: &Project, wanted: &str, explain: bool, format: Format) -> Result<Exit> {
    let tree = project.tree(None)?;
    let config = project.config(&tree)?;
    let clusters = config
        .clusters
        .as_ref()
        .context("no clusters are configured\n  fix: set `clusters.path` or a `preset` in fleetrun.yaml")?;
    let all = discover::find(&tree, clusters);
    let cluster = pick(&all, wanted)?.load(&tree, clusters, &project.cache.clusters);
    refuse_errors(fold(cluster.problems.clone()))?;
    if explain { print_origins(&cluster, clusters, format) } else { print_json(&cluster.doc) }.map(|()| Exit::Success)
}

/// By id, by the path of its folder or file as a shell completes it, or by its last part if that is unique.
fn pick<'a>(all: &'a [Found], wanted: &str) -> Result<&'a Found> {
    let wanted = wanted.trim_end_matches('/').trim_start_matches("./");
    let ends_so = |path: &str| path.strip_suffix(wanted).is_some_and(|start| start.is_empty() || start.ends_with('/'));
    let exact = all.iter().filter(|found| found.id.as_str() == wanted).collect_vec();
    let loose = || {
        all.iter()
            .filter(|found| {
                [found.id.as_str(), found.file.as_str(), found.file.parent().as_str()].into_iter().any(ends_so)
            })
            .collect_vec()
    };
    match if exact.is_empty() { loose() } else { exact }.as_slice() {
        [only] => Ok(only),
        [] if all.is_empty() => {
            bail!("there is no cluster `{wanted}`, nor any other\n  fix: check `clusters.path` in fleetrun.yaml")
        }
        [] => bail!(
            "there is no cluster `{wanted}`\n  fix: {}",
            suggest(wanted, all.iter().map(|found| found.id.as_str()))
        ),
        several => {
            bail!("`{wanted}` could be {}\n  fix: give the whole id", some_of(several.iter().map(|found| &found.id), 5))
        }
    }
}

fn print_origins(cluster: &Cluster, config: &Clusters, format: Format) -> Result<()> {
    let origin = |path: &KeyPath| match cluster.origin(path, config) {
        Some(Origin::File(layer, key)) => (layer.source.name.clone(), layer.source.place(&key).line),
        Some(Origin::Derived(derivation)) => (derivation.at.source.name.clone(), derivation.place().line),
        Some(Origin::Path) | None => (format!("the path of {}", cluster.file), None),
    };
    let leaves = differences(&KeyPath::default(), None, Some(&cluster.doc));
    let explained = leaves.into_iter().map(|leaf| {
        let (file, line) = origin(&leaf.path);
        json::ExplainedValue { key: leaf.path.to_string(), value: json!(leaf.after), file, line }
    });
    let values = explained.collect_vec();
    let setting = |own: &json::ExplainedValue| format!("{}: {}", own.key, own.value);
    let place =
        |own: &json::ExplainedValue| own.line.map_or_else(|| own.file.clone(), |line| format!("{}:{line}", own.file));
    match format {
        Format::Json => print_json(&json::origins(&values)),
        Format::Markdown => {
            let lines = values.iter().map(|own| Line::default().code(setting(own)).words(" from ").code(place(own)));
            terminal::print(&report::to_markdown(&[Block::List(lines.collect())]))
        }
        Format::Text => {
            let settings = values.iter().map(|own| visible(&setting(own))).collect_vec();
            let width = settings.iter().map(|setting| setting.chars().count()).max().unwrap_or(0).min(72);
            let lines = settings.iter().zip(&values).map(|(setting, own)| {
                format!("{setting:width$}  {}", console::style(format!("# {}", visible(&place(own)))).dim())
            });
            terminal::print(&lines.collect_vec().join("\n"))
        }
    }
}
