//! The evaluator's only way to a file. The reader notes each file that is touched, and bounds the work.

use std::{
    cell::{Cell, RefCell},
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use super::{
    CodeCache,
    location::{SourceLocation, locate},
    partial::{HOLE, Partial, TOP},
    reads::{FileRead, Reads, Relevance},
    syntax::{self, Body},
};
use crate::{
    model::{
        digest::Digest,
        path::RepoPath,
        problem::{Place, Problem},
        value::Value,
    },
    repo::{
        config::{outline, yaml},
        tree::{FileKind, Tree},
    },
};

/// Past this many steps, loops are no longer unrolled, and what they compute is unknown.
const EXACT_STEPS: usize = 1_000_000;
/// Past this many steps, or this depth, evaluation stops and the whole repository counts.
const MAX_STEPS: usize = 4_000_000;
const MAX_DEPTH: usize = 1000;

pub struct Reader<'a> {
    pub tree: &'a Tree,
    pub cache: &'a CodeCache,
    /// `(module, unit)`: Terragrunt copies the unit's folder over the module's.
    pub overlay: Option<(RepoPath, RepoPath)>,
    /// Whether knowing the root's variables could make the result more exact.
    pub wants_variables: Cell<bool>,
    /// Whether an expression named a file.
    pub names_files: Cell<bool>,
    files: RefCell<BTreeMap<RepoPath, FileRead>>,
    /// Paths that were inputs to a value which became unknown. Any unknown value may therefore be one of these paths.
    lost: RefCell<BTreeSet<Arc<str>>>,
    /// The known folder and suffix of each file path that has an unknown part. `finish` tries each `lost` path as
    /// that part.
    gaps: RefCell<BTreeSet<(RepoPath, String)>>,
    /// Whether the files now being counted are only candidates, because the exact path is unknown.
    guessing: Cell<bool>,
    /// Why every file counts, if it does.
    everything: RefCell<Option<Arc<str>>>,
    problems: RefCell<Vec<Problem>>,
    via: RefCell<Arc<str>>,
    steps: Cell<usize>,
    depth: Cell<usize>,
}

impl<'a> Reader<'a> {
    pub fn new(tree: &'a Tree, cache: &'a CodeCache) -> Self {
        Self {
            tree,
            cache,
            overlay: None,
            wants_variables: Cell::default(),
            names_files: Cell::default(),
            files: RefCell::default(),
            lost: RefCell::default(),
            gaps: RefCell::default(),
            guessing: Cell::default(),
            everything: RefCell::default(),
            problems: RefCell::default(),
            via: RefCell::default(),
            steps: Cell::default(),
            depth: Cell::default(),
        }
    }

    pub fn finish(self) -> (Arc<Reads>, Vec<Problem>) {
        let gaps = self.gaps.take();
        let lost_paths = self.lost.take();
        for (folder, suffix) in &gaps {
            for lost in &lost_paths {
                let shown = lost.replace(TOP, "").replace(HOLE, "*");
                let step = format!("a path that is not known, and may come from \"{shown}\"");
                self.guess(&step, || self.fill_gap(folder, suffix, lost));
            }
        }
        if self.steps.get() > MAX_STEPS {
            self.everything("code too intricate to follow");
        }
        let reads = match self.everything.take() {
            Some(via) => self.every_file(&via),
            None => Arc::new(Reads::new(self.files.take())),
        };
        (reads, self.problems.into_inner())
    }

    /// Counts the files that a path may name if `lost` is its unknown part, between `folder` and `suffix`.
    fn fill_gap(&self, folder: &RepoPath, suffix: &str, lost: &str) {
        match locate(lost, folder) {
            SourceLocation::Exact(path) => {
                let completed = RepoPath::from_clean(format!("{path}{suffix}"));
                for file in [path, completed] {
                    if file.name().ends_with(suffix) {
                        self.content(&file);
                    }
                }
            }
            SourceLocation::Somewhere { folder, start, end } => {
                self.folder(&folder, |name| {
                    name.starts_with(&start) && name.contains(&end) && name.ends_with(suffix)
                });
            }
            SourceLocation::Outside => {}
        }
    }

    /// Every file of the tree. The list is cached: after a typo in a shared file, thousands of units need it.
    fn every_file(&self, via: &Arc<str>) -> Arc<Reads> {
        self.cache
            .everything
            .get((self.tree.serial, via.clone()), || {
                let reader = Self::new(self.tree, self.cache);
                reader.guess(via, || reader.folder(&RepoPath::default(), |_| true));
                Arc::new(Reads::new(reader.files.into_inner()))
            })
    }

