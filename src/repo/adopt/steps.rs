//! The command lines that one step of a pipeline stands for. Some steps take the tool's flags as inputs of their own.

use itertools::Itertools;
use serde_json::Value as Json;

use super::shell::{self, TOP};

/// The inputs of Azure Pipelines' tasks `TerraformTask` and `TerraformCLI`, each with the backend setting that it gives.
const BACKEND_INPUTS: [(&str, &str); 8] = [
    ("backendAzureRmResourceGroupName", "resource_group_name"),
    ("backendAzureRmStorageAccountName", "storage_account_name"),
    ("backendAzureRmContainerName", "container_name"),
    ("backendAzureRmKey", "key"),
    ("backendAWSBucketName", "bucket"),
    ("backendAWSKey", "key"),
    ("backendGCPBucketName", "bucket"),
    ("backendGCPPrefix", "prefix"),
];

pub fn scalar(value: &Json) -> Option<String> {
    match value {
        Json::String(text) => Some(shell::marked(text.trim())),
        Json::Number(_) | Json::Bool(_) => Some(value.to_string()),
        _ => None,
    }
}

/// Empty for a step that runs nothing that can be read.
pub fn commands(step: &Json) -> String {
    let scripts = [
        step,
        &step["run"],
        &step["run"]["command"],
        &step["script"],
        &step["bash"],
        &step["pwsh"],
        &step["powershell"],
        &step["command"],
        &step["cmd"],
        &step["with"]["command"],
        &step["inputs"]["script"],
        &step["inputs"]["inlineScript"],
    ];
    if let Some(script) = scripts.into_iter().find_map(Json::as_str) {
        return script.to_owned();
    }
    of_a_github_action(step)
        .or_else(|| of_an_azure_task(step))
        .or_else(|| of_a_cloud_build_step(step))
        .unwrap_or_default()
}

/// `dflook/terraform-plan`, `dflook/tofu-apply` and the like.
fn of_a_github_action(step: &Json) -> Option<String> {
    let (action, _version) = step["uses"].as_str()?.split_once('@')?;
    let (tool, command) = action.strip_prefix("dflook/")?.split_once('-')?;
    let input = |name: &str| scalar(&step["with"][name]);
    let flags = |name: &str, flag: &str, start: &str| {
        let listed = input(name).unwrap_or_default();
        let values = listed
            .split(['\n', ','])
            .map(str::trim)
            .filter(|value| !value.is_empty());
        values
            .map(|value| format!(" '-{flag}={start}{value}'"))
            .join("")
    };
    let top = format!("{TOP}/");
    let backend = flags("backend_config_file", "backend-config", &top)
        + &flags("backend_config", "backend-config", "");
    let folder = input("path").unwrap_or(".".into());
    let workspace = input("workspace").unwrap_or("default".into());
    let var_files = flags("var_file", "var-file", &top);
    Some(format!(
        "cd '{top}{folder}'\n{tool} init{backend}\n{tool} workspace select '{workspace}'\n{tool} {command}{var_files}"
    ))
}

fn of_an_azure_task(step: &Json) -> Option<String> {
    let task = step["task"].as_str()?;
    if !task.contains("TerraformTask") && !task.contains("TerraformCLI") {
        return None;
    }
    let input = |name: &str| scalar(&step["inputs"][name]).unwrap_or_default();
    let command = match input("command").as_str() {
        "" => "init".to_owned(),
        "custom" => input("customCommand"),
        "workspace" => format!(
            "workspace {} {}",
            scalar(&step["inputs"]["workspaceSubCommand"]).unwrap_or("select".into()),
            input("workspaceName")
        ),
        command => command.to_owned(),
    };
    let mut line = format!(
        "terraform {command} {}",
        input("commandOptions").replace('\n', " ")
    );
    for (name, setting) in BACKEND_INPUTS {
        let value = input(name);
        if command == "init" && !value.is_empty() {
            line += &format!(" '-backend-config={setting}={value}'");
        }
    }
    Some(line)
}

/// Its `name` is an image, whose program takes `args` unless there is an `entrypoint`.
fn of_a_cloud_build_step(step: &Json) -> Option<String> {
    let arguments = step["args"].as_array()?.iter().filter_map(scalar);
    let arguments = arguments.collect_vec();
    if let [flag, script] = arguments.as_slice()
        && flag.starts_with('-')
        && flag.ends_with('c')
    {
        return Some(script.clone());
    }
    let program = scalar(&step["entrypoint"]).or(scalar(&step["name"]))?;
    let words = arguments.iter().map(|word| format!(" '{word}'"));
    Some(program + &words.collect::<String>())
}
