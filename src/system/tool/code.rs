//! The code that a plan was made from, with what `init` has downloaded and what Terragrunt has generated.

use std::{
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, anyhow};

use super::{modules, relay, session::Session};
use crate::{
    repo::{
        config::Tool,
        fleet::unit::Unit,
        hcl::{
            flow::Modules,
            syntax::{self, HclBlock},
        },
        tree,
    },
    system::workdir,
};

impl Session<'_> {
    /// The folder in which the last plan ran. Terragrunt runs it in its cache.
    pub(super) fn planned_in(&self) -> PathBuf {
        if self.tool != Tool::Terragrunt {
            return self.folder.clone();
        }
        if let Ok(noted) = fs::read_to_string(relay::working_folder(&self.plan_file())) {
            return noted.into();
        }
        let backend_file = workdir::backend_file(&self.folder);
        let initialised = backend_file
            .as_deref()
            .and_then(Path::parent)
            .and_then(Path::parent);
        initialised.unwrap_or(&self.folder).to_owned()
    }

    /// After a plan. The code of a remote root is known only once it has been downloaded.
    pub fn has_ephemeral_variables(&self, unit: &Unit) -> bool {
        match &unit.code.module {
            Some(module) => module.variables.values().any(|variable| variable.ephemeral),
            None => blocks_in(&self.planned_in()).is_ok_and(|blocks| {
                blocks
                    .iter()
                    .any(|block| block.kind == "variable" && block.body.is_true("ephemeral"))
            }),
        }
    }

    pub fn planned_code(&self) -> Result<Modules> {
        let mut code = Modules::new();
        for (key, folder) in modules::folders_by_key(&self.planned_in()) {
            // The manifest keeps the modules that earlier runs called.
            if folder.exists() {
                code.insert(
                    key,
                    blocks_in(&folder)
                        .with_context(|| format!("cannot read {}", folder.display()))?,
                );
            }
        }
        Ok(code)
    }
}

fn blocks_in(folder: &Path) -> Result<Vec<HclBlock>> {
    let mut blocks = Vec::new();
    for entry in fs::read_dir(folder)? {
        let file = entry?.path();
        let name = file.file_name().unwrap_or_default().to_string_lossy();
        let is_code = [".tf", ".tofu"]
            .iter()
            .any(|end| name.trim_end_matches(".json").ends_with(end));
        if is_code && !name.starts_with('.') && file.is_file() {
            let body = tree::text_of(&name, fs::read(&file).map(Some))
                .and_then(|text| syntax::parse(&name, &text));
            blocks.extend(
                body.map_err(|problem| anyhow!("{}: {}", problem.place, problem.message))?
                    .blocks,
            );
        }
    }
    Ok(blocks)
}