    /// Runs `work` with `step` added to `via`, the chain that explains to the user why a file is read.
    pub fn through<T>(&self, step: &str, work: impl FnOnce() -> T) -> T {
        let outer = self.via.borrow().clone();
        self.via.replace(if outer.is_empty() {
            step.into()
        } else {
            format!("{outer} → {step}").into()
        });
        let result = work();
        self.via.replace(outer);
        result
    }

    /// As `through`, for files that may or may not be read. A later, certain read replaces this explanation.
    pub fn guess(&self, step: &str, work: impl FnOnce()) {
        let outer = self.guessing.replace(true);
        self.through(step, work);
        self.guessing.set(outer);
    }

    /// Adds the paths in `value` that lead out of their folder to `lost`. Call it before treating `value` as unknown.
    pub fn remember_paths(&self, value: &Partial) {
        match value {
            Partial::Text(text)
                if (text.starts_with(TOP) || text.starts_with("../")) && !text.contains('\n') =>
            {
                // The text may be a format string for `formatlist` or the like, so each `%s` may become anything.
                let mut open = text.to_string();
                for verb in ["%s", "%v", "%d"] {
                    open = open.replace(verb, &HOLE.to_string());
                }
                self.lost.borrow_mut().insert(open.into());
            }
            Partial::List(items) | Partial::Set(items) | Partial::OneOf(items)
                if self.has_steps_to_spare() =>
            {
                for item in items.iter() {
                    self.nested(|| self.remember_paths(item));
                }
            }
            Partial::Map(fields) if self.has_steps_to_spare() => {
                for item in fields.values() {
                    self.nested(|| self.remember_paths(item));
                }
            }
            _ => {}
        }
    }

    /// Notes that an unknown value makes the part of a path between `folder` and `end`.
    pub fn note_unknown_part(&self, folder: &RepoPath, end: &str) {
        self.gaps
            .borrow_mut()
            .insert((folder.clone(), end.to_owned()));
    }

    /// False once the work allowed is used up.
    pub fn spend(&self, steps: usize) -> bool {
        self.steps.set(self.steps.get().saturating_add(steps));
        self.steps.get() <= MAX_STEPS
    }

    pub fn has_steps_to_spare(&self) -> bool {
        self.steps.get() <= EXACT_STEPS
    }

    pub fn nested<T: Default>(&self, work: impl FnOnce() -> T) -> T {
        let cost = if self.depth.get() < MAX_DEPTH {
            1
        } else {
            MAX_STEPS
        };
        if !self.spend(cost) {
            return T::default();
        }
        self.depth.set(self.depth.get() + 1);
        let result = work();
        self.depth.set(self.depth.get() - 1);
        result
    }

    pub fn report(&self, problem: Problem) {
        self.problems.borrow_mut().push(problem);
    }

    /// Counts a file as read. The first record is kept, unless a later one has a higher `relevance`, or the same and is
    /// not a guess.
    pub fn note(
        &self,
        path: &RepoPath,
        relevance: Relevance,
        digest: impl FnOnce() -> Option<Digest>,
    ) {
        let is_guess = self.guessing.get();
        let says_more =
            |known: &FileRead| (known.relevance, !known.is_guess) < (relevance, !is_guess);
        let should_record = self.files.borrow().get(path).is_none_or(says_more);
        if should_record && let Some(digest) = digest() {
            let read = FileRead {
                relevance,
                digest,
                is_guess,
                via: self.via.borrow().clone(),
            };
            self.files.borrow_mut().insert(path.clone(), read);
        }
    }

    /// Resolves the symbolic links in `path`, and counts them as read.
    pub fn follow(&self, path: &RepoPath) -> Option<RepoPath> {
        let resolved = self.tree.resolve(path);
        for link in &resolved.through {
            self.note(link, Relevance::Content, || self.tree.digest(link));
        }
        if resolved.path.is_none()
            && !self.guessing.get()
            && let Some(link) = resolved.through.last()
        {
            self.report(Place::file(link).warning(
                "this link leads out of the repository, so a change at its target selects nothing",
                "point it at a path inside the repository",
            ));
        }
        resolved.path
    }

    /// Where `path` may be found: in the Terragrunt unit's folder if there is an `overlay`, then at `path` itself.
    pub fn candidates(&self, path: &RepoPath) -> impl Iterator<Item = RepoPath> + use<> {
        let laid_over = self
            .overlay
            .as_ref()
            .and_then(|(module, unit)| unit.join(path.below(module)?));
        laid_over.into_iter().chain([path.clone()])
    }

