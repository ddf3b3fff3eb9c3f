//! What `local`, `include` and Terragrunt's own functions mean in one config file.

use std::collections::BTreeMap;

use super::{TerragruntFile, config_file, stack::VALUES_FILE};
use crate::{
    model::path::RepoPath,
    repo::hcl::{
        eval::{Eval, NamedValues, NoNames},
        location::{SourceLocation, locate},
        partial::{HOLE, Partial, TOP},
    },
};

impl TerragruntFile<'_> {
    fn local(&self, name: &str) -> Partial {
        let value = self
            .body
            .blocks_of("locals")
            .find_map(|block| block.body.get(name));
        self.locals.get(name, || {
            value.map_or(Partial::Failed, |value| self.eval().value(value))
        })
    }

    fn parent_folder(&self, arguments: &[Partial]) -> &RepoPath {
        let named = self
            .includes
            .iter()
            .find(|(label, ..)| arguments.first().and_then(Partial::exact) == Some(label));
        named
            .or(self.includes.first())
            .map_or(self.folder, |(_, folder, _)| folder)
    }

    fn find_in_parents(&self, name: &Partial, fallback: Option<&Partial>) -> Partial {
        let tree = self.shared.reader.tree;
        let Some(name) = name.exact() else {
            let within =
                |above: RepoPath| Partial::text(format!("{TOP}/{above}/{}", name.spelled()));
            return Partial::one_of(self.folder.ancestors().skip(1).map(within));
        };
        let mut candidates = self
            .folder
            .ancestors()
            .skip(1)
            .filter_map(|above| above.join(name));
        let found = candidates.find(|path| tree.file(path).is_some() || tree.is_folder(path));
        found
            .map(|path| Partial::absolute(&path))
            .or(fallback.cloned())
            .unwrap_or(Partial::Failed)
    }

    /// Counts the files that match, and gives their absolute paths.
    fn glob(&self, pattern: &str) -> Partial {
        let eval = self.eval_in_unit();
        let (base, rest) =
            pattern.split_at(pattern.rfind(TOP).map_or(0, |start| start + TOP.len_utf8()));
        let start = if base.is_empty() {
            Partial::absolute(self.folder).spelled()
        } else {
            base.into()
        };
        let found = eval.fileset(base, rest.trim_start_matches('/'));
        let count = |path: &Partial| {
            eval.each_file("a match", path, |file| {
                self.shared
                    .reader
                    .content(file)
                    .map_or(Partial::Failed, |_| Partial::Null)
            });
        };
        let Some(names) = found.items() else {
            let any_match = Partial::text(
                pattern
                    .replace("**/", "*")
                    .replace(['*', '?'], &HOLE.to_string()),
            );
            count(&any_match);
            return Partial::Unknown;
        };
        let paths: Vec<_> = names
            .iter()
            .map(|name| Partial::text(format!("{start}/{}", name.spelled())))
            .collect();
        for path in &paths {
            count(path);
        }
        Partial::list(paths)
    }

    fn read_config(&self, path: &Partial, default: Option<&Partial>) -> Partial {
        let tree = self.shared.reader.tree;
        self.eval_in_unit()
            .each_file("read_terragrunt_config()", path, |path| {
                let file = if tree.file(path).is_some() {
                    Some(path.clone())
                } else {
                    config_file(tree, path)
                };
                let Some(file) = file else {
                    return default.cloned().unwrap_or(Partial::Failed);
                };
                let (_, exposed) = self.shared.whole(&file, &file.parent());
                exposed
            })
    }
}

