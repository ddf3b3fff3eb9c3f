//! Turns a `Draft` into a `Unit`, by hashing everything in the repository that can change its plan into a fingerprint.

use std::{collections::BTreeSet, convert::Infallible, sync::Arc};

use super::{
    code::{Analyser, Code},
    unit::{Draft, Fingerprinted, Link, Need, Published, Unit},
};
use crate::{
    model::{
        digest::{Digest, Hasher},
        id::GitHubVariable,
        output::OutputNames,
        path::RepoPath,
        problem::Problem,
        value::Value,
    },
    repo::{
        config::{
            Config, Hooks, Wave,
            pattern::fill,
            setting::{RenderFailure, Setting, WrittenTemplate},
            template::{RUN_TIME, Scope},
        },
        hcl::{
            partial::{Fields, Partial},
            reader::Reader,
            reads::Reads,
            terraform::{self, Assignments},
        },
    },
};

impl Draft {
    pub fn finish(mut self, analyser: &Analyser<'_>) -> (Unit, Vec<Problem>) {
        let mut problems = Vec::new();
        let wave = self.wave(analyser.config).unwrap_or_else(|failure| {
            problems.push(self.blame(failure));
            None
        });
        let publishes = self.publishes().unwrap_or_else(|problem| {
            problems.push(problem);
            Vec::new()
        });
        let variables = self.preview(&self.config.vars, &mut problems);
        let visible = variables.filter_map(&|name, value| self.visible(name, value));

        let reader = analyser.reader();
        let assigned = assignments_in(&reader, &self.var_files, "`var_files`");
        let backend_assigned = assignments_in(&reader, &self.backend_files, "`backend_files`");
        let (var_file_reads, var_file_problems) = reader.finish();
        if self.code.wants_variables {
            let wave = analyser.config.wave(wave);
            self.code = self.exact_code(analyser, wave, &visible, &assigned, var_file_reads.digest);
        }
        let version_files = analyser.version_files(&self.root, self.tool);
        let pins = self
            .config
            .tool_version
            .as_ref()
            .map_or(version_files.digest, Digest::of);
        let [ignored, reads] =
            self.ignored_and_read(analyser, &self.code, wave, [var_file_reads, version_files]);

        let settings = self.settings(analyser.config, wave, visible, &mut problems);
        let mut hasher = Hasher::default();
        hasher.add(settings.digest());
        for files in &reads {
            hasher.add(files.digest);
        }
        let fingerprint = hasher.finish();

        let has_broken_doc = self
            .cluster
            .as_ref()
            .is_some_and(|cluster| !cluster.problems.is_empty())
            || self.each.as_ref().is_some_and(|file| file.layer.is_none());
        let broken = has_broken_doc || !problems.is_empty();
        // If the doc has errors, only those are reported: the unit's own problems probably follow from them.
        if has_broken_doc {
            problems.clear();
        }
        let has_unread_var_file = !var_file_problems.is_empty();
        let reads_unknown_state = self.code.reads_remote_state;
        problems.extend(
            var_file_problems
                .into_iter()
                .filter(|problem| !problem.is_error()),
        );
        let fingerprinted = Fingerprinted {
            draft: self,
            variables,
            assigned,
            backend_assigned,
            has_unread_var_file,
            reads_unknown_state,
            reads_without_an_order: false,
            settings,
            reads,
            ignored,
            wave,
            fingerprint,
            pins,
            publishes,
            broken,
        };
        (Unit(Arc::new(fingerprinted)), problems)
    }

