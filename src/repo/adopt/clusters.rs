//! Recognises layered cluster files with a Terraform root for each stage.

use std::{collections::BTreeSet, sync::Arc};

use itertools::Itertools;

use super::{
    Adoption, ConfigWriter, environments, scalar,
    setting_files::SettingFiles,
    states,
    survey::{FolderKind, RepoScan},
};
use crate::{
    model::{path::RepoPath, text::some_of},
    repo::{config::yaml, hcl::module::Module},
};

struct ProposedStage {
    name: String,
    root: String,
    module: Arc<Module>,
    is_per_cluster: bool,
}

/// `None` unless there are cluster files, and a root that takes a cluster and leaves its state to be named.
pub fn adopt(writer: &ConfigWriter<'_>, survey: &RepoScan<'_>) -> Option<Adoption> {
    let (layouts, stages) = layouts(survey, writer.setting.name)?;
    let tried = layouts.into_iter().filter_map(|text| Some((writer.errors(&text)?, text)));
    let (_, units) = tried.min_by_key(|(errors, _)| *errors)?;
    let guessed = stages.iter().filter(|stage| stage.is_per_cluster || states::is_incomplete(&stage.module));
    let guessed =
        format!("the state addresses of these stages are guesses: {}", some_of(guessed.map(|own| &own.name), 20));
    let others =
        survey.roots.iter().filter(|(_, kind)| **kind != FolderKind::Backend).map(|(root, _)| root).collect_vec();
    let others = (!others.is_empty())
        .then(|| format!("these roots are no stages, so add them to `stacks`: {}", some_of(others, 20)));
    let doubts = survey.doubts.iter().cloned().chain([guessed]).chain(others).collect_vec();
    let evidence = writer.load(&units)?.units.into_iter().map(|(id, unit)| {
        (
            id,
            if unit.cluster.is_some() { "a cluster file, and a root that takes it" } else { "a backend block" }
                .to_owned(),
        )
    });
    Some(Adoption { config: writer.config(&units, &doubts), evidence: evidence.collect() })
}

/// YAML to try, the most specific first.
fn layouts(survey: &RepoScan<'_>, project: &str) -> Option<(Vec<String>, Vec<ProposedStage>)> {
    let tree = survey.reader.tree;
    let is_a_manifest =
        |file: &RepoPath| tree.text(file).is_ok_and(|text| text.lines().any(|line| line.starts_with("apiVersion:")));
    let is_cluster = |file: &&RepoPath| {
        ["cluster.yaml", "cluster.yml"].contains(&file.name())
            && !file.parts().any(|part| part.starts_with(['_', '.']))
            && !is_a_manifest(file)
    };
    let files = survey.files().filter(is_cluster).collect_vec();
    let paths = files.iter().map(|file| file.parts().skip(survey.home.parts().count()).collect_vec()).collect_vec();
    let first = paths.first().filter(|first| first.len() > 2)?;
    let fixed = first.iter().position(|part| *part == "clusters").map_or(1, |at| at + 1).min(first.len() - 2);
    let captures: &[&str] = match first.len() - fixed - 1 {
        1 => &["{name}"],
        2 => &["{env}", "{name}"],
        3 => &["{env}", "{region}", "{name}"],
        _ => &["{env}", "**", "{name}"],
    };
    let pattern = first[..fixed].iter().chain(captures).chain(first.last()).join("/");
    let top = first[..fixed].join("/");
    let has = |name: &str| survey.home.join(&top).is_some_and(|top| tree.under(&top).any(|file| file.name() == name));
    let defaults = ["_defaults.yaml", "_defaults.yml", "defaults.yaml"].into_iter().find(|name| has(name));

    let mut plain = format!("\nclusters:\n  path: {}\n", scalar(&pattern));
    plain.extend(defaults.map(|name| format!("  # Merged from every folder above a cluster.\n  defaults: {name}\n")));
    plain.extend(
        has("_fleet.yaml").then(|| format!("  include:\n    fleet: {}\n", scalar(&format!("{top}/_fleet.yaml")))),
    );
    let fits_preset = has("_fleet.yaml") && pattern == "clusters/{env}/{region}/{name}/cluster.yaml";
    let preset = fits_preset
        .then(|| "\n# Finds the clusters, and derives each one's names and subnets.\npreset: aks-fleet\n".to_owned());

    let written = files.iter().copied().chain(survey.files().filter(|file| Some(file.name()) == defaults));
    let docs = written.filter_map(|file| yaml::parse(file.as_str(), &tree.text(file).ok()?).ok());
    let keys: BTreeSet<String> =
        docs.filter_map(|doc| Some(doc.as_object()?.keys().cloned().collect_vec())).flatten().collect();
    let (stages, files) = (stages(survey, &keys), SettingFiles::read(survey));
    let has_own_files = |stage: &ProposedStage| {
        survey.home.join(&stage.root).is_some_and(|root| states::has_several(survey, &root, &files))
    };
    stages.iter().find(|stage| stage.is_per_cluster && !has_own_files(stage))?;
    let key = captures
        .iter()
        .filter_map(|capture| capture.strip_prefix('{')?.strip_suffix('}'))
        .map(|name| format!("{{{{ cluster.{name} }}}}"));
    let key = key.collect_vec();
    let text: String = (0..stages.len()).map(|position| stage(&stages, position, &keys, &key, project)).collect();

    let once = stages.iter().filter(|stage| !stage.is_per_cluster).map(|stage| scalar(&stage.name)).join(", ");
    let first =
        (!once.is_empty()).then(|| format!("  - name: fleet\n    stages: [{once}]\n    environment: fleet-shared\n"));
    let waves = match captures[0] {
        "{env}" => environments::waves_of_clusters(first, paths.iter().filter_map(|parts| parts.get(fixed).copied())),
        _ => String::new(),
    };
    let layout = |start: String| {
        let layout = format!(
            "{start}\n# An output feeds the variable of the same name in a stage that needs it.\nstages:\n{text}"
        );
        [format!("{layout}{waves}"), layout]
    };
    Some((preset.into_iter().chain([plain]).flat_map(layout).collect(), stages))
}