    fn file(&self, path: &RepoPath) -> Option<RepoPath> {
        self.candidates(path)
            .filter_map(|path| self.follow(&path))
            .find(|real| self.tree.kind(real) == Some(FileKind::File))
    }

    /// Counts a file's content, and returns where it is if it exists.
    pub fn content(&self, path: &RepoPath) -> Option<RepoPath> {
        let real = self.file(path)?;
        self.note(&real, Relevance::Content, || self.tree.digest(&real));
        Some(real)
    }

    /// Counts the data in a YAML or JSON file.
    pub fn data(&self, path: &RepoPath) -> Partial {
        let Some(real) = self.file(path) else {
            return Partial::Failed;
        };
        let (meaning, value) = self.cache.data.get(self.tree.digest(&real), || {
            if let Ok(text) = self.tree.text(&real)
                && let Ok(data) = yaml::parse(real.as_str(), &text)
            {
                (outline::meaning(&text), Partial::from(&Value::from(&data)))
            } else {
                (None, Partial::Unknown)
            }
        });
        // A file under a git filter such as git-crypt counts by its blob, so that a job without the key gets the same
        // fingerprint.
        if meaning.is_some() && !self.tree.entries()[&real].is_filtered {
            self.note(&real, Relevance::Meaning, || meaning);
        } else {
            self.note(&real, Relevance::Content, || self.tree.digest(&real));
        }
        value
    }

    /// Every file below `folder`, by its path from there, through linked folders too.
    pub fn list(&self, folder: &RepoPath) -> Vec<(String, RepoPath)> {
        let mut found = Vec::new();
        let mut open: Vec<(String, RepoPath)> = self
            .candidates(folder)
            .map(|folder| (String::new(), folder))
            .collect();
        let mut entered = Vec::new();
        while let Some((prefix, folder)) = open.pop() {
            let Some(real) = self.follow(&folder) else {
                continue;
            };
            for path in self.tree.under(&real) {
                let name = format!("{prefix}{}", path.below(&real).unwrap_or_default());
                match self.tree.kind(path) {
                    Some(FileKind::Link) if self.tree.is_folder(path) => {
                        if !entered.contains(path) {
                            entered.push(path.clone());
                            open.push((format!("{name}/"), path.clone()));
                        }
                    }
                    _ => found.push((name, path.clone())),
                }
            }
        }
        self.spend(found.len() / 16);
        found
    }

    /// Counts the files below `folder` whose path from there passes `wanted`.
    pub fn folder(&self, folder: &RepoPath, wanted: impl Fn(&str) -> bool) {
        for (_, path) in self.list(folder).iter().filter(|(name, _)| wanted(name)) {
            self.content(path);
        }
    }

    pub fn everything(&self, cause: &str) {
        self.through(&format!("{cause}, so every file counts"), || {
            self.everything
                .borrow_mut()
                .get_or_insert_with(|| self.via.borrow().clone());
        });
    }

    pub fn parse(&self, file: &RepoPath) -> Result<Arc<Body>, Problem> {
        let digest = self
            .tree
            .file(file)
            .and_then(|real| self.tree.digest(&real));
        self.cache.bodies.get((file.clone(), digest), || {
            let text = self.tree.text(file)?;
            match encrypted_by(&text) {
                Some(tool) => Err(Place::file(file).warning(
                    format!("this file is encrypted with {tool}, so it counts by its bytes"),
                    "have a `setup` step or the `wrapper` decrypt it before the tool runs",
                )),
                None => Ok(Arc::new(syntax::parse(file.as_str(), &text)?)),
            }
        })
    }

    /// Counts an HCL file and parses it. A file that cannot be parsed could read anything.
    pub fn code(&self, file: &RepoPath) -> Option<Arc<Body>> {
        self.content(file)?;
        match self.parse(file) {
            Ok(body) => Some(body),
            Err(problem) => {
                self.unreadable(problem);
                None
            }
        }
    }

    pub fn unreadable(&self, problem: Problem) {
        self.everything(&format!("{} cannot be parsed", problem.place.file));
        self.report(problem);
    }
}

fn encrypted_by(text: &str) -> Option<&'static str> {
    let is_of_sops = text.trim_start().starts_with('{')
        && text.contains("\"sops\"")
        && text.contains("ENC[AES256_GCM,");
    if text.starts_with("\0GITCRYPT") {
        Some("git-crypt")
    } else if is_of_sops {
        Some("sops")
    } else {
        None
    }
}
