//! Finds the clusters of a tree and the files that make each.

use std::{collections::HashSet, sync::Arc};

use super::{
    Clusters,
    cluster::{Cluster, Derived, Layer},
    pattern::Captures,
    source::SourceFile,
    yaml,
};
use crate::{
    model::{
        digest::{Digest, Hasher},
        id::ClusterId,
        memo::Memo,
        path::RepoPath,
        problem::{Place, Problem},
        value::Value,
    },
    repo::tree::{FileKind, Tree},
};

/// Keyed by content, so that base and head share whatever did not change.
#[derive(Default)]
pub struct ClusterCache {
    layers: Memo<(RepoPath, Option<Digest>), Result<Arc<Layer>, Problem>>,
    clusters: Memo<Digest, Arc<Cluster>>,
    derived: Derived,
}

/// A cluster that has been found and not yet read.
pub struct ClusterFiles {
    pub id: ClusterId,
    pub file: RepoPath,
    captures: Arc<Captures>,
}

/// Sorted by id.
pub fn find(tree: &Tree, config: &Clusters) -> Vec<ClusterFiles> {
    let base = base(tree, config);
    let mut found: Vec<ClusterFiles> = tree.under(&base).filter_map(|file| cluster_at(file, &base, config)).collect();
    found.sort_by(|a, b| a.id.cmp(&b.id));
    found
}

/// The folder that cluster ids are relative to.
pub fn base(tree: &Tree, config: &Clusters) -> RepoPath {
    let fixed = &config.path.fixed;
    if tree.file(fixed).is_some() { fixed.parent().parent() } else { fixed.clone() }
}

fn cluster_at(file: &RepoPath, base: &RepoPath, config: &Clusters) -> Option<ClusterFiles> {
    let captures = config.path.captures(file)?;
    let rest = file.below(base)?;
    let by_folder = rest.rsplit_once('/').filter(|_| config.named_by_folder);
    let id = by_folder.map_or_else(|| rest.rsplit_once('.').map_or(rest, |(stem, _)| stem), |(folder, _)| folder);
    let hidden = id.split('/').any(|part| part.starts_with('_')) || config.defaults.as_deref() == Some(file.name());
    (!hidden).then(|| ClusterFiles { id: ClusterId::new(id), file: file.clone(), captures: captures.into() })
}

/// Whether two names of YAML files differ at most in letter case, or as `.yml` and `.yaml`.
pub fn is_named_like(name: &str, other: &str) -> bool {
    yaml_stem(name).zip(yaml_stem(other)).is_some_and(|(own, other)| own.eq_ignore_ascii_case(other))
}

fn yaml_stem(name: &str) -> Option<&str> {
    let (stem, extension) = name.rsplit_once('.')?;
    ["yaml", "yml"].iter().any(|known| known.eq_ignore_ascii_case(extension)).then_some(stem)
}

/// The cluster that `file` would define if its letter case and extension matched `clusters.path`.
pub fn misnamed(file: &RepoPath, base: &RepoPath, config: &Clusters) -> Option<ClusterFiles> {
    let mut spellings = spellings(file).filter(|_| config.path.captures(file).is_none());
    spellings.find_map(|file| cluster_at(&file, base, config))
}

/// The names that a YAML file may have been meant to have.
pub fn spellings(file: &RepoPath) -> impl Iterator<Item = RepoPath> {
    let stems = yaml_stem(file.name()).into_iter().flat_map(|stem| [stem.to_owned(), stem.to_lowercase()]);
    itertools::iproduct!(stems, ["yaml", "yml"])
        .map(|(stem, extension)| file.parent().child(&format!("{stem}.{extension}")))
}

/// Files that look like a cluster file or a defaults file, but are not read. A cluster that is not read is left alone,
/// so that is a warning. Clusters that lose their defaults would be applied without them.
pub fn unread_files(tree: &Tree, config: &Clusters, clusters: &[Arc<Cluster>]) -> Vec<Problem> {
    let cluster_file = clusters.first().map(|cluster| cluster.file.name()).filter(|_| config.named_by_folder);
    let base = base(tree, config);
    let read: HashSet<&RepoPath> = clusters.iter().map(|cluster| &cluster.file).collect();
    let mut problems = Vec::new();
    for file in tree.under(&config.path.fixed) {
        let is_hidden = file.parent().parts().any(|part| part.starts_with('_'));
        let is_included = config.include.iter().any(|(_, included)| included == file);
        if is_hidden || is_included || config.defaults.as_deref() == Some(file.name()) {
            continue;
        }
        let place = || Place::file(file);
        let defaults = config.defaults.as_deref().filter(|name| is_nearly_named(file.name(), name));
        let is_above_a_cluster = || read.iter().any(|cluster| cluster.below(&file.parent()).is_some());
        if let Some(name) = defaults.filter(|_| is_above_a_cluster()) {
            problems.push(
                place().error("this file is not read as defaults", format!("call it {name}, or something unlike that")),
            );
        } else if read.contains(file) {
            continue;
        } else if let Some(name) =
            cluster_file.filter(|name| is_named_like(name, file.name()) && config.path.captures(file).is_none())
        {
            let fix = format!("call it {name}, at the depth that `clusters.path` gives");
            problems.push(place().warning("this file is not read", fix));
        } else if hides_a_cluster(tree, file, &base, config) {
            let fix = "move its files here, as clusters are not looked for behind a link";
            problems.push(place().warning("this linked folder is not read", fix));
        } else if let Some(meant) = misnamed(file, &base, config) {
            problems.push(place().warning("this file is not read", format!("call it {}", meant.file.name())));
        }
    }
    problems
}

