//! Recognises layered cluster files with a Terraform root for each stage.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use itertools::Itertools;

use super::{
    Adoption, ConfigWriter, environments,
    repo_scan::{FolderKind, RepoScan},
    scalar,
    setting_files::SettingFiles,
    states, versions,
};
use crate::{
    model::{path::RepoPath, text::some_of},
    repo::{
        config::{BLANK, yaml},
        fleet::backend,
        hcl::module::Module,
        tree::Tree,
    },
};

struct ProposedStage {
    name: String,
    root: String,
    module: Arc<Module>,
    is_per_cluster: bool,
}

/// `None` unless there are cluster files, and a root that takes a cluster and leaves its state to be named.
pub fn adopt(writer: &ConfigWriter<'_>, scan: &RepoScan<'_>) -> Option<Adoption> {
    let layouts = layouts(scan)?;
    let tried = layouts
        .into_iter()
        .filter_map(|text| Some((writer.count_errors(&text)?, text)));
    let (_, units) = tried.min_by_key(|(errors, _)| *errors)?;

    let mut doubts = scan.doubts.clone();
    let others = scan
        .roots
        .iter()
        .filter(|(_, kind)| **kind != FolderKind::Backend)
        .map(|(root, _)| root)
        .collect_vec();
    if !others.is_empty() {
        doubts.push(format!(
            "these roots are no stages, so add them to `stacks`: {}",
            some_of(others, 20)
        ));
    }

    let fleet = writer.load(&units)?;
    let units = units + &versions::stepwise_yaml(&fleet);
    let evidence = fleet.units.into_iter().map(|(id, unit)| {
        let evidence = if unit.cluster.is_some() {
            "a cluster file, and a root that takes it"
        } else {
            "a backend block"
        };
        (id, evidence.to_owned())
    });
    Some(Adoption {
        config: writer.config(&units, &doubts),
        evidence: evidence.collect(),
        unsure: BTreeMap::new(),
        production: BTreeMap::new(),
    })
}

fn is_a_cluster_file(tree: &Tree, file: &RepoPath) -> bool {
    let is_a_manifest = |text: String| text.lines().any(|line| line.starts_with("apiVersion:"));
    ["cluster.yaml", "cluster.yml"].contains(&file.name())
        && !file.parts().any(|part| part.starts_with(['_', '.']))
        && !tree.text(file).is_ok_and(is_a_manifest)
}

