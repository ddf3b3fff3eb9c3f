//! Finds the repository and its fleetrun.yaml, and loads the fleet at any commit.

use std::{
    fs,
    io::Read,
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::{Context, Result};

use crate::{
    affected::Base,
    config::{Config, FILE_NAME, source::Source},
    fleet::{Cache, Fleet},
    git::{
        Repository,
        remote::{Depth, Remote},
    },
    model::{
        id::CommitId,
        path::RepoPath,
        problem::{Place, Problem, Refusal},
    },
    report::Report,
    run::{Conditions, Setup},
    scratch,
    store::{Store, branch::Branch},
    tree::{self, Tree},
    workflows,
};

/// `-C` and `--config`.
pub struct Location {
    pub directory: PathBuf,
    pub config: Option<PathBuf>,
}

pub struct Project {
    pub repository: Repository,
    pub remote: Remote,
    /// The folder that paths in the config start from.
    pub home: RepoPath,
    /// From `--config`. It then serves every commit.
    chosen: Option<Arc<Source>>,
    pub cache: Cache,
}

impl Project {
    pub fn open(location: &Location) -> Result<Self> {
        let start = location
            .directory
            .canonicalize()
            .with_context(|| format!("cannot enter {}", location.directory.display()))?;
        let git_top = start.ancestors().find(|folder| folder.join(".git").exists());
        let mut inside = start.ancestors().take_while(|folder| git_top.is_none_or(|top| folder.starts_with(top)));
        let home = inside.find(|folder| folder.join(FILE_NAME).exists()).or(git_top).unwrap_or(&start);
        let top = git_top.unwrap_or(home);
        let chosen = location
            .config
            .as_ref()
            .map(|file| read_config(&start.join(file), file, top))
            .transpose()
            .map_err(Refusal::from)?;
        let home = RepoPath::from_clean(home.strip_prefix(top)?.to_string_lossy());
        let remote = Remote { top: top.to_owned(), login: None };
        Ok(Self { repository: Repository::open(top)?, remote, home, chosen, cache: Cache::default() })
    }

    pub fn home_folder(&self) -> PathBuf {
        self.home.parts().fold(self.repository.top().to_owned(), |folder, part| folder.join(part))
    }

    /// `--config`, as seen from the project's folder.
    pub fn config_file(&self) -> Option<String> {
        self.chosen.as_ref().map(|source| RepoPath::from_clean(source.name.as_str()).seen_from(&self.home))
    }

    pub fn store(&self) -> Result<Store> {
        Store::open(&scratch::in_project(&self.home_folder())?.join("store"))
    }

    pub fn branch(&self) -> Result<Branch> {
        Branch::open(&self.remote, workflows::slugged("fleetrun-ledger", &self.home))
    }

    pub fn setup(&self, fleet: &Fleet, conditions: &Conditions) -> Result<Setup> {
        Setup::open(self.repository.top(), fleet, self.repository.head(), conditions)
    }

    /// An empty one, about the working tree.
    pub fn report(&self, fleet: &Fleet) -> Report {
        let (commit, has_edits) = (self.repository.head(), self.repository.has_edits());
        Report { commit, has_edits, waves: fleet.config.gates(), ..Report::default() }
    }

    pub fn write(&self, path: &RepoPath, text: &str) -> Result<()> {
        let top = self.repository.top();
        let written = fs::create_dir_all(top.join(path.parent().as_str()))
            .and_then(|()| fs::write(top.join(path.as_str()), text));
        written.with_context(|| format!("cannot write {path}"))
    }

    /// Fetches a commit that the checkout lacks.
    pub fn have(&self, commit: &CommitId) -> Result<CommitId> {
        if self.repository.commit(commit.as_str()).is_err() {
            self.remote
                .fetch(&[commit], if self.repository.is_shallow() { Depth::CommitOnly } else { Depth::Whole })?;
        }
        self.repository.commit(commit.as_str())
    }

    /// `None` is the working tree.
    pub fn tree(&self, commit: Option<&CommitId>) -> Result<Tree> {
        commit.map_or_else(|| self.repository.working_tree(), |commit| self.repository.tree_at(commit))
    }

    pub fn config(&self, tree: &Tree) -> Result<Arc<Config>, Refusal> {
        let file = self.home.child(FILE_NAME);
        let source = match &self.chosen {
            Some(source) => source.clone(),
            None if tree.kind(&file).is_none() => {
                let fix = "create it, starting with `version: 1`; or pass `-C DIR` or `--config FILE`";
                return Err(Place::file(&file)
                    .error(format!("not found in {}", self.home_folder().display()), fix)
                    .into());
            }
            None => Source::new(&file, tree.text(&file)?),
        };
        Config::parse(&source, &self.home).map(Arc::new)
    }

    pub fn fleet(&self, commit: Option<&CommitId>) -> Result<Fleet> {
        let tree = self.tree(commit)?;
        Ok(Fleet::load(&tree, self.config(&tree)?, &self.cache))
    }

    /// The base is loaded while git looks through the working tree. The head then finds all that did not change in the cache.
    pub fn both(&self, base: &CommitId, head: Option<&CommitId>) -> Result<(Base, Fleet)> {
        let (tree, base) = rayon::join(|| self.tree(head), || self.base(base));
        let tree = tree?;
        let config = self.config(&tree)?;
        Ok((base?, Fleet::load(&tree, config, &self.cache)))
    }

    fn base(&self, commit: &CommitId) -> Result<Base> {
        let tree = self.tree(Some(commit))?;
        Ok(match self.config(&tree) {
            Ok(config) => Base::Fleet(Box::new(Fleet::load(&tree, config, &self.cache))),
            Err(_) if tree.kind(&self.home.child(FILE_NAME)).is_none() => Base::Absent,
            Err(_) => Base::Broken,
        })
    }

    /// Where `head`, or else the checked-out commit, parted from `revision`.
    pub fn merge_base(&self, revision: &str, head: Option<&CommitId>) -> Result<CommitId> {
        let repository = &self.repository;
        let base = repository.commit(revision)?;
        repository.merge_base(&base, &head.cloned().map_or_else(|| repository.commit("HEAD"), Ok)?)
    }
}

fn read_config(file: &Path, as_given: &Path, top: &Path) -> Result<Arc<Source>, Problem> {
    let inside = file.canonicalize().ok().and_then(|real| Some(real.strip_prefix(top).ok()?.to_owned()));
    let name = inside.as_deref().unwrap_or(as_given).display();
    let read = || {
        let mut bytes = Vec::new();
        fs::File::open(file)?.take(tree::MAX_FILE_BYTES + 1).read_to_end(&mut bytes)?;
        Ok(Some(bytes).filter(|bytes| bytes.len() as u64 <= tree::MAX_FILE_BYTES))
    };
    Ok(Source::new(&name, tree::text_of(&name, read())?))
}

/// Passes the problems on if all are warnings.
pub fn refuse_errors(problems: Vec<Problem>) -> Result<Vec<Problem>, Refusal> {
    if problems.iter().any(Problem::is_error) { Err(Refusal(problems)) } else { Ok(problems) }
}
