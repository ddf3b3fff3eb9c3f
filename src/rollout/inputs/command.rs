//! A command of the tool that `exec` is to run.

use anyhow::{Result, ensure};

const TAKE_VARIABLES: [&str; 7] = [
    "plan", "apply", "destroy", "refresh", "import", "console", "test",
];
/// Any other command may change the state, also one that a later tool adds.
const LEAVE_THE_STATE: [&str; 17] = [
    "console",
    "fmt",
    "force-unlock",
    "get",
    "graph",
    "init",
    "modules",
    "output",
    "plan",
    "providers",
    "show",
    "state list",
    "state pull",
    "state show",
    "validate",
    "version",
    "workspace list",
];
/// The flags of `apply` whose value may be the next argument.
const TAKE_A_VALUE: [&str; 10] = [
    "backup",
    "exclude",
    "lock-timeout",
    "parallelism",
    "replace",
    "state",
    "state-out",
    "target",
    "var",
    "var-file",
];

pub struct ToolCommand {
    /// As typed, without the tool's own name.
    pub arguments: Vec<String>,
}

impl ToolCommand {
    pub fn new(mut arguments: Vec<String>) -> Result<Self> {
        if arguments
            .first()
            .is_some_and(|first| ["tofu", "terraform", "terragrunt"].contains(&first.as_str()))
        {
            arguments.remove(0);
        }
        ensure!(
            arguments
                .first()
                .is_some_and(|first| !first.starts_with('-')),
            "the tool's command must come first\n  fix: write it after `--`, as in `fleetrun exec UNIT -- state list`"
        );
        Ok(Self { arguments })
    }

    /// Such as `import` or `state mv`. The other arguments may hold secrets.
    pub fn name(&self) -> String {
        let words = if ["state", "workspace"].contains(&self.arguments[0].as_str()) {
            2
        } else {
            1
        };
        itertools::join(self.arguments.iter().take(words), " ")
    }

    pub fn may_change_the_state(&self) -> bool {
        !LEAVE_THE_STATE.contains(&self.name().as_str())
    }

    pub fn changes_resources(&self) -> bool {
        ["apply", "destroy"].contains(&self.name().as_str())
    }

    /// The file in which the command saves a plan, as typed. The tool takes the last `-out`.
    pub fn saved_plan(&self) -> Option<&str> {
        if self.name() != "plan" {
            return None;
        }
        let mut file = None;
        let mut words = self.arguments.iter().map(String::as_str);
        while let Some(word) = words.next() {
            match word.split_once('=') {
                Some(("-out" | "--out", value)) => file = Some(value),
                None if word == "-out" || word == "--out" => file = words.next(),
                _ => {}
            }
        }
        file
    }

    /// The saved plan that the command applies, as typed.
    pub fn applied_plan(&self) -> Option<&str> {
        if self.name() != "apply" {
            return None;
        }
        let wants_a_value = |word: &str| {
            word.starts_with('-') && TAKE_A_VALUE.contains(&word.trim_start_matches('-'))
        };
        let is_a_file =
            |[before, word]: &&[String; 2]| !word.starts_with('-') && !wants_a_value(before);
        let [_, file] = self.arguments.array_windows().find(is_a_file)?;
        Some(file)
    }

    /// A saved plan has its variables in it.
    pub fn takes_variables(&self) -> bool {
        TAKE_VARIABLES.contains(&self.name().as_str()) && self.applied_plan().is_none()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn command(line: &str) -> ToolCommand {
        ToolCommand::new(line.split(' ').map(str::to_owned).collect()).unwrap()
    }

    #[test]
    fn only_commands_that_evaluate_the_code_get_variables() {
        for line in [
            "import a.b 7",
            "tofu console",
            "apply -target a.b -auto-approve",
            "apply -var x=1",
        ] {
            assert!(command(line).takes_variables(), "{line}");
        }
        for line in [
            "state mv a.b a.c",
            "output -raw x",
            "apply saved",
            "apply -no-color saved",
        ] {
            assert!(!command(line).takes_variables(), "{line}");
        }
    }

    #[test]
    fn only_the_flag_out_names_a_saved_plan() {
        for line in [
            "plan -var output=a -out=p",
            "plan -out q --out p",
            "plan -out=p -var out=a",
        ] {
            assert_eq!(command(line).saved_plan(), Some("p"), "{line}");
        }
        assert_eq!(command("plan -var out=a").saved_plan(), None);
    }

    #[test]
    fn a_command_that_is_not_known_may_change_the_state() {
        let changing = [
            "state rm a.b",
            "state",
            "taint a.b",
            "melt",
            "state list",
            "force-unlock 7",
        ];
        assert_eq!(
            changing.map(|line| command(line).may_change_the_state()),
            [true, true, true, true, false, false]
        );
    }
}
