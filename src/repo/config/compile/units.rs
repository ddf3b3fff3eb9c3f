//! `stages` and `stacks`.

use std::sync::Arc;

use indexmap::IndexMap;
use itertools::Itertools;
use serde_json::Value as Json;

use super::{Compiler, numbered, steps};
use crate::{
    model::{
        id::StageName,
        key::KeyPath,
        text::{is_exact_version, suggest},
    },
    repo::config::{
        BLANK, Hooks, Publish, Stack, StackState, Stage, StageNeed, StageScope, Tool, UnitConfig,
        pattern::{Glob, Pattern},
        schema::{self, RawConfig},
        setting::Setting,
        source::At,
        template::RUN_TIME,
    },
};

struct RawUnitConfig<'a> {
    tool: Option<Tool>,
    tool_version: &'a Option<String>,
    vars: &'a IndexMap<String, Json>,
    backend: &'a IndexMap<String, Json>,
    watch: &'a [String],
    ignore: &'a [String],
    external_vars: &'a [String],
    tokens: &'a IndexMap<String, String>,
    hooks: &'a Hooks,
    verify: &'a Option<String>,
    manual: bool,
}

/// Stages and stacks each list these keys themselves, as serde cannot both flatten a struct and refuse unknown keys.
macro_rules! raw_unit_config {
    ($raw:ident) => {
        RawUnitConfig {
            tool: $raw.tool,
            tool_version: &$raw.tool_version,
            vars: &$raw.vars,
            backend: &$raw.backend,
            watch: &$raw.watch,
            ignore: &$raw.ignore,
            external_vars: &$raw.external_vars,
            tokens: &$raw.tokens,
            hooks: &$raw.hooks,
            verify: &$raw.verify,
            manual: $raw.manual,
        }
    };
}

fn files(patterns: &[String], at: &At, key: &str) -> Vec<(String, At)> {
    numbered(patterns, at, key)
        .map(|(pattern, at)| (pattern.clone(), at))
        .collect()
}

fn overlaid(below: &Setting, above: &Setting) -> Setting {
    let entries: IndexMap<&str, &Setting> = below.entries().chain(above.entries()).collect();
    Setting::Map(
        entries
            .into_iter()
            .map(|(key, value)| (key.to_owned(), value.clone()))
            .collect(),
    )
}

fn blanks(backend: &Setting, workspaces: &[Setting]) -> Vec<String> {
    let is_blank = |setting: &Setting| match setting {
        Setting::Fixed(value) => value.as_str().is_some_and(|text| text.contains(BLANK)),
        Setting::Template(written) => written.template.source.contains(BLANK),
        Setting::List(_) | Setting::Map(_) => false,
    };
    let mut keys = backend
        .entries()
        .filter(|(_, value)| is_blank(value))
        .map(|(key, _)| format!("backend.{key}"))
        .collect_vec();
    if workspaces.iter().any(is_blank) {
        keys.push("workspace".into());
    }
    keys
}

/// Notes the state's blanks in its config, and takes those that stand for files out of its lists.
fn without_blanks(mut state: StackState) -> StackState {
    let mut keys = blanks(&state.config.backend, &state.workspaces);
    for (key, files) in [
        ("var_files", &mut state.var_files),
        ("backend_files", &mut state.backend_files),
    ] {
        if files
            .extract_if(.., |(pattern, _)| pattern.contains(BLANK))
            .count()
            > 0
        {
            keys.push(key.into());
        }
    }
    if !keys.is_empty() {
        Arc::make_mut(&mut state.config).blanks = keys;
    }
    state
}