    fn ignored_and_read(
        &self,
        analyser: &Analyser<'_>,
        code: &Code,
        wave: Option<usize>,
        beside_the_code: impl IntoIterator<Item = Arc<Reads>>,
    ) -> [Vec<Arc<Reads>>; 2] {
        let all = code
            .reads
            .iter()
            .cloned()
            .chain(beside_the_code)
            .chain(self.watched(analyser));
        let all = all.chain(wave.map(|position| analyser.files_of_wrapper(position)));
        let patterns = self
            .config
            .ignore
            .iter()
            .map(|pattern| fill(pattern, &self.captures))
            .collect::<Vec<_>>();
        let (ignored, reads): (Vec<_>, Vec<_>) = all
            .map(|reads| analyser.split_ignored(reads, &self.root, &patterns))
            .unzip();
        [ignored, reads].map(|list| {
            list.iter()
                .filter(|reads| !reads.files.is_empty())
                .cloned()
                .collect()
        })
    }

    /// Whether `finish` would make `earlier` again. This is only worked out for a cluster's stage with plain code, as
    /// those are the units that come in thousands.
    pub fn is_as(&self, earlier: &Unit, analyser: &Analyser<'_>) -> bool {
        are_one(&self.cluster, &earlier.cluster)
            && are_one(&self.stage, &earlier.stage)
            && are_one(&self.code.module, &earlier.code.module)
            && is_plain(&self.code)
            && is_plain(&earlier.code)
            && !earlier.broken
            && self.needs == earlier.needs
            && self.reads_the_same_as(earlier, analyser)
    }

    fn reads_the_same_as(&self, earlier: &Unit, analyser: &Analyser<'_>) -> bool {
        let code = if self.code.wants_variables
            && let Some(visible) = earlier.settings.get("vars")
        {
            let wave = analyser.config.wave(earlier.wave);
            self.exact_code(
                analyser,
                wave,
                visible,
                &Assignments::new(),
                Digest::default(),
            )
        } else {
            self.code.clone()
        };
        let version_files = analyser.version_files(&self.root, self.tool);
        let [ignored, reads] =
            self.ignored_and_read(analyser, &code, earlier.wave, [version_files]);
        is_plain(&code)
            && have_same_digests(&ignored, &earlier.ignored)
            && have_same_digests(&reads, &earlier.reads)
    }

    /// A setting's value, with whatever is known only at run time left pending.
    fn preview(&self, setting: &Setting, problems: &mut Vec<Problem>) -> Value {
        let value = setting.render_by(&mut |written| {
            let pending = || Some(Value::Pending(self.template_digest(written)));
            let rendered = if written.template.is_run_time() {
                pending()
            } else {
                written.render(&self.scope).unwrap_or_else(|failure| {
                    problems.push(self.blame(failure));
                    pending()
                })
            };
            Ok::<_, Infallible>(rendered)
        });
        value.unwrap_or_default().unwrap_or_default()
    }

    /// A `watch` pattern could be meant relative to fleetrun.yaml or to the unit's root, so both count.
    fn watched(&self, analyser: &Analyser<'_>) -> impl Iterator<Item = Arc<Reads>> {
        let patterns = self
            .config
            .watch
            .iter()
            .map(|pattern| fill(pattern, &self.captures));
        patterns.flat_map(|pattern| {
            [&analyser.config.home, &self.root].map(|from| analyser.watched(from, &pattern))
        })
    }