/// The layouts to try, as YAML, the most specific first.
fn layouts(scan: &RepoScan<'_>) -> Option<Vec<String>> {
    let tree = scan.reader.tree;
    let cluster_files = scan
        .files()
        .filter(|file| is_a_cluster_file(tree, file))
        .collect_vec();
    let paths = cluster_files
        .iter()
        .map(|file| file.parts().skip(scan.home.parts().count()).collect_vec())
        .collect_vec();
    let first = paths.first().filter(|first| first.len() > 2)?;
    let fixed = first
        .iter()
        .position(|part| *part == "clusters")
        .map_or(1, |at| at + 1)
        .min(first.len() - 2);
    let captures: &[&str] = match first.len() - fixed - 1 {
        1 => &["{name}"],
        2 => &["{env}", "{name}"],
        3 => &["{env}", "{region}", "{name}"],
        _ => &["{env}", "**", "{name}"],
    };
    let pattern = first[..fixed]
        .iter()
        .chain(captures)
        .chain(first.last())
        .join("/");
    let top = first[..fixed].join("/");
    let has_file = |name: &str| {
        scan.home
            .join(&top)
            .is_some_and(|top| tree.under(&top).any(|file| file.name() == name))
    };
    let defaults = ["_defaults.yaml", "_defaults.yml", "defaults.yaml"]
        .into_iter()
        .find(|name| has_file(name));

    let mut headers = Vec::new();
    let mut plain = format!("\nclusters:\n  path: {}\n", scalar(&pattern));
    if let Some(name) = defaults {
        plain += &format!("  # Merged from every folder above a cluster.\n  defaults: {name}\n");
    }
    if has_file("_fleet.yaml") {
        plain += &format!(
            "  include:\n    fleet: {}\n",
            scalar(&format!("{top}/_fleet.yaml"))
        );
        if pattern == "clusters/{env}/{region}/{name}/cluster.yaml" {
            headers.push(
                "\n# Finds the clusters, and derives each one's names and subnets.\npreset: aks-fleet\n".to_owned(),
            );
        }
    }
    headers.push(plain);

    let defaults_files = scan.files().filter(|file| Some(file.name()) == defaults);
    let doc_keys = top_level_keys(tree, cluster_files.iter().copied().chain(defaults_files));
    let stages = stages(scan, &doc_keys);
    let setting_files = SettingFiles::read(scan, &[]);
    let has_several_states = |stage: &ProposedStage| {
        scan.home.join(&stage.root).is_some_and(|root| {
            setting_files
                .inside(&root)
                .iter()
                .any(|files| files.len() > 1)
        })
    };
    if !stages
        .iter()
        .any(|stage| stage.is_per_cluster && !has_several_states(stage))
    {
        return None;
    }
    let state_key = captures
        .iter()
        .filter_map(|capture| capture.strip_prefix('{')?.strip_suffix('}'))
        .map(|name| format!("{{{{ cluster.{name} }}}}"))
        .collect_vec();
    let mut stages_yaml =
        "\n# An output feeds the variable of the same name in a stage that needs it.\nstages:\n"
            .to_owned();
    for (position, stage) in stages.iter().enumerate() {
        stages_yaml += &stage_yaml(stage, &stages[..position], &doc_keys);
        stages_yaml += &state_address_yaml(stage, &state_key);
    }
    let waves = if captures[0] == "{env}" {
        environments::waves_of_clusters(
            fleet_wave(&stages),
            paths.iter().filter_map(|parts| parts.get(fixed).copied()),
        )
    } else {
        String::new()
    };

    let mut layouts = Vec::new();
    for header in headers {
        layouts.push(format!("{header}{stages_yaml}{waves}"));
        layouts.push(format!("{header}{stages_yaml}"));
    }
    Some(layouts)
}

fn top_level_keys<'a>(tree: &Tree, files: impl Iterator<Item = &'a RepoPath>) -> BTreeSet<String> {
    let mut keys = BTreeSet::new();
    for file in files {
        if let Ok(text) = tree.text(file)
            && let Ok(doc) = yaml::parse(file.as_str(), &text)
            && let Some(object) = doc.as_object()
        {
            keys.extend(object.keys().cloned());
        }
    }
    keys
}

/// The YAML of a wave for the stages that run once for the whole fleet, if there are any.
fn fleet_wave(stages: &[ProposedStage]) -> Option<String> {
    let names = stages
        .iter()
        .filter(|stage| !stage.is_per_cluster)
        .map(|stage| scalar(&stage.name))
        .join(", ");
    if names.is_empty() {
        return None;
    }
    Some(format!(
        "  - name: fleet\n    stages: [{names}]\n{}",
        environments::environments_yaml("shared", false)
    ))
}

/// The stages in the order of their folders' numbers, except that a stage follows the stages whose outputs it takes.
fn stages(scan: &RepoScan<'_>, doc_keys: &BTreeSet<String>) -> Vec<ProposedStage> {
    let roots = scan
        .roots
        .iter()
        .filter(|(_, kind)| **kind == FolderKind::Backend)
        .map(|(root, _)| root)
        .collect_vec();
    let takes_a_cluster = |name: &String| {
        ["cluster", "cluster_name"].contains(&name.as_str()) || doc_keys.contains(name)
    };
    let mut unordered = Vec::new();
    for root in &roots {
        let module = scan.module(root);
        let path = root.seen_from(scan.home);
        let name = name_without_number(root);
        let is_ambiguous = name.is_empty()
            || roots
                .iter()
                .filter(|other| name_without_number(other) == name)
                .count()
                > 1;
        let name = if is_ambiguous {
            path.replace(['/', ':'], "-")
        } else {
            name.to_owned()
        };
        // A root that says where its state is has only that state, whatever its variables are called.
        let is_per_cluster = module.variables.contains_key("doc")
            || states::is_incomplete(&module) && module.variables.keys().any(takes_a_cluster);
        unordered.push(ProposedStage {
            name,
            root: path,
            module,
            is_per_cluster,
        });
    }

    let mut ordered: Vec<ProposedStage> = Vec::new();
    while !unordered.is_empty() {
        let is_ready = |stage: &ProposedStage| {
            !unordered
                .iter()
                .any(|other| other.name != stage.name && feeds(other, stage))
        };
        let mut next = unordered.remove(unordered.iter().position(is_ready).unwrap_or(0));
        next.is_per_cluster |= ordered
            .iter()
            .any(|earlier| earlier.is_per_cluster && feeds(earlier, &next));
        ordered.push(next);
    }
    ordered
}