/// The stages in the order of their folders' numbers, except that a stage follows those whose outputs it takes.
fn stages(survey: &RepoScan<'_>, doc_keys: &BTreeSet<String>) -> Vec<ProposedStage> {
    let bare =
        |root: &RepoPath| root.name().trim_start_matches(|c: char| c.is_ascii_digit() || "-_".contains(c)).to_owned();
    let roots =
        survey.roots.iter().filter(|(_, kind)| **kind == FolderKind::Backend).map(|(root, _)| root).collect_vec();
    let stage = |root: &&RepoPath| {
        let (module, path) = (survey.module(root), root.seen_from(survey.home));
        let is_ambiguous = bare(root).is_empty() || roots.iter().filter(|other| bare(other) == bare(root)).count() > 1;
        let takes_a_cluster =
            |name: &String| ["cluster", "cluster_name"].contains(&name.as_str()) || doc_keys.contains(name);
        // A root that says where its one state is has one, whatever its variables are called.
        let is_per_cluster = module.variables.contains_key("doc")
            || states::is_incomplete(&module) && module.variables.keys().any(takes_a_cluster);
        ProposedStage {
            name: if is_ambiguous { path.replace(['/', ':'], "-") } else { bare(root) },
            root: path,
            module,
            is_per_cluster,
        }
    };
    let (mut open, mut ordered) = (roots.iter().map(stage).collect_vec(), Vec::<ProposedStage>::new());
    while !open.is_empty() {
        let is_free = |own: &ProposedStage| !open.iter().any(|other| other.name != own.name && feeds(other, own));
        let mut next = open.remove(open.iter().position(is_free).unwrap_or(0));
        next.is_per_cluster |= ordered.iter().any(|earlier| earlier.is_per_cluster && feeds(earlier, &next));
        ordered.push(next);
    }
    ordered
}

fn feeds(upstream: &ProposedStage, downstream: &ProposedStage) -> bool {
    upstream.module.outputs().any(|name| downstream.module.variables.contains_key(name))
}

/// The YAML for one stage. `key` holds the templates that make its state's name differ for each cluster.
fn stage(
    stages: &[ProposedStage],
    position: usize,
    doc_keys: &BTreeSet<String>,
    key: &[String],
    project: &str,
) -> String {
    let (own, earlier) = (&stages[position], &stages[..position]);
    let declares = |name: &str| own.module.variables.contains_key(name);
    let mut lines = vec![format!("  {}:", scalar(&own.name)), format!("    root: {}", scalar(&own.root))];
    lines.extend((!own.is_per_cluster).then(|| "    scope: fleet".to_owned()));
    let needs =
        earlier.iter().enumerate().filter(|(at, other)| feeds(other, own) || at + 1 == position && own.is_per_cluster);
    let needs = needs.map(|(_, other)| scalar(&other.name)).join(", ");
    lines.extend((!needs.is_empty()).then(|| format!("    needs: [{needs}]")));

    let given = [("doc", "doc"), ("cluster", "cluster"), ("cluster_name", "cluster.name")];
    let is_handed = |name: &str| earlier.iter().any(|other| other.module.outputs().any(|output| output == name));
    let given = given.into_iter().filter(|(name, _)| declares(name) && !is_handed(name)).collect_vec();
    lines.extend(
        doc_keys
            .iter()
            .any(|name| declares(name))
            .then(|| "    spread: doc # its keys feed the variables of the same name".to_owned()),
    );
    lines.extend((!given.is_empty()).then(|| "    vars:".to_owned()));
    lines.extend(given.iter().map(|(name, path)| format!("      {name}: \"{{{{ {path} }}}}\"")));
    let is_fed = |name: &String| is_handed(name) || doc_keys.contains(name) || given.iter().any(|(own, _)| own == name);
    let unset_variables =
        own.module.variables.iter().filter(|(name, variable)| variable.default.is_none() && !is_fed(name));
    let unset_variables = unset_variables.map(|(name, _)| scalar(name)).join(", ");
    lines.extend(
        (!unset_variables.is_empty())
            .then(|| format!("    external_vars: [{unset_variables}] # set these as TF_VAR_, or move them to `vars`")),
    );

    let place = key.iter().filter(|_| own.is_per_cluster).chain([&own.name]).join("/");
    let backend = own.module.backend().filter(|block| own.is_per_cluster || block.body.attributes.is_empty());
    let (name, value) = match backend.map(|block| block.label()) {
        None => return lines.join("\n") + "\n",
        Some(_)
            if backend
                .is_some_and(|block| ["key", "path", "prefix"].iter().any(|name| block.body.get(name).is_some())) =>
        {
            ("workspace", place.replace('/', "-"))
        }
        Some("local") => {
            ("backend:\n      path", format!("{{{{ env.HOME }}}}/.local/state/fleetrun/{project}/{place}.tfstate"))
        }
        Some("azurerm" | "s3" | "oss" | "cos") => ("backend:\n      key", format!("{place}.tfstate")),
        Some("gcs") => ("backend:\n      prefix", place),
        Some(_) => ("workspace", place.replace('/', "-")),
    };
    lines.push("    # If this stage has states already, make this match where they are.".into());
    lines.push(format!("    {name}: {}\n", scalar(&value)));
    lines.join("\n")
}
