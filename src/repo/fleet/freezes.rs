//! The freezes that hold a unit, or one that has been removed.

use super::{Fleet, presence::without_suffix, unit::Unit};
use crate::{
    model::{
        id::{ClusterId, UnitId},
        path::RepoPath,
        time::Moment,
        value::Value,
    },
    repo::config::{
        cluster::Cluster,
        discover,
        freeze::{self, Freeze},
        yaml,
    },
};

impl Fleet {
    /// Of the freezes that hold `unit` now, the one that ends last, and whether it is on its cluster, stack or wave.
    pub fn freeze(&self, unit: &Unit, now: Moment) -> Option<(&'static str, Freeze)> {
        let freezes = [
            (
                "cluster",
                unit.cluster
                    .as_ref()
                    .and_then(|cluster| cluster.freeze.clone()),
            ),
            ("stack", unit.config.freeze.clone()),
            (
                "wave",
                self.config
                    .wave(unit.wave)
                    .and_then(|wave| wave.freeze.clone()),
            ),
        ];
        last_to_end(freezes, now)
    }

    /// Like `freeze`, for a unit that this fleet no longer has, and that was in `wave`.
    pub fn freeze_of_removed(
        &self,
        id: &UnitId,
        wave: &str,
        now: Moment,
    ) -> Option<(&'static str, Freeze)> {
        let folders: Vec<RepoPath> = self.folders_of(id).collect();
        let stack = self.config.stacks.iter().find(|stack| {
            folders
                .iter()
                .any(|folder| stack.path.captures(folder).is_some())
        });
        let is_of_a_cluster = stack.is_none() && without_suffix(id) != id.as_str();
        let of_cluster = if is_of_a_cluster {
            self.freeze_at(&ClusterId::new(without_suffix(id)))
        } else {
            None
        };
        let freezes = [
            ("cluster", of_cluster),
            ("stack", stack.and_then(|stack| stack.config.freeze.clone())),
            (
                "wave",
                self.config
                    .wave_named(wave)
                    .and_then(|wave| wave.freeze.clone()),
            ),
        ];
        last_to_end(freezes, now)
    }

    /// The freeze of a cluster, or if the cluster is gone, the freeze of the defaults files above its place.
    pub fn freeze_at(&self, id: &ClusterId) -> Option<Freeze> {
        if let Some(cluster) = self.clusters.get(id) {
            return cluster.freeze.clone();
        }
        let config = self.config.clusters.as_ref()?;
        let place = discover::base(&self.tree, config).join(id.as_str())?;
        let mut freezes = Vec::new();
        for folder in place
            .ancestors()
            .take_while(|folder| folder.below(&config.path.fixed).is_some())
        {
            let file = folder.child(config.defaults.as_ref()?);
            if self.tree.kind(&file).is_some() {
                match self
                    .tree
                    .text(&file)
                    .and_then(|text| yaml::parse(file.as_str(), &text))
                {
                    Ok(content) => freezes.extend(Freeze::of_doc(&Value::from(&content))),
                    Err(_) => freezes.push(Freeze {
                        until: None,
                        reason: Some(format!("{file} cannot be read")),
                    }),
                }
            }
        }
        freeze::longest(freezes)
    }

    /// The freeze that `old`, a unit of the fleet `before`, had from the files and entries that were removed along with
    /// it. Deleting a freeze in that way is no decision to end it.
    pub fn freeze_removed_with(&self, before: &Fleet, old: &Unit) -> Option<Freeze> {
        let of_cluster = old
            .cluster
            .as_ref()
            .and_then(|cluster| self.freeze_removed_with_cluster(cluster));
        let has_its_entry = self
            .config
            .stacks
            .iter()
            .any(|stack| stack.path.captures(&old.root).is_some());
        let of_stack = if has_its_entry {
            None
        } else {
            old.config.freeze.clone()
        };
        let removed_wave = before
            .config
            .wave(old.wave)
            .filter(|wave| self.config.wave_named(&wave.name).is_none());
        freeze::longest(
            [
                of_cluster,
                of_stack,
                removed_wave.and_then(|wave| wave.freeze.clone()),
            ]
            .into_iter()
            .flatten(),
        )
    }

    pub fn freeze_removed_with_cluster(&self, old: &Cluster) -> Option<Freeze> {
        let is_derived = old
            .merged_files()
            .all(|layer| Freeze::of_doc(&layer.value).is_none());
        if is_derived && !self.clusters.contains_key(&old.id) {
            return old.freeze.clone();
        }
        let gone = old.merged_files().filter(|layer| {
            self.tree
                .kind(&RepoPath::from_clean(layer.source.name.as_str()))
                .is_none()
        });
        freeze::longest(gone.filter_map(|layer| Freeze::of_doc(&layer.value)))
    }