impl Compiler<'_> {
    fn unit_config(&mut self, raw: RawUnitConfig<'_>, file: &RawConfig, at: &At) -> UnitConfig {
        for (text, at) in numbered(raw.watch, at, "watch").chain(numbered(raw.ignore, at, "ignore"))
        {
            self.pattern(Glob::new(self.home, text), &at);
        }
        let tool_version = raw.tool_version.clone().or(file.tool_version.clone());
        if tool_version
            .as_deref()
            .is_some_and(|version| !is_exact_version(version))
        {
            let holder = if raw.tool_version.is_some() {
                at.clone()
            } else {
                At::top(&at.source)
            };
            let fix = "write all three numbers, as in 1.9.8";
            self.problems.push(
                holder
                    .child("tool_version")
                    .error("this is not an exact version", fix),
            );
        }
        UnitConfig {
            tool_version,
            not_after: Vec::new(),
            freeze: None,
            is_manual: raw.manual,
            blanks: Vec::new(),
            at: at.clone(),
            tool: raw.tool.or(file.tool).unwrap_or_default(),
            vars: self.settings(raw.vars, &at.child("vars"), &[]),
            // `needs` is forbidden here, since a unit's state must be found without running another unit first.
            backend: self.settings(raw.backend, &at.child("backend"), &["needs"]),
            watch: raw.watch.to_vec(),
            ignore: raw.ignore.to_vec(),
            external_vars: file
                .external_vars
                .iter()
                .chain(raw.external_vars)
                .chain(raw.tokens.keys())
                .cloned()
                .collect(),
            tokens: raw.tokens.clone().into_iter().collect(),
            hooks: raw.hooks.clone(),
            verify: raw.verify.clone(),
        }
    }

    pub(super) fn stage(
        &mut self,
        name: &str,
        raw: &schema::RawStage,
        file: &RawConfig,
        at: At,
    ) -> Option<Stage> {
        if name.is_empty() || name.contains([':', '/']) {
            self.problems.push(at.error(
                "a stage's name is part of unit ids, so it cannot hold `:` or `/`",
                "rename it",
            ));
        }
        let needs: Vec<StageNeed> = numbered(&raw.needs, &at, "needs")
            .filter_map(|(need, at)| self.need(need, file, at))
            .collect();
        for need in needs.iter().duplicates_by(|need| &need.alias) {
            self.problems.push(need.at.error(
                format!("two needs are called `{}`", need.alias),
                "give one another name with `as`",
            ));
        }
        let mut config = self.unit_config(raw_unit_config!(raw), file, &at);
        self.report_unknown_needs(&config.vars, &needs);
        let workspace = raw
            .workspace
            .as_deref()
            .and_then(|text| self.setting(&text.into(), &at.child("workspace"), &["needs"]));
        config.blanks = blanks(&config.backend, workspace.as_slice());
        let root = self.required(&raw.root, &at, "root")?;
        Some(Stage {
            name: StageName::new(name),
            root: self.path(root, &at.child("root"))?,
            scope: raw.scope,
            each: self.each(raw, &at.child("each")),
            needs,
            workspace,
            config: Arc::new(config),
            when: self.expression(raw.when.as_ref(), at.child("when")),
            spread: self.spread(raw, at.child("spread")),
            publish: numbered(&raw.publish, &at, "publish")
                .filter_map(|(entry, at)| self.publish(entry, at))
                .collect(),
        })
    }

    /// Reports each `needs.NAME` that `vars` reads and the stage does not list.
    fn report_unknown_needs(&mut self, vars: &Setting, needs: &[StageNeed]) {
        let aliases: Vec<&str> = needs.iter().map(|need| need.alias.as_str()).collect();
        for written in vars.templates() {
            for read in &written.template.reads {
                if read.path.starts("needs")
                    && let Some(alias) = read.path.get(1)
                    && !aliases.contains(&alias.as_str())
                {
                    let message = format!("`needs.{alias}` is not among this stage's needs");
                    let fix = format!(
                        "add it to `needs`, or {}",
                        suggest(alias, aliases.iter().copied())
                    );
                    self.problems.push(written.at.error(message, fix));
                }
            }
        }
    }

    pub(super) fn known_stage<'f>(
        &mut self,
        name: &str,
        file: &'f RawConfig,
        at: &At,
    ) -> Option<&'f schema::RawStage> {
        let unknown = || {
            at.error(
                format!("no stage is called `{name}`"),
                suggest(name, file.stages.keys().map(String::as_str)),
            )
        };
        self.keep(file.stages.get(name).ok_or_else(unknown))
    }

    fn need(&mut self, raw: &schema::RawNeed, file: &RawConfig, at: At) -> Option<StageNeed> {
        let (stage, of, alias) = match raw {
            schema::RawNeed::Stage(stage) => (stage, None, None),
            schema::RawNeed::Detailed(need) => (&need.stage, need.of.as_ref(), need.alias.as_ref()),
        };
        if self.known_stage(stage, file, &at)?.scope == StageScope::Fleet && of.is_some() {
            self.problems.push(at.error(
                format!("`{stage}` runs once, so there is no cluster to pick"),
                "remove `of`",
            ));
        }
        let of = self.expression(of, at.child("of"));
        Some(StageNeed {
            stage: StageName::new(stage.as_str()),
            of,
            alias: alias.unwrap_or(stage).clone(),
            at,
        })
    }

    pub(super) fn stack(
        &mut self,
        raw: &schema::RawStack,
        file: &RawConfig,
        at: At,
    ) -> Option<Stack> {
        let config = Arc::new(UnitConfig {
            freeze: self.freeze(raw.frozen.as_ref(), &at.child("frozen")),
            not_after: raw.not_after.clone(),
            ..self.unit_config(raw_unit_config!(raw), file, &at)
        });
        for written in config.vars.templates() {
            self.forbid(written, &["needs"]);
        }
        let workspaces = match &raw.workspace {
            None => &[],
            Some(schema::Workspaces::One(name)) => std::slice::from_ref(name),
            Some(schema::Workspaces::Many(names)) => names.as_slice(),
        };
        let workspace =
            |name: &String| self.setting(&name.as_str().into(), &at.child("workspace"), &["needs"]);
        let shared = StackState {
            name: None,
            var_files: files(&raw.var_files, &at, "var_files"),
            backend_files: files(&raw.backend_files, &at, "backend_files"),
            workspaces: workspaces.iter().filter_map(workspace).collect(),
            config: config.clone(),
        };
        let states = self.states(&raw.states, shared, &at);
        let home = self.home;
        let exclude = numbered(&raw.exclude, &at, "exclude")
            .filter_map(|(text, at)| self.pattern(Glob::new(home, text), &at))
            .collect();
        let path = self.required(&raw.path, &at, "path")?;
        let path = self.pattern(Pattern::new(home, path), &at.child("path"))?;
        Some(Stack {
            path,
            exclude,
            is_without_backend: raw.without_backend,
            after: raw.after.clone(),
            setup: steps(&raw.setup),
            config,
            states,
        })
    }

    fn states(
        &mut self,
        rows: &[schema::RawState],
        shared: StackState,
        at: &At,
    ) -> Vec<StackState> {
        if rows.is_empty() {
            return vec![without_blanks(shared)];
        }
        if shared.workspaces.len() > 1 {
            let message = "a list of workspaces and `states` both make units";
            self.problems.push(
                at.child("workspace")
                    .error(message, "give each row its `workspace`"),
            );
        }
        for (row, at) in numbered(rows, at, "states").duplicates_by(|(row, _)| &row.name) {
            self.problems.push(at.error(
                format!("two states are called `{}`", row.name),
                "rename one",
            ));
        }
        numbered(rows, at, "states")
            .map(|(row, at)| without_blanks(self.state(row, &shared, &at)))
            .collect()
    }

    fn state(&mut self, row: &schema::RawState, shared: &StackState, at: &At) -> StackState {
        if row.name.is_empty() || row.name.contains([':', '/']) {
            let message =
                "a state's name is part of a unit's id, so it cannot be empty, or hold `:` or `/`";
            self.problems
                .push(at.child("name").error(message, "rename it"));
        }
        let mut state = shared.clone();
        state.name = Some(row.name.clone());
        state
            .var_files
            .extend(files(&row.var_files, at, "var_files"));
        state
            .backend_files
            .extend(files(&row.backend_files, at, "backend_files"));
        if let Some(name) = &row.workspace {
            state.workspaces = Vec::from_iter(self.setting(
                &name.as_str().into(),
                &at.child("workspace"),
                &["needs"],
            ));
        }
        let config = Arc::make_mut(&mut state.config);
        config.backend = overlaid(
            &config.backend,
            &self.settings(&row.backend, &at.child("backend"), &["needs"]),
        );
        config.vars = overlaid(
            &config.vars,
            &self.settings(&row.vars, &at.child("vars"), &["needs"]),
        );
        state
    }

    fn each(&mut self, raw: &schema::RawStage, at: &At) -> Option<Pattern> {
        let pattern = self.pattern(Pattern::new(self.home, raw.each.as_ref()?), at)?;
        let (cause, fix) = if raw.scope != StageScope::Fleet {
            (
                "this stage runs for each cluster already",
                "give it `scope: fleet`",
            )
        } else if pattern.names().next().is_none() {
            (
                "nothing here gives each unit a name",
                "capture one, as in teams/{team}.yaml",
            )
        } else if pattern.names().any(|name| name == "doc") {
            (
                "`each.doc` is the file's content",
                "give this capture another name",
            )
        } else {
            return Some(pattern);
        };
        self.problems.push(at.error(cause, fix));
        None
    }

    fn spread(&mut self, raw: &schema::RawStage, at: At) -> Option<KeyPath> {
        let written = self.expression(raw.spread.as_ref(), at.clone())?;
        let not_a_path = || {
            at.error(
                "`spread` takes a plain path",
                "write one such as `inputs`, or `doc`",
            )
        };
        self.keep(written.template.path().cloned().ok_or_else(not_a_path))
    }

    fn publish(&mut self, raw: &schema::RawPublish, at: At) -> Option<Publish> {
        if raw.name.is_empty() || raw.output.is_empty() {
            self.problems.push(at.error(
                "`name` or `output` is empty",
                "name the variable and the output that it takes",
            ));
        }
        let mut text = |text: &str, key| self.setting(&text.into(), &at.child(key), &RUN_TIME);
        Some(Publish {
            environment: raw
                .environment
                .as_ref()
                .and_then(|name| text(name, "environment")),
            name: text(&raw.name, "name")?,
            output: raw.output.clone(),
            sensitive: raw.sensitive,
            when: self.expression(raw.when.as_ref(), at.child("when")),
            at,
        })
    }
}
