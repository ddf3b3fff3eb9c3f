//! The functions that read files.

use std::sync::Arc;

use globset::GlobBuilder;

use super::Eval;
use crate::{
    model::{digest::Digest, path::RepoPath},
    repo::hcl::{
        location::{SourceLocation, locate},
        partial::{HOLE, Partial, TOP},
        reads::Relevance,
        syntax,
    },
};

impl Eval<'_> {
    /// Calls `read` for each file that `path` may be. If part of the path is unknown, every file that could match
    /// counts as read.
    pub fn each_file(
        &self,
        function: &str,
        path: &Partial,
        read: impl FnMut(&RepoPath) -> Partial,
    ) -> Partial {
        self.each_possible(function, path, read, |file| {
            self.reader.content(file);
        })
    }

    /// Calls `read` for each path that is known, and `count_candidate` for each file that a partly known path may be.
    fn each_possible(
        &self,
        function: &str,
        path: &Partial,
        mut read: impl FnMut(&RepoPath) -> Partial,
        count_candidate: impl Fn(&RepoPath),
    ) -> Partial {
        self.reader.names_files.set(true);
        path.each(
            |choice| match (choice, locate(&choice.spelled(), self.folder)) {
                (Partial::Failed | Partial::Null, _) => Partial::Failed,
                (_, SourceLocation::Exact(file)) => self.reader.through(function, || read(&file)),
                (_, SourceLocation::Somewhere { folder, start, end }) => {
                    self.reader.wants_variables.set(true);
                    if start.is_empty() {
                        self.reader.note_unknown_part(&folder, &end);
                    }
                    let scope = folder.child(&format!("{start}**{end}"));
                    let step = format!(
                        "{function} with a path that is not known, so all of {scope} counts"
                    );
                    self.reader.guess(&step, || {
                        for (name, file) in self.reader.list(&folder) {
                            if name.starts_with(&start) && name.ends_with(&end) {
                                count_candidate(&file);
                            }
                        }
                    });
                    Partial::Unknown
                }
                (_, SourceLocation::Outside) => Partial::Unknown,
            },
        )
    }

    pub(super) fn decode_file(&self, function: &str, path: &Partial) -> Partial {
        let read = |file: &RepoPath| self.reader.data(file);
        self.each_possible(&format!("{function}(file())"), path, read, |file| {
            read(file);
        })
    }

    pub fn file_function(&self, function: &str, arguments: &[Partial]) -> Option<Partial> {
        let reader = self.reader;
        let step = || format!("{function}()");
        let is_whole = |text: &String| !text.contains(char::REPLACEMENT_CHARACTER);
        let text = |file: &RepoPath| {
            reader
                .content(file)
                .map(|real| reader.tree.text(&real).ok().filter(is_whole))
        };
        Some(match (function, arguments) {
            ("file", [path]) => self.each_file(&step(), path, |file| match text(file) {
                Some(text) => text.map_or(Partial::Unknown, Partial::text),
                None => Partial::Failed,
            }),
            // The result is left unknown: ignored and generated files may exist on disk although the tree lacks them.
            (
                "fileexists" | "filebase64" | "filemd5" | "filesha1" | "filesha256" | "filesha512"
                | "filebase64sha256" | "filebase64sha512" | "sops_decrypt_file",
                [path],
            ) => self.each_file(&step(), path, |file| {
                reader.content(file);
                Partial::Unknown
            }),
            ("templatefile", [path, variables, ..]) => {
                // A template may call `file` in turn.
                self.template_file(path, variables, |text| text.contains("file"))
                    .each(|_| Partial::Unknown)
            }
            ("fileset", [_, _]) => reader.through(&step(), || {
                Partial::combine(arguments, |chosen| {
                    self.fileset(&chosen[0].spelled(), &chosen[1].spelled())
                })
            }),
            ("abspath", [path]) => path.each(|choice| self.absolute_path(choice)),
            _ => return None,
        })
    }

    /// What `abspath` gives for one choice of its argument.
    fn absolute_path(&self, path: &Partial) -> Partial {
        if *path == Partial::Failed {
            return Partial::Failed;
        }
        let text = path.spelled();
        if text.starts_with(['/', TOP, HOLE]) && text.contains(HOLE) {
            return path.clone();
        }
        match locate(&text, self.folder) {
            SourceLocation::Exact(exact) => Partial::absolute(&exact),
            SourceLocation::Somewhere { .. } => Partial::text(format!(
                "{}/{text}",
                Partial::absolute(self.folder).spelled()
            )),
            SourceLocation::Outside => path.clone(),
        }
    }

    /// Evaluates the template only if its text `is_wanted`.
    pub fn template_file(
        &self,
        path: &Partial,
        variables: &Partial,
        is_wanted: impl Fn(&str) -> bool,
    ) -> Partial {
        self.each_file("templatefile()", path, |file| {
            let text = self
                .reader
                .content(file)
                .and_then(|real| self.reader.tree.text(&real).ok());
            let template = text
                .filter(|text| is_wanted(text))
                .and_then(|text| syntax::parse_template(&text));
            let mut eval = Eval {
                names: &TemplateNames(variables),
                bound: Vec::new(),
                ..*self
            };
            template.map_or(Partial::Unknown, |template| eval.value(&template))
        })
    }

    pub fn fileset(&self, base: &str, pattern: &str) -> Partial {
        let reader = self.reader;
        reader.names_files.set(true);
        let note = |path: &RepoPath| reader.note(path, Relevance::Name, || Some(Digest::default()));
        let (fixed, _) = pattern
            .split_once(['*', '?', '[', '{', '\\'])
            .unwrap_or((pattern, ""));
        let (fixed, wild) = pattern.split_at(fixed.rfind('/').map_or(0, |slash| slash + 1));
        let glob = if wild.contains(HOLE) {
            None
        } else {
            GlobBuilder::new(wild).literal_separator(true).build().ok()
        };
        let start = if base.is_empty() {
            fixed.to_owned()
        } else {
            format!("{base}/{fixed}")
        };
        match (locate(&start, self.folder), locate(base, self.folder), glob) {
            (SourceLocation::Exact(folder), SourceLocation::Exact(base), Some(glob)) => {
                let glob = glob.compile_matcher();
                let mut found = reader.list(&folder);
                found.retain(|(name, _)| glob.is_match(name));
                found.sort();
                for (_, path) in &found {
                    note(path);
                }
                Partial::Set(Arc::new(
                    found
                        .iter()
                        .map(|(name, _)| Partial::text(folder.child(name).seen_from(&base)))
                        .collect(),
                ))
            }
            (SourceLocation::Exact(folder) | SourceLocation::Somewhere { folder, .. }, ..) => {
                reader.wants_variables.set(true);
                let end = wild
                    .rsplit(['*', '?', ']', '}', '/', HOLE])
                    .next()
                    .unwrap_or_default();
                reader.through(
                    &format!("a path that is not known, so every name in {folder} counts"),
                    || {
                        for (name, path) in reader.list(&folder) {
                            if name.ends_with(end) {
                                note(&path);
                            }
                        }
                    },
                );
                Partial::Unknown
            }
            (SourceLocation::Outside, ..) => Partial::Unknown,
        }
    }
}

struct TemplateNames<'a>(&'a Partial);

impl super::NamedValues for TemplateNames<'_> {
    fn member(&self, name: &str, key: Option<&str>) -> Partial {
        let value = self.0.get(name);
        key.map_or_else(|| value.clone(), |key| value.get(key))
    }
}