    /// Like `freeze_removed_with`, for a unit that had gone from the fleet `before` already, while its cluster was
    /// still there.
    pub fn freeze_removed_with_cluster_of(&self, before: &Fleet, id: &UnitId) -> Option<Freeze> {
        self.freeze_removed_with_cluster(before.clusters.get(&ClusterId::new(without_suffix(id)))?)
    }
}

fn last_to_end(
    freezes: [(&'static str, Option<Freeze>); 3],
    now: Moment,
) -> Option<(&'static str, Freeze)> {
    let freezes = freezes
        .into_iter()
        .filter_map(|(on, freeze)| Some((on, freeze?)));
    freezes
        .filter(|(_, freeze)| freeze.holds_at(now))
        .max_by_key(|(_, freeze)| freeze.end())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::fleet;

    const CONFIG: &str = "version: 1
clusters: {path: 'c/{env}/{name}/cluster.yaml', defaults: _defaults.yaml}
stages: {app: {root: app}}";
    /// In 2027.
    const NOW: Moment = Moment(1_800_000_000);

    fn with(files: &[(&str, &str)]) -> Fleet {
        fleet(
            &[
                &[
                    ("fleetrun.yaml", CONFIG),
                    ("app/main.tf", ""),
                    ("c/dev/b/cluster.yaml", ""),
                ],
                files,
            ]
            .concat(),
        )
    }

    #[test]
    fn the_freeze_of_any_layer_holds() {
        for (defaults, cluster, is_frozen) in [
            ("frozen: true", "frozen: {until: 2020-01-01}", true),
            ("frozen: true", "frozen: false", true),
            (
                "frozen: {until: 2020-01-01}",
                "frozen: {reason: audit}",
                true,
            ),
            ("frozen: {until: 2099-01-01}", "frozen: null", true),
            ("frozen: false", "frozen: {}", true),
            ("frozen: {until: 2020-01-01}", "frozen: false", false),
        ] {
            let fleet = with(&[
                ("c/prod/_defaults.yaml", defaults),
                ("c/prod/a/cluster.yaml", cluster),
            ]);
            let unit = &fleet.units[&UnitId::new("prod/a:app")];
            assert_eq!(
                fleet.freeze(unit, NOW).is_some(),
                is_frozen,
                "{defaults} and {cluster}"
            );
        }
    }

    #[test]
    fn a_removed_cluster_is_frozen_by_the_defaults_above_its_place() {
        let fleet = with(&[("c/prod/_defaults.yaml", "frozen: true")]);
        let is_frozen = |id: &str| {
            fleet
                .freeze_of_removed(&UnitId::new(id), "all", NOW)
                .is_some()
        };
        assert_eq!(["prod/a:app", "dev/a:app"].map(is_frozen), [true, false]);
    }

    #[test]
    fn a_freeze_stays_if_it_was_derived_or_on_a_wave_that_is_deleted_too() {
        let derived = CONFIG.replace(
            "_defaults.yaml}",
            "_defaults.yaml, derive: {frozen: '{{ cluster.env == \"prod\" }}'}}",
        );
        let on_a_wave = format!(
            "{CONFIG}\nwaves: [{{name: prod, units: [prod/*], frozen: true}}, {{name: rest}}]"
        );
        for config in [derived, on_a_wave] {
            let before = with(&[("fleetrun.yaml", &config), ("c/prod/a/cluster.yaml", "")]);
            let old = &before.units[&UnitId::new("prod/a:app")];
            assert!(
                with(&[]).freeze_removed_with(&before, old).is_some(),
                "{config}"
            );
        }
    }

    #[test]
    fn a_freeze_that_is_deleted_with_its_cluster_stays_and_one_that_is_lifted_does_not() {
        let id = UnitId::new("prod/a:app");
        let by_itself = with(&[("c/prod/a/cluster.yaml", "frozen: true")]);
        assert!(
            with(&[])
                .freeze_removed_with(&by_itself, &by_itself.units[&id])
                .is_some()
        );
        let by_defaults = with(&[
            ("c/prod/_defaults.yaml", "frozen: true"),
            ("c/prod/a/cluster.yaml", ""),
        ]);
        assert!(
            with(&[("c/prod/_defaults.yaml", "")])
                .freeze_removed_with(&by_defaults, &by_defaults.units[&id])
                .is_none()
        );
    }
}
