//! What runs beside the tool for one unit: the user's hooks, and conftest.

use std::{ffi::OsString, fs};

use itertools::Itertools;
use serde::Deserialize;
use serde_json::Value as Json;

use super::{
    process::IfStuck,
    session::{Errors, Session, Watch, failed, no_workdir},
};
use crate::{
    model::{
        outcome::{Diagnostic, Remark, RemarkKind},
        path::RepoPath,
    },
    system::workdir::storage,
};

const MAX_ERROR_LINES: usize = 40;

/// The environment variables that a hook is given.
#[derive(Default)]
pub struct HookEnv {
    pub texts: Vec<(&'static str, String)>,
    /// Each content is written to a private file, and the variable holds the path.
    pub files: Vec<(&'static str, String)>,
}

fn tail(text: &str) -> String {
    let text = console::strip_ansi_codes(text).replace('\t', "    ");
    let lines = text
        .lines()
        .filter(|line| !line.trim().is_empty())
        .collect_vec();
    lines[lines.len().saturating_sub(MAX_ERROR_LINES)..].join("\n")
}

impl Session<'_> {
    /// Returns the Markdown that the command wrote to `$FLEETRUN_REPORT`.
    pub async fn hook(
        &self,
        name: &str,
        line: &str,
        hook_env: &HookEnv,
        watch: Watch<'_>,
    ) -> Result<Option<Remark>, Errors> {
        let words = self
            .wrapper
            .iter()
            .map(String::as_str)
            .chain(["sh", "-ec", line])
            .map(OsString::from)
            .collect_vec();
        let mut command = self.command(&words, &self.home());
        let report = self.write("report.md", "")?;
        command
            .envs(hook_env.texts.iter().cloned())
            .env("FLEETRUN_ROOT", &self.folder)
            .env("FLEETRUN_REPORT", &report);
        command.env(
            "FLEETRUN_CHECKOUT",
            storage::real(&self.tools.workdirs.storage.top),
        );
        for (variable, content) in &hook_env.files {
            command.env(variable, self.write(&format!("{variable}.json"), content)?);
        }
        // Files that a `before_*` hook writes are for the tool. The files of other hooks are copied to the checkout.
        let is_for_people = !name.starts_with("before_");
        let before = if is_for_people {
            Some(self.workdir.written().map_err(no_workdir)?)
        } else {
            None
        };
        self.keep_line(format!("$ {name}"));
        let see = |is_stdout: bool, line: &str| {
            if is_stdout {
                watch(line);
                self.keep_line(line.to_owned());
            } else {
                self.log(line.to_owned());
            }
        };
        let finished = self.finish(command, IfStuck::Kill, see).await?;
        if let Some(before) = &before {
            let cannot_copy = || {
                failed(format!(
                    "cannot copy the files that `{name}` wrote to the checkout"
                ))
            };
            self.workdir
                .copy_to_checkout_since(before, &self.root)
                .map_err(cannot_copy())?;
            if name == "after_apply" {
                self.workdir
                    .keep_files_since(before)
                    .map_err(cannot_copy())?;
            }
        }
        if !finished.success {
            let when = if name == "verify" || name == "after_apply" {
                ", after the plan was applied"
            } else {
                ""
            };
            let output = self
                .workdir
                .with_real_paths(&tail(&format!("{}\n{}", finished.stdout, finished.stderr)));
            return Err(vec![Diagnostic::new(
                format!("`{name}` failed{when}"),
                format!("$ {}\n{output}", line.trim()),
            )]);
        }
        let note = String::from_utf8_lossy(&fs::read(&report).unwrap_or_default())
            .trim()
            .to_owned();
        Ok((!note.is_empty()).then_some(Remark {
            kind: RemarkKind::Note,
            text: note,
        }))
    }

    /// The plan is a policy's `input`, and `about` its `data.fleetrun`.
    pub async fn run_policies(
        &self,
        policies: &[RepoPath],
        plan: &str,
        about: &Json,
    ) -> Result<Vec<Remark>, Errors> {
        #[derive(Deserialize)]
        struct PolicyReport {
            failures: Option<Vec<PolicyFinding>>,
            warnings: Option<Vec<PolicyFinding>>,
        }
        #[derive(Deserialize)]
        struct PolicyFinding {
            msg: String,
        }
        let data = self.write(
            "policy-data.json",
            serde_json::json!({"fleetrun": about}).to_string(),
        )?;
        let mut words = [
            "conftest",
            "test",
            "--all-namespaces",
            "--no-fail",
            "--output=json",
            "--data",
        ]
        .map(OsString::from)
        .to_vec();
        words.extend([data.into(), self.write("policy-input.json", plan)?.into()]);
        words.extend(
            policies
                .iter()
                .flat_map(|folder| ["--policy".into(), folder.to_string().into()]),
        );
        let finished = self
            .finish(
                self.command(&words, &self.workdir.top()),
                IfStuck::Kill,
                |_, _| {},
            )
            .await?;
        let reports = match serde_json::from_str::<Vec<PolicyReport>>(&finished.stdout) {
            Ok(reports) if finished.success => reports,
            _ => {
                return Err(vec![Diagnostic::new(
                    "the policies could not be run",
                    tail(&finished.stderr),
                )]);
            }
        };
        let mut remarks = Vec::new();
        for report in reports {
            for failure in report.failures.unwrap_or_default() {
                remarks.push(Remark {
                    kind: RemarkKind::Denial,
                    text: failure.msg,
                });
            }
            for warning in report.warnings.unwrap_or_default() {
                remarks.push(Remark {
                    kind: RemarkKind::Warning,
                    text: warning.msg,
                });
            }
        }
        remarks.sort_by(|a, b| a.text.cmp(&b.text));
        Ok(remarks)
    }
}