/// `network` for `stages/10-network`.
fn name_without_number(root: &RepoPath) -> &str {
    root.name()
        .trim_start_matches(|c: char| c.is_ascii_digit() || "-_".contains(c))
}

fn feeds(upstream: &ProposedStage, downstream: &ProposedStage) -> bool {
    upstream
        .module
        .outputs()
        .any(|name| downstream.module.variables.contains_key(name))
}

/// The YAML for one stage, except for where its state is.
fn stage_yaml(
    stage: &ProposedStage,
    earlier: &[ProposedStage],
    doc_keys: &BTreeSet<String>,
) -> String {
    let mut text = format!(
        "  {}:\n    root: {}\n",
        scalar(&stage.name),
        scalar(&stage.root)
    );
    if !stage.is_per_cluster {
        text += "    scope: fleet\n";
    }
    let mut needs = Vec::new();
    for (position, other) in earlier.iter().enumerate() {
        let is_previous = position + 1 == earlier.len();
        if feeds(other, stage) || is_previous && stage.is_per_cluster {
            needs.push(scalar(&other.name));
        }
    }
    if !needs.is_empty() {
        text += &format!("    needs: [{}]\n", needs.join(", "));
    }

    let declares = |name: &str| stage.module.variables.contains_key(name);
    if doc_keys.iter().any(|name| declares(name)) {
        text += "    spread: doc # its keys feed the variables of the same name\n";
    }
    let is_an_output = |name: &str| {
        earlier
            .iter()
            .any(|other| other.module.outputs().any(|output| output == name))
    };
    let mut vars = vec![
        ("doc", "doc"),
        ("cluster", "cluster"),
        ("cluster_name", "cluster.name"),
    ];
    vars.retain(|(name, _)| declares(name) && !is_an_output(name));
    if !vars.is_empty() {
        text += "    vars:\n";
        for (name, path) in &vars {
            text += &format!("      {name}: \"{{{{ {path} }}}}\"\n");
        }
    }
    let is_fed = |name: &String| {
        is_an_output(name) || doc_keys.contains(name) || vars.iter().any(|(var, _)| var == name)
    };
    let unfed = stage
        .module
        .variables
        .iter()
        .filter(|(name, variable)| variable.default.is_none() && !is_fed(name));
    let unfed = unfed.map(|(name, _)| scalar(name)).join(", ");
    if !unfed.is_empty() {
        text += &format!(
            "    external_vars: [{unfed}] # set these as TF_VAR_, or move them to `vars`\n"
        );
    }
    text
}

/// A blank for where a stage's state is, or nothing if the stage's code settles that. `state_key` holds the templates
/// that differ for each cluster.
fn state_address_yaml(stage: &ProposedStage, state_key: &[String]) -> String {
    let Some(block) = stage
        .module
        .backend()
        .filter(|_| stage.is_per_cluster || states::is_incomplete(&stage.module))
    else {
        return String::new();
    };
    let mut keys = backend::required(block.label()).to_vec();
    keys.extend(match block.label() {
        "local" => Some("path"),
        "gcs" => Some("prefix"),
        _ => None,
    });
    keys.retain(|key| block.body.get(key).is_none());
    let mut text = String::new();
    if stage.is_per_cluster {
        text += &format!(
            "    # Each cluster has its own state. Tell them apart with {}.\n",
            state_key.join(", ")
        );
    }
    if keys.is_empty() {
        return text + &format!("    workspace: {BLANK}\n");
    }
    text + "    backend:\n"
        + &keys
            .iter()
            .map(|key| format!("      {key}: {BLANK}\n"))
            .join("")
}