    fn settings(
        &self,
        config: &Config,
        wave: Option<usize>,
        vars: Value,
        problems: &mut Vec<Problem>,
    ) -> Value {
        let mut preview = |setting: &Setting| self.preview(setting, problems);
        let tool = if self.tool == self.config.tool {
            self.tool.to_string()
        } else {
            format!("{}+{}", self.tool, self.config.tool)
        };
        let mut settings = Value::map([
            ("root", Value::text(self.root.as_str())),
            ("tool", Value::text(tool)),
            (
                "wrapper",
                text_list(config.wrapper_of(wave).iter().map(String::as_str)),
            ),
            (
                "var_files",
                text_list(self.var_files.iter().map(RepoPath::as_str)),
            ),
            (
                "needs",
                Value::map(self.needs.iter().filter_map(Need::setting)),
            ),
            (
                "workspace",
                self.workspace
                    .as_ref()
                    .map(&mut preview)
                    .unwrap_or_default(),
            ),
            ("backend", preview(&self.config.backend)),
            ("vars", vars),
        ]);
        // The settings below are hashed only if set, so that a unit without them keeps the fingerprint that older ledgers hold.
        let Hooks {
            before_plan,
            after_plan,
            before_apply,
            after_apply,
        } = &self.config.hooks;
        let hooks = [
            ("before_plan", before_plan),
            ("after_plan", after_plan),
            ("before_apply", before_apply),
            ("after_apply", after_apply),
        ];
        for (name, command) in hooks {
            if let Some(command) = command.as_deref() {
                settings.set(&["hooks".into(), name.into()], Value::text(command));
            }
        }
        if let Some(version) = &self.config.tool_version {
            settings.set(&["tool_version".into()], Value::text(version.as_str()));
        }
        if !self.backend_files.is_empty() {
            settings.set(
                &["backend_files".into()],
                text_list(self.backend_files.iter().map(RepoPath::as_str)),
            );
        }
        let Some(wave) = config.wave(wave) else {
            return settings;
        };
        if let Some(azure) = wave.credentials.get("azure")
            && let Some(subscription) = azure.get("subscription_id")
            && !reads_phase(subscription)
        {
            settings.set(&["subscription_id".into()], preview(subscription));
        }
        let env = preview(&wave.env);
        if env.is_true() {
            settings.set(&["env".into()], env);
        }
        settings
    }

    fn publishes(&self) -> Result<Vec<Published>, Problem> {
        let text = |setting: &Setting| {
            self.render(setting, &self.scope)
                .map(|value| value.to_name())
        };
        let mut publishes = Vec::new();
        for entry in self.stage.iter().flat_map(|stage| &stage.publish) {
            if let Some(when) = &entry.when
                && !when
                    .holds(&self.scope)
                    .map_err(|failure| self.blame(failure))?
            {
                continue;
            }
            let environment = entry.environment.as_ref().map(text).transpose()?;
            let variable =
                GitHubVariable::new(&text(&entry.name)?, environment).map_err(|cause| {
                    entry
                        .at
                        .child("name")
                        .error(cause, "use letters, digits and `_`")
                        .about(&self.id)
                })?;
            publishes.push(Published {
                variable,
                output: entry.output.clone(),
                sensitive: entry.sensitive,
            });
        }
        Ok(publishes)
    }

    fn visible(&self, name: &str, value: &Value) -> Option<Value> {
        if self.has_unseen_code() {
            Some(value.clone())
        } else {
            self.variable(name)?.visible(value)
        }
    }

    /// Hashes a template that cannot be rendered yet: its source, and the repository's values that it reads.
    fn template_digest(&self, written: &WrittenTemplate) -> Digest {
        let mut hasher = Hasher::default();
        hasher.add(&*written.template.source);
        for read in written
            .template
            .reads
            .iter()
            .filter(|read| !RUN_TIME.iter().any(|name| read.path.starts(name)))
        {
            self.scope
                .at(&read.path)
                .unwrap_or(&Value::Pending(Digest::default()))
                .feed(&mut hasher);
        }
        hasher.finish()
    }

    fn exact_code(
        &self,
        analyser: &Analyser<'_>,
        wave: Option<&Wave>,
        visible: &Value,
        assigned: &Assignments,
        files: Digest,
    ) -> Arc<Code> {
        let external = self
            .config
            .external_vars
            .iter()
            .map(String::as_str)
            .chain(wave.into_iter().flat_map(Wave::tf_vars));
        let unknown: BTreeSet<&str> = self.passed_variables().chain(external).collect();
        let mut hasher = Hasher::default();
        hasher.add(visible.digest()).add(files);
        for name in &unknown {
            hasher.add(name);
        }
        analyser.code_with(&self.root, self.tool, hasher.finish(), || {
            let mut given: Fields = unknown
                .iter()
                .map(|name| ((*name).into(), Partial::Unknown))
                .collect();
            given.extend(
                assigned
                    .iter()
                    .map(|(name, (value, _))| (name.as_str().into(), value.clone())),
            );
            given.extend(
                visible
                    .entries()
                    .map(|(name, value)| (name.into(), value.into())),
            );
            given
        })
    }