/// Whether `name` differs from that of a YAML file at most in letter case, a leading mark, one more letter, and an
/// extension that was meant to be YAML's.
fn is_nearly_named(name: &str, meant: &str) -> bool {
    let split = |name: &str| {
        let name = name.trim_start_matches(['_', '.', '-']).to_lowercase();
        let (word, extension) = name.split_once('.').unwrap_or((&name, ""));
        (word.to_owned(), extension.to_owned())
    };
    let (word, extension) = split(name);
    let (meant, meant_extension) = split(meant);
    let is_for_yaml = ["", "yml", "json", "yaml.txt", "yml.txt", "yaml.yaml", &meant_extension]
        .contains(&extension.as_str())
        || strsim::osa_distance(&extension, "yaml") <= 1;
    // A name such as `fleet.defaults.yaml` is more than its first word.
    let has_the_rest = meant_extension.rsplit_once('.').is_none_or(|(middle, _)| extension.starts_with(middle));
    is_for_yaml && has_the_rest && strsim::osa_distance(&word, &meant) <= usize::from(meant.len() >= 5)
}

fn hides_a_cluster(tree: &Tree, link: &RepoPath, base: &RepoPath, config: &Clusters) -> bool {
    let target = (tree.kind(link) == Some(FileKind::Link)).then(|| tree.resolve(link).path).flatten();
    target.is_some_and(|target| {
        let mut behind = tree.under(&target).filter_map(|file| link.join(file.below(&target)?));
        behind.any(|file| cluster_at(&file, base, config).is_some())
    })
}

impl ClusterFiles {
    pub fn load(&self, tree: &Tree, clusters: &Clusters, cache: &ClusterCache) -> Arc<Cluster> {
        let folders = self.file.parent().ancestors().take_while(|folder| folder.below(&clusters.path.fixed).is_some());
        let defaults = folders.filter_map(|folder| Some(folder.child(clusters.defaults.as_ref()?)));
        let mut files: Vec<(Option<&String>, RepoPath)> =
            defaults.filter(|file| tree.kind(file).is_some()).map(|file| (None, file)).collect();
        files.reverse();
        files.push((None, self.file.clone()));
        files.extend(clusters.include.iter().map(|(key, file)| (Some(key), file.clone())));

        let digests: Vec<Option<Digest>> = files.iter().map(|(_, file)| tree.digest(&tree.file(file)?)).collect();
        let mut key = Hasher::default();
        for ((_, file), digest) in files.iter().zip(&digests) {
            key.add(file.as_str()).add(digest.unwrap_or_default());
        }
        cache.clusters.get(key.add(clusters.digest).finish(), || {
            let read = |((key, file), digest): (&(Option<&String>, RepoPath), Option<Digest>)| {
                (key.cloned(), cache.layer(tree, file, digest))
            };
            let layers = files.iter().zip(digests).map(read).collect();
            Arc::new(Cluster::new(
                self.id.clone(),
                self.file.clone(),
                self.captures.clone(),
                layers,
                clusters,
                &cache.derived,
            ))
        })
    }
}

impl ClusterCache {
    /// Drops what no fleet uses any more, or a walk through many commits would keep the clusters of all.
    pub fn drop_unused(&self) {
        self.clusters.retain(|cluster| Arc::strong_count(cluster) > 1);
        self.layers.retain(|layer| layer.as_ref().is_ok_and(|layer| Arc::strong_count(layer) > 1));
        self.derived.retain(|made| matches!(made, Some((_, Value::Map(lets))) if Arc::strong_count(lets) > 1));
    }

    /// `digest` is that of the file's content.
    pub fn layer(&self, tree: &Tree, file: &RepoPath, digest: Option<Digest>) -> Result<Arc<Layer>, Problem> {
        self.layers.get((file.clone(), digest), || {
            let text = tree.text(file)?;
            let value = (&yaml::parse(file.as_str(), &text)?).into();
            Ok(Arc::new(Layer { source: SourceFile::new(file, text), value }))
        })
    }
}
