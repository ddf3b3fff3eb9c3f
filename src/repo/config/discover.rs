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
    let mut found: Vec<ClusterFiles> = tree
        .under(&base)
        .filter_map(|file| cluster_at(file, &base, config))
        .collect();
    found.sort_by(|a, b| a.id.cmp(&b.id));
    found
}

/// The folder that cluster ids are relative to.
pub fn base(tree: &Tree, config: &Clusters) -> RepoPath {
    let fixed = &config.path.fixed;
    if tree.file(fixed).is_some() {
        fixed.parent().parent()
    } else {
        fixed.clone()
    }
}

fn cluster_at(file: &RepoPath, base: &RepoPath, config: &Clusters) -> Option<ClusterFiles> {
    let captures = config.path.captures(file)?;
    let rest = file.below(base)?;
    let id = if config.named_by_folder
        && let Some((folder, _)) = rest.rsplit_once('/')
    {
        folder
    } else {
        rest.rsplit_once('.').map_or(rest, |(stem, _)| stem)
    };
    let is_hidden = id.split('/').any(|part| part.starts_with('_'));
    if is_hidden || config.defaults.as_deref() == Some(file.name()) {
        return None;
    }
    Some(ClusterFiles {
        id: ClusterId::new(id),
        file: file.clone(),
        captures: captures.into(),
    })
}

/// Whether two names of YAML files differ at most in letter case, or as `.yml` and `.yaml`.
pub fn is_named_like(name: &str, other: &str) -> bool {
    yaml_stem(name)
        .zip(yaml_stem(other))
        .is_some_and(|(stem, other_stem)| stem.eq_ignore_ascii_case(other_stem))
}

fn yaml_stem(name: &str) -> Option<&str> {
    let (stem, extension) = name.rsplit_once('.')?;
    ["yaml", "yml"]
        .iter()
        .any(|known| known.eq_ignore_ascii_case(extension))
        .then_some(stem)
}

/// The cluster that `file` would define if its letter case and extension matched `clusters.path`.
pub fn misnamed(file: &RepoPath, base: &RepoPath, config: &Clusters) -> Option<ClusterFiles> {
    if yaml_stem(file.name()).is_none() || config.path.captures(file).is_some() {
        return None;
    }
    spellings(file).find_map(|spelling| cluster_at(&spelling, base, config))
}

/// The names that a YAML file may have been meant to have.
pub fn spellings(file: &RepoPath) -> impl Iterator<Item = RepoPath> {
    let stems = yaml_stem(file.name())
        .into_iter()
        .flat_map(|stem| [stem.to_owned(), stem.to_lowercase()]);
    itertools::iproduct!(stems, ["yaml", "yml"])
        .map(|(stem, extension)| file.parent().child(&format!("{stem}.{extension}")))
}

/// Files that look like a cluster file or a defaults file, but are not read. A cluster that is not read is left alone,
/// so its file gets a warning. An unread defaults file gets an error, as clusters would be applied without its values.
pub fn unread_files(tree: &Tree, config: &Clusters, clusters: &[Arc<Cluster>]) -> Vec<Problem> {
    let cluster_file_name = if config.named_by_folder {
        clusters.first().map(|cluster| cluster.file.name())
    } else {
        None
    };
    let base = base(tree, config);
    let cluster_files: HashSet<&RepoPath> = clusters.iter().map(|cluster| &cluster.file).collect();
    let mut problems = Vec::new();
    for file in tree.under(&config.path.fixed) {
        let is_hidden = file.parent().parts().any(|part| part.starts_with('_'));
        let is_included = config.include.iter().any(|(_, included)| included == file);
        if is_hidden || is_included || config.defaults.as_deref() == Some(file.name()) {
            continue;
        }
        let place = || Place::file(file);
        if let Some(name) = config.defaults.as_deref()
            && is_nearly_named(file.name(), name)
            && cluster_files
                .iter()
                .any(|cluster_file| cluster_file.below(&file.parent()).is_some())
        {
            let fix = format!("call it {name}, or something unlike that");
            problems.push(place().error("this file is not read as defaults", fix));
        } else if cluster_files.contains(file) {
            continue;
        } else if let Some(name) = cluster_file_name
            && is_named_like(name, file.name())
            && config.path.captures(file).is_none()
        {
            let fix = format!("call it {name}, at the depth that `clusters.path` gives");
            problems.push(place().warning("this file is not read", fix));
        } else if hides_a_cluster(tree, file, &base, config) {
            let fix = "move its files here, as clusters are not looked for behind a link";
            problems.push(place().warning("this linked folder is not read", fix));
        } else if let Some(meant) = misnamed(file, &base, config) {
            problems.push(place().warning(
                "this file is not read",
                format!("call it {}", meant.file.name()),
            ));
        }
    }
    problems
}

