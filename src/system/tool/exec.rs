//! Runs a person's own command in a unit's session, with their terminal.

use std::{
    ffi::OsString,
    fs, io,
    path::{Path, PathBuf},
    process::Stdio,
};

use itertools::Itertools;

use super::{
    UNATTENDED, process,
    session::{Errors, Session, cannot_run, failed, no_workdir},
};
use crate::{
    model::{digest::Digest, outcome::Diagnostic},
    repo::fleet::backend::StateAddress,
    rollout::inputs::command::ToolCommand,
    system::workdir::storage,
};

impl Session<'_> {
    /// A saved plan names its own backend, so it would change that backend's state whichever unit applies it.
    pub fn ensure_the_plan_is_for_this_unit(&self, given: &ToolCommand) -> Result<(), Diagnostic> {
        let Some(file) = given.applied_plan() else {
            return Ok(());
        };
        if self.note_of_plan(file).is_some_and(|note| !note.exists()) {
            return Err(Diagnostic::new(
                format!("{file} is no plan that `fleetrun exec` has saved for this unit"),
                "fix: name the unit that it was made for, or save a new one with `fleetrun exec UNIT -- plan -out=FILE`",
            ));
        }
        Ok(())
    }

    /// The file whose presence says that the plan in `file` was saved for this unit. `None` if there is no such plan, or
    /// if it is in Terragrunt's cache, which is the unit's own.
    fn note_of_plan(&self, file: &str) -> Option<PathBuf> {
        let content = fs::read(self.folder.join(file)).ok()?;
        let notes = self
            .tools
            .workdirs
            .storage
            .of("saved-plans", &storage::folder_name(&self.id));
        Some(notes.join(Digest::of(content).short()))
    }

    /// Returns the exit status.
    pub async fn exec(&self, given: &ToolCommand, address: &StateAddress) -> Result<u8, Errors> {
        let mut arguments = given.arguments.iter().map(OsString::from).collect_vec();
        // The person's own flags come later, and so win.
        if given.name() == "init" {
            arguments.splice(..1, self.init_arguments(address)?);
        } else if given.takes_variables() {
            arguments.splice(1..1, self.var_files.iter().cloned());
        }
        if !given.takes_variables() {
            let has_subcommand = given.name() == "providers"
                && arguments
                    .get(1)
                    .is_some_and(|word| !word.as_encoded_bytes().starts_with(b"-"));
            let after_name = given.name().split(' ').count() + usize::from(has_subcommand);
            let early_var_files = self.early_var_files(&given.name()).to_vec();
            arguments.splice(after_name..after_name, early_var_files);
        }
        // A person's own command is not tried twice.
        self.run_owed_init().await?;
        let mut command = self.tool_command(&self.in_unit_folder(&arguments));
        for (name, _) in UNATTENDED {
            command.env_remove(name);
        }
        command.stdin(Stdio::inherit());
        let program = command
            .as_std()
            .get_program()
            .to_string_lossy()
            .into_owned();
        let before = self.workdir.written().map_err(no_workdir)?;
        let status = process::run_attached(command)
            .await
            .map_err(|error| cannot_run(&program, error))?;
        self.save_states(&before)?;
        if let Some(note) = given.saved_plan().and_then(|file| self.note_of_plan(file)) {
            write_note(&note).map_err(failed("cannot note whose plan this is"))?;
        }
        let kept = if given.changes_resources() {
            self.workdir.keep_files_since(&before)
        } else {
            let plan_name = given.saved_plan().and_then(|file| file.rsplit('/').next());
            self.workdir.deliver_since(&before, plan_name)
        };
        kept.map_err(failed("cannot keep the files that the command wrote"))?;
        Ok(status)
    }
}

fn write_note(note: &Path) -> io::Result<()> {
    if let Some(folder) = note.parent() {
        fs::create_dir_all(folder)?;
    }
    fs::write(note, "")
}
