//! What runs beside the tool for one unit: the user's hooks, and conftest.

use std::{ffi::OsString, fs};

use itertools::Itertools;
use serde::Deserialize;
use serde_json::Value as Json;

use super::session::{Errors, Session, Watch};
use crate::model::{
    outcome::{Diagnostic, Remark, RemarkKind},
    path::RepoPath,
};

const MAX_ERROR_LINES: usize = 40;

/// What a command is told, each as an environment variable.
#[derive(Default)]
pub struct Briefing {
    pub texts: Vec<(&'static str, String)>,
    /// These become private files, and the variable holds the path.
    pub files: Vec<(&'static str, String)>,
}

fn tail(text: &str) -> String {
    let text = console::strip_ansi_codes(text).replace('\t', "    ");
    let lines = text.lines().filter(|line| !line.trim().is_empty()).collect_vec();
    lines[lines.len().saturating_sub(MAX_ERROR_LINES)..].join("\n")
}

impl Session<'_> {
    /// Returns the Markdown that the command wrote to `$FLEETRUN_REPORT`.
    pub async fn hook(
        &self,
        name: &str,
        line: &str,
        briefing: &Briefing,
        watch: Watch<'_>,
    ) -> Result<Option<Remark>, Errors> {
        let words =
            self.bench.wrapper.iter().map(String::as_str).chain(["sh", "-ec", line]).map(OsString::from).collect_vec();
        let mut command = self.command(&words, &self.bench.home);
        let report = self.write("report.md", "")?;
        command.envs(briefing.texts.iter().cloned()).env("FLEETRUN_ROOT", &self.folder).env("FLEETRUN_REPORT", &report);
        for (variable, content) in &briefing.files {
            command.env(variable, self.write(&format!("{variable}.json"), content)?);
        }
        let finished = self.finish(command, watch).await?;
        if !finished.success {
            return Err(vec![Diagnostic::new(
                format!(
                    "`{name}` failed{}",
                    if name == "verify" || name == "after_apply" { ", after the plan was applied" } else { "" }
                ),
                format!("$ {}\n{}", line.trim(), tail(&(finished.stdout + &finished.stderr))),
            )]);
        }
        let note = String::from_utf8_lossy(&fs::read(&report).unwrap_or_default()).trim().to_owned();
        Ok((!note.is_empty()).then_some(Remark { kind: RemarkKind::Note, text: note }))
    }

    /// The plan is a policy's `input`, and `about` its `data.fleetrun`.
    pub async fn judge(&self, policies: &[RepoPath], plan: &str, about: &Json) -> Result<Vec<Remark>, Errors> {
        #[derive(Deserialize)]
        struct Verdict {
            failures: Option<Vec<Finding>>,
            warnings: Option<Vec<Finding>>,
        }
        #[derive(Deserialize)]
        struct Finding {
            msg: String,
        }
        let data = self.write("policy-data.json", serde_json::json!({"fleetrun": about}).to_string())?;
        let mut words = ["conftest", "test", "--all-namespaces", "--no-fail", "--output=json", "--data"]
            .map(OsString::from)
            .to_vec();
        words.extend([data.into(), self.write("policy-input.json", plan)?.into()]);
        words.extend(policies.iter().flat_map(|folder| ["--policy".into(), folder.to_string().into()]));
        let finished = self.finish(self.command(&words, &self.bench.top), &|_| {}).await?;
        let verdicts = serde_json::from_str::<Vec<Verdict>>(&finished.stdout).ok().filter(|_| finished.success);
        let verdicts =
            verdicts.ok_or_else(|| vec![Diagnostic::new("the policies could not be run", tail(&finished.stderr))])?;
        let remarks = |kind, findings: Option<Vec<Finding>>| {
            findings.into_iter().flatten().map(move |finding| Remark { kind, text: finding.msg })
        };
        let each = |verdict: Verdict| {
            remarks(RemarkKind::Denial, verdict.failures).chain(remarks(RemarkKind::Warning, verdict.warnings))
        };
        Ok(verdicts.into_iter().flat_map(each).sorted_by(|a, b| a.text.cmp(&b.text)).collect())
    }
}