/// Whether `name` differs from `meant`, a YAML file's name, at most in letter case, a leading mark, one more letter,
/// and an extension that was meant to be YAML's.
fn is_nearly_named(name: &str, meant: &str) -> bool {
    let split = |name: &str| {
        let name = name.trim_start_matches(['_', '.', '-']).to_lowercase();
        let (word, extension) = name.split_once('.').unwrap_or((&name, ""));
        (word.to_owned(), extension.to_owned())
    };
    let (word, extension) = split(name);
    let (meant, meant_extension) = split(meant);
    let is_for_yaml = [
        "",
        "yml",
        "json",
        "yaml.txt",
        "yml.txt",
        "yaml.yaml",
        &meant_extension,
    ]
    .contains(&extension.as_str())
        || strsim::osa_distance(&extension, "yaml") <= 1;
    // A name such as `fleet.defaults.yaml` is more than its first word.
    let has_the_rest = meant_extension
        .rsplit_once('.')
        .is_none_or(|(middle, _)| extension.starts_with(middle));
    is_for_yaml
        && has_the_rest
        && strsim::osa_distance(&word, &meant) <= usize::from(meant.len() >= 5)
}

fn hides_a_cluster(tree: &Tree, link: &RepoPath, base: &RepoPath, config: &Clusters) -> bool {
    if tree.kind(link) != Some(FileKind::Link) {
        return false;
    }
    let Some(target) = tree.resolve(link).path else {
        return false;
    };
    let mut behind_link = tree
        .under(&target)
        .filter_map(|file| link.join(file.below(&target)?));
    behind_link.any(|file| cluster_at(&file, base, config).is_some())
}

impl ClusterFiles {
    pub fn load(&self, tree: &Tree, clusters: &Clusters, cache: &ClusterCache) -> Arc<Cluster> {
        let folders = self
            .file
            .parent()
            .ancestors()
            .take_while(|folder| folder.below(&clusters.path.fixed).is_some());
        let defaults = folders.filter_map(|folder| Some(folder.child(clusters.defaults.as_ref()?)));
        let mut files: Vec<(Option<&String>, RepoPath)> = defaults
            .filter(|file| tree.kind(file).is_some())
            .map(|file| (None, file))
            .collect();
        files.reverse();
        files.push((None, self.file.clone()));
        files.extend(
            clusters
                .include
                .iter()
                .map(|(key, file)| (Some(key), file.clone())),
        );

        let digests: Vec<Option<Digest>> = files
            .iter()
            .map(|(_, file)| tree.digest(&tree.file(file)?))
            .collect();
        let mut cache_key = Hasher::default();
        for ((_, file), digest) in files.iter().zip(&digests) {
            cache_key.add(file.as_str()).add(digest.unwrap_or_default());
        }
        cache
            .clusters
            .get(cache_key.add(clusters.digest).finish(), || {
                let mut layers = Vec::new();
                for ((include_key, file), digest) in files.iter().zip(digests) {
                    layers.push((include_key.cloned(), cache.layer(tree, file, digest)));
                }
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
    /// Drops what no fleet uses any more, or a walk through many commits would keep the clusters of every commit.
    pub fn drop_unused(&self) {
        self.clusters
            .retain(|cluster| Arc::strong_count(cluster) > 1);
        self.layers.retain(|layer| {
            layer
                .as_ref()
                .is_ok_and(|layer| Arc::strong_count(layer) > 1)
        });
        self.derived.retain(
            |made| matches!(made, Some((_, Value::Map(lets))) if Arc::strong_count(lets) > 1),
        );
    }

    /// `digest` is the hash of the file's content.
    pub fn layer(
        &self,
        tree: &Tree,
        file: &RepoPath,
        digest: Option<Digest>,
    ) -> Result<Arc<Layer>, Problem> {
        self.layers.get((file.clone(), digest), || {
            let text = tree.text(file)?;
            let value = (&yaml::parse(file.as_str(), &text)?).into();
            Ok(Arc::new(Layer {
                source: SourceFile::new(file, text),
                value,
            }))
        })
    }
}