impl NamedValues for TerragruntFile<'_> {
    fn member(&self, name: &str, key: Option<&str>) -> Partial {
        match (name, key) {
            ("local", Some(key)) => self.local(key),
            ("local", None) => {
                let names = self
                    .body
                    .blocks_of("locals")
                    .flat_map(|block| &block.body.attributes);
                Partial::map(names.map(|local| (local.name.as_str(), self.local(&local.name))))
            }
            ("values", _) => {
                let reader = self.shared.reader;
                let file = self.folder.child(VALUES_FILE);
                if reader.content(&file).is_none() {
                    return Partial::Unknown;
                }
                let Ok(body) = reader.parse(&file) else {
                    return Partial::Unknown;
                };
                let all = Partial::Map(
                    Eval::new(reader, &NoNames, self.folder)
                        .attributes(&body)
                        .into(),
                );
                key.map_or(all.clone(), |key| all.get(key))
            }
            ("include", Some(key)) => {
                let by_label: BTreeMap<&str, &Partial> = self
                    .includes
                    .iter()
                    .map(|(label, _, value)| (label.as_str(), value))
                    .collect();
                if let Some(&labelled) = by_label.get(key) {
                    labelled.clone()
                } else if let Some(unlabelled) = by_label.get("") {
                    unlabelled.get(key)
                } else {
                    Partial::Unknown
                }
            }
            _ => Partial::Unknown,
        }
    }

    fn call(&self, function: &str, arguments: &[Partial]) -> Option<Partial> {
        let reader = self.shared.reader;
        let top = RepoPath::default();
        Some(match (function, arguments) {
            ("get_terragrunt_dir", _) => Partial::absolute(self.folder),
            ("get_original_terragrunt_dir" | "get_working_dir", _) => {
                Partial::absolute(self.shared.unit)
            }
            ("get_parent_terragrunt_dir", _) => Partial::absolute(self.parent_folder(arguments)),
            ("get_repo_root", _) => Partial::absolute(&top),
            ("get_path_from_repo_root", _) => Partial::text(self.folder.seen_from(&top)),
            ("get_path_to_repo_root", _) => Partial::text(top.seen_from(self.folder)),
            ("path_relative_to_include", _) => {
                Partial::text(self.folder.seen_from(self.parent_folder(arguments)))
            }
            ("path_relative_from_include", _) => {
                Partial::text(self.parent_folder(arguments).seen_from(self.folder))
            }
            ("find_in_parent_folders", []) => {
                self.find_in_parents(&Partial::text("terragrunt.hcl"), None)
            }
            ("find_in_parent_folders", [name, fallback @ ..]) => {
                name.each(|name| self.find_in_parents(name, fallback.first()))
            }
            ("read_terragrunt_config", [path, default @ ..]) => {
                self.read_config(path, default.first())
            }
            ("read_tfvars_file", [path]) => {
                self.eval_in_unit()
                    .each_file("read_tfvars_file()", path, |file| {
                        reader.content(file);
                        Partial::Unknown
                    })
            }
            ("mark_as_read", [path]) => {
                self.eval_in_unit()
                    .each_file("mark_as_read()", path, |file| {
                        reader
                            .content(file)
                            .map_or(Partial::Failed, |_| Partial::Null)
                    });
                path.clone()
            }
            ("mark_glob_as_read", [pattern]) => reader.through("mark_glob_as_read()", || {
                pattern.each(|pattern| self.glob(&pattern.spelled()))
            }),
            ("templatefile", [path, variables, ..]) if self.shared.is_generating.get() => {
                self.eval().template_file(path, variables, |_| true)
            }
            ("sops_decrypt_file", [path]) => {
                for eval in [self.eval(), self.eval_in_unit()] {
                    eval.file_function(function, std::slice::from_ref(path));
                }
                Partial::Unknown
            }
            ("get_env", [_, default]) => Partial::one_of([default.clone(), Partial::Unknown]),
            ("run_cmd", words) => {
                for word in words.iter().filter_map(Partial::exact) {
                    if let SourceLocation::Exact(script) = locate(word, self.folder) {
                        reader.through("run_cmd()", || reader.content(&script));
                    }
                }
                Partial::Unknown
            }
            _ => return None,
        })
    }
}
