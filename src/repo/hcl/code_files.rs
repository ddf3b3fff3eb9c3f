//! Which files of a folder are code. OpenTofu and Terraform load different files.

use super::{RepoPath, Tool};
use crate::repo::tree::Tree;

/// The files in `folder` that `tool` loads as code.
pub fn code_files(tree: &Tree, folder: &RepoPath, tool: Tool) -> Vec<RepoPath> {
    let is_code = |file: &&RepoPath| {
        let name = file.name();
        if name.starts_with('.') {
            return false;
        }
        let (plain, json) = name
            .strip_suffix(".json")
            .map_or((name, ""), |plain| (plain, ".json"));
        match plain.rsplit_once('.') {
            Some((stem, "tf")) => {
                tool != Tool::Tofu
                    || tree
                        .kind(&folder.child(&format!("{stem}.tofu{json}")))
                        .is_none()
            }
            Some((_, "tofu")) => tool != Tool::Terraform,
            _ => false,
        }
    };
    tree.inside(folder).filter(is_code).cloned().collect()
}
