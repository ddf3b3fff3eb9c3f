//! By default, setup-terraform and setup-opentofu put a script in the tool's place, and the tool beside it as `NAME-bin`.
//! The script prints all output twice, and dies at an interrupt before the tool has saved its state. So fleetrun
//! bypasses the script.

use std::{env, fs, io, os::unix::fs::symlink, path::Path};

use super::relay;
use crate::{model::digest::Digest, repo::config::Tool};

/// `path`, with a link to each such tool in front. The links are made below `scratch`.
pub fn bypassed(path: &str, scratch: &Path) -> io::Result<String> {
    let mut path = path.to_owned();
    for tool in [Tool::Tofu, Tool::Terraform] {
        let Some(found) = relay::find(tool, path.as_ref()) else {
            continue;
        };
        let real =
            env::current_dir()?.join(found.with_file_name(format!("{}-bin", tool.program())));
        if !real.is_file() {
            continue;
        }
        // The link's folder is the same in every run, since a Terragrunt config may read PATH.
        let folder = scratch
            .join("unwrapped")
            .join(Digest::of(real.as_os_str().as_encoded_bytes()).short());
        let link = folder.join(tool.program());
        if !link.exists() {
            fs::create_dir_all(&folder)?;
            symlink(real, link)?;
        }
        path = format!("{}:{path}", folder.display());
    }
    Ok(path)
}
