//! The files from which version managers pick a tool.

use super::{reader::Reader, reads::Relevance};
use crate::{
    model::{digest::Digest, path::RepoPath},
    repo::{config::Tool, tree::Tree},
};

/// The version files of mise and asdf. Within one folder, a later file wins over an earlier one.
const SHARED_VERSION_FILES: [&str; 7] = [
    ".tool-versions",
    ".config/mise/config.toml",
    ".config/mise.toml",
    ".mise/config.toml",
    "mise/config.toml",
    "mise.toml",
    ".mise.toml",
];
pub const MISE_FRAGMENTS: &str = ".config/mise/conf.d";

/// Whether `folder` itself may hold a file that `count` counts.
pub fn may_pin_version(tree: &Tree, folder: &RepoPath) -> bool {
    let pins =
        |file: &RepoPath| file.name().contains("-version") || file.name().ends_with("mise.toml");
    tree.resolve(folder).path.as_ref() != Some(folder)
        || tree.inside(folder).any(pins)
        || ["mise", ".mise", ".config"]
            .iter()
            .any(|name| tree.under(&folder.child(name)).next().is_some())
}

/// Counts the files from which version managers would pick the tool in `folder`.
pub fn count(reader: &Reader<'_>, folder: &RepoPath, tool: Tool) {
    let nearest = |name: &'static str| {
        folder
            .ancestors()
            .map(move |above| above.child(name))
            .filter(|file| reader.tree.file(file).is_some())
    };
    let mut single_tool_files = vec![".terraform-version", ".opentofu-version"];
    if tool == Tool::Terragrunt {
        single_tool_files.push(".terragrunt-version");
    }
    for name in single_tool_files {
        if let Some(file) = nearest(name).next() {
            reader.content(&file);
        }
    }
    let fragments = folder.ancestors().flat_map(|above| {
        reader
            .tree
            .inside(&above.child(MISE_FRAGMENTS))
            .cloned()
            .collect::<Vec<_>>()
    });
    for file in SHARED_VERSION_FILES
        .into_iter()
        .flat_map(nearest)
        .chain(fragments)
    {
        // These files pin other tools too, so only the lines about this tool count.
        let text = reader.tree.text(&file).unwrap_or_default();
        let pins = |line: &&str| {
            line.contains("terraform") || line.contains("tofu") || line.contains(tool.program())
        };
        let lines: Vec<&str> = text
            .lines()
            .map(|line| line.split('#').next().unwrap_or(line).trim())
            .filter(pins)
            .collect();
        reader.note(&file, Relevance::Meaning, || {
            (!lines.is_empty()).then(|| Digest::of(lines.join("\n")))
        });
    }
}

/// The files of one folder that may pin `tool`, the strongest first. `fragments` are the files in `MISE_FRAGMENTS`.
pub fn by_precedence(tool: Tool, mut fragments: Vec<String>) -> Vec<String> {
    let [weakest, of_mise @ ..] = SHARED_VERSION_FILES;
    let mut files = vec![format!(".{}-version", plugin_name(tool))];
    files.extend(of_mise.into_iter().rev().map(str::to_owned));
    fragments.sort();
    files.extend(
        fragments
            .into_iter()
            .rev()
            .map(|name| format!("{MISE_FRAGMENTS}/{name}")),
    );
    files.push(weakest.into());
    files
}

fn plugin_name(tool: Tool) -> &'static str {
    if tool == Tool::Tofu {
        "opentofu"
    } else {
        tool.program()
    }
}

/// The version that a file of this `name` asks for, as it is written there.
pub fn pinned_in(name: &str, text: &str, tool: Tool) -> Result<Option<String>, String> {
    // mise may say where a tool comes from, as in `aqua:hashicorp/terraform`.
    let is_the_tool = |plugin: &str| {
        let last = plugin
            .rsplit([':', '/'])
            .next()
            .unwrap_or(plugin)
            .trim_start_matches("asdf-");
        last == plugin_name(tool) || last == tool.program()
    };
    let mut lines = text
        .lines()
        .map(|line| line.split('#').next().unwrap_or(line).split_whitespace());
    if name.ends_with(".toml") {
        let file: toml::Table = text
            .parse()
            .map_err(|error: toml::de::Error| error.message().to_owned())?;
        let tools = file
            .get("tools")
            .and_then(toml::Value::as_table)
            .into_iter()
            .flatten();
        let Some((_, entry)) = tools.into_iter().find(|(plugin, _)| is_the_tool(plugin)) else {
            return Ok(None);
        };
        let first = entry.get(0).unwrap_or(entry);
        match first.get("version").unwrap_or(first) {
            toml::Value::Float(_) | toml::Value::Integer(_) => {
                Err("the version must be in quotes".to_owned())
            }
            version => Ok(version.as_str().map(str::to_owned)),
        }
    } else if name == ".tool-versions" {
        Ok(lines.find_map(|mut words| {
            if is_the_tool(words.next()?) {
                words.next().map(str::to_owned)
            } else {
                None
            }
        }))
    } else {
        Ok(lines.find_map(|mut words| words.next().map(str::to_owned)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pin_is_found_in_each_way_of_writing_it() {
        for (name, text, expected) in [
            (".opentofu-version", "# why\n\n1.8.7\n", Some("1.8.7")),
            (
                ".tool-versions",
                "terraform 1.5.7\nopentofu 1.8.7 1.7.0 # why\n",
                Some("1.8.7"),
            ),
            (
                ".tool-versions",
                "# opentofu 1.8.7\nopentofu-ls 1.0.0\n",
                None,
            ),
            ("mise.toml", "[tools]\nopentofu = \"1.8.7\"", Some("1.8.7")),
            (
                "mise.toml",
                "tools.'aqua:opentofu/opentofu' = ['1.8', '1.7']",
                Some("1.8"),
            ),
            (
                "mise.toml",
                "[tools.opentofu]\nversion = '1.8.7'",
                Some("1.8.7"),
            ),
            ("mise.toml", "[env]\nopentofu = '1.8.7'", None),
        ] {
            assert_eq!(
                pinned_in(name, text, Tool::Tofu).unwrap().as_deref(),
                expected,
                "{text}"
            );
        }
        assert!(pinned_in("mise.toml", "[tools", Tool::Tofu).is_err());
        assert!(pinned_in("mise.toml", "tools.opentofu = 1.10", Tool::Tofu).is_err());
    }
}
