//! Whether a unit that the fleet lacks is really gone.

use super::{Fleet, each};
use crate::{
    model::{
        id::{ClusterId, StageName, UnitId},
        path::RepoPath,
    },
    repo::{config::discover, tree::FileKind},
};

impl Fleet {
    /// False for a unit that is only left out by `exclude`, or whose files may exist but cannot be read. Such a unit
    /// may still be in use, and must never be destroyed.
    pub fn has_removed(&self, id: &UnitId) -> bool {
        !self.units.contains_key(id)
            && !self.excludes(id)
            && !self
                .folders_of(id)
                .any(|folder| self.may_be_a_stack(&folder))
            && !self.may_be_a_cluster(without_suffix(id))
            && !self.may_have_a_file(id)
    }

    /// Whether `id` is of a stage with `each`, and its file may exist without being read.
    fn may_have_a_file(&self, id: &UnitId) -> bool {
        let Some((stage_name, _)) = id.as_str().split_once(':') else {
            return false;
        };
        let Some(stage) = self.config.stage(&StageName::new(stage_name)) else {
            return false;
        };
        let Some(pattern) = &stage.each else {
            return false;
        };
        self.is_out_of_sight(&pattern.fixed)
            || each::misnamed(&self.tree, pattern)
                .any(|(_, meant)| meant.unit_id(&stage.name) == *id)
    }

    /// The cluster that a removed unit was a stage of, or else the unit itself.
    pub fn cluster_of_removed<'a>(&self, id: &'a UnitId) -> &'a str {
        let is_a_stack = self.folders_of(id).any(|folder| {
            self.config
                .stacks
                .iter()
                .any(|stack| stack.path.captures(&folder).is_some())
        });
        let is_of_each = self
            .config
            .stage(&StageName::new(without_suffix(id)))
            .is_some();
        if is_a_stack || is_of_each {
            id.as_str()
        } else {
            without_suffix(id)
        }
    }

    /// Whether a stack's `exclude` leaves the unit out.
    pub fn excludes(&self, id: &UnitId) -> bool {
        let mut globs = self.config.stacks.iter().flat_map(|stack| &stack.exclude);
        let is_covered = globs.any(|glob| self.folders_of(id).any(|folder| glob.covers(&folder)));
        !self.units.contains_key(id) && (is_covered || self.left_out.excluded.contains(id))
    }

    /// The folders that `id` may name: with and without its `:suffix`, since a folder's name may itself hold a colon.
    pub(super) fn folders_of(&self, id: &UnitId) -> impl Iterator<Item = RepoPath> {
        [id.as_str(), without_suffix(id)]
            .into_iter()
            .filter_map(|folder| self.config.home.join(folder))
    }

    /// Whether `folder` cannot be read well enough to tell.
    pub fn may_be_a_stack(&self, folder: &RepoPath) -> bool {
        self.left_out.unreadable.contains(folder)
            || folder
                .ancestors()
                .any(|above| self.unreadable_stacks.contains(&above))
            || self.is_out_of_sight(folder)
    }

    fn may_be_a_cluster(&self, id: &str) -> bool {
        if self.clusters.contains_key(&ClusterId::new(id)) {
            return false;
        }
        let Some(config) = &self.config.clusters else {
            return false;
        };
        let base = discover::base(&self.tree, config);
        let Some(folder) = base.join(id) else {
            return false;
        };
        let holder = if config.named_by_folder {
            folder.clone()
        } else {
            folder.parent()
        };
        let mut misnamed = self
            .tree
            .inside(&holder)
            .filter_map(|file| discover::misnamed(file, &base, config));
        self.is_out_of_sight(&folder) || misnamed.any(|cluster| cluster.id.as_str() == id)
    }

    /// Whether `folder` is in a submodule or behind a link, where units are not looked for. False if the link resolves
    /// and the folder is gone from its target.
    fn is_out_of_sight(&self, folder: &RepoPath) -> bool {
        let resolved = self.tree.resolve(folder);
        let is_submodule = resolved
            .through
            .iter()
            .any(|entry| self.tree.kind(entry) == Some(FileKind::Submodule));
        is_submodule
            || !resolved.through.is_empty()
                && (resolved.path.is_none() || self.tree.is_folder(folder))
    }
}

/// The id without its `:stage` or `:variant`.
pub(super) fn without_suffix(id: &UnitId) -> &str {
    id.as_str()
        .rsplit_once(':')
        .map_or(id.as_str(), |(start, _)| start)
}