    fn wave<'a>(&self, config: &'a Config) -> Result<Option<usize>, RenderFailure<'a>> {
        let has_each = config.stages.iter().any(|stage| stage.each.is_some());
        for (position, wave) in config.waves.iter().enumerate() {
            let is_listed = wave.stages.is_empty()
                || self
                    .stage
                    .as_ref()
                    .is_some_and(|stage| wave.stages.contains(&stage.name));
            let is_named = wave.units.is_empty()
                || wave
                    .units
                    .iter()
                    .any(|glob| glob.is_match(self.id.as_str()));
            if !is_listed || !is_named {
                continue;
            }
            if let Some(when) = &wave.when
                && !when.holds(&self.scope_for(when, has_each))?
            {
                continue;
            }
            return Ok(Some(position));
        }
        Ok(None)
    }

    /// A wave's `when` is evaluated for stages and stacks alike, so paths of the other kind read as null: `cluster.env`
    /// for a stack, and `stack.env` or `each.team` for a cluster's stage.
    fn scope_for(&self, when: &WrittenTemplate, has_each: bool) -> Scope {
        let reads = when.template.reads.iter().map(|read| &read.path);
        let mut foreign = Value::empty_map();
        let is_foreign = |name: &&str| {
            *name == "stack" || has_each && self.scope.at(&[(*name).to_owned()]).is_none()
        };
        let names = ["stack", "each"].into_iter().filter(is_foreign);
        for path in reads
            .filter(|path| self.cluster.is_none() || names.clone().any(|name| path.starts(name)))
        {
            foreign.set(path, self.scope.at(path).cloned().unwrap_or_default());
        }
        if self.cluster.is_none() {
            return Scope::of(Some(&foreign));
        }
        let mut scope = self.scope.clone();
        for name in names {
            scope = scope.with(name, foreign.get(name).cloned().unwrap_or_default());
        }
        scope
    }
}

/// What `files` set. A later file wins. `key` is the setting that lists the files.
fn assignments_in(reader: &Reader<'_>, files: &[RepoPath], key: &str) -> Assignments {
    files
        .iter()
        .flat_map(|file| reader.through(key, || terraform::var_file(reader, file)))
        .collect()
}

/// Whether both are present, and are the very same allocation.
fn are_one<T>(left: &Option<Arc<T>>, right: &Option<Arc<T>>) -> bool {
    matches!((left, right), (Some(left), Some(right)) if Arc::ptr_eq(left, right))
}

fn have_same_digests(left: &[Arc<Reads>], right: &[Arc<Reads>]) -> bool {
    left.iter()
        .map(|reads| reads.digest)
        .eq(right.iter().map(|reads| reads.digest))
}

fn is_plain(code: &Code) -> bool {
    code.problems.is_empty() && code.terragrunt.is_none() && !code.reads_remote_state
}

fn text_list<'a>(texts: impl Iterator<Item = &'a str>) -> Value {
    Value::list(texts.map(Value::text))
}

fn reads_phase(setting: &Setting) -> bool {
    setting
        .templates()
        .iter()
        .any(|written| written.template.reads_name("phase"))
}

impl Need {
    fn setting(&self) -> Option<(String, Value)> {
        let used = match &self.used {
            OutputNames::All => Value::text("every output"),
            OutputNames::These(names) if names.is_empty() => return None,
            OutputNames::These(names) => {
                Value::list(names.iter().map(|name| Value::text(name.as_str())))
            }
        };
        Some(match &self.link {
            Link::Passed { alias, .. } if !self.unit.as_str().ends_with(&**alias) => {
                (format!("{} as {alias}", self.unit), used)
            }
            Link::Passed { .. } => (self.unit.to_string(), used),
            Link::State => (format!("the state of {}", self.unit), used),
        })
    }
}
