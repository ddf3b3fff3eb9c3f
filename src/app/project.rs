//! Finds the repository and its fleetrun.yaml, and loads the fleet at any commit.

use std::{
    fs,
    io::Read,
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::{Context, Result};
use tracing::info;

use crate::{
    model::{
        id::CommitId,
        memo::Memo,
        path::RepoPath,
        problem::{Place, Problem, Refusal},
        text::count,
    },
    repo::{
        affected::Base,
        config::{Config, FILE_NAME, discover::is_named_like, source::SourceFile},
        fleet::{Fleet, FleetCache},
        tree::{self, Tree},
    },
    report::{Report, workflows},
    system::{
        git::{Repository, remote::Depth},
        scratch, secrets,
        store::branch::Branch,
    },
    worker::{RunOptions, Worker},
};

/// `-C` and `--config`.
pub struct ProjectLocation {
    pub directory: PathBuf,
    pub config: Option<PathBuf>,
}

pub struct Project {
    pub repository: Repository,
    /// The folder that paths in the config start from.
    pub home: RepoPath,
    /// The file that `--config` names, which serves every commit.
    chosen: Option<Arc<SourceFile>>,
    pub cache: FleetCache,
    /// Parsed configs, by their text. Only fleets with the very same config can share units.
    configs: Memo<String, Result<Arc<Config>, Vec<Problem>>>,
}

impl ProjectLocation {
    /// The folder to start in, the project's folder, and the top of the repository.
    fn folders(&self) -> Result<[PathBuf; 3]> {
        let start = self
            .directory
            .canonicalize()
            .with_context(|| format!("cannot enter {}", self.directory.display()))?;
        let git_top = start
            .ancestors()
            .find(|folder| folder.join(".git").exists());
        let inside = || {
            start
                .ancestors()
                .take_while(|folder| git_top.is_none_or(|top| folder.starts_with(top)))
        };
        // fleetrun.yml is never read. It is looked for so that the error can name it.
        let home = [FILE_NAME, "fleetrun.yml"]
            .iter()
            .find_map(|name| inside().find(|folder| folder.join(name).exists()));
        let home = home.or(git_top).unwrap_or(&start);
        Ok([&start, home, git_top.unwrap_or(home)].map(Path::to_owned))
    }

    pub fn is_in_a_project(&self) -> Result<bool> {
        let [_, home, _] = self.folders()?;
        Ok(home.join(FILE_NAME).exists())
    }
}

impl Project {
    pub fn open(location: &ProjectLocation) -> Result<Self> {
        let [start, home, top] = &location.folders()?;
        let chosen = match &location.config {
            Some(file) => Some(read_config(&start.join(file), file, top).map_err(Refusal::from)?),
            None => None,
        };
        let home = RepoPath::from_clean(home.strip_prefix(top)?.to_string_lossy());
        Ok(Self {
            repository: Repository::open(top)?,
            home,
            chosen,
            cache: FleetCache::default(),
            configs: Memo::default(),
        })
    }

    pub fn home_folder(&self) -> PathBuf {
        self.home
            .parts()
            .fold(self.repository.top().to_owned(), |folder, part| {
                folder.join(part)
            })
    }

    /// `--config`, as seen from the project's folder.
    pub fn config_file(&self) -> Option<String> {
        self.chosen
            .as_ref()
            .map(|source| RepoPath::from_clean(source.name.as_str()).seen_from(&self.home))
    }

    /// `None` for a `--config` that git does not have, and that so has no history.
    pub fn config_in_the_repository(&self) -> Option<RepoPath> {
        let Some(chosen) = &self.chosen else {
            return Some(self.home.child(FILE_NAME));
        };
        let file = RepoPath::default().join(&chosen.name)?;
        self.repository
            .has_all(&self.repository.head()?, &[&file])
            .ok()?
            .then_some(file)
    }

    pub fn make_store_folder(&self) -> Result<PathBuf> {
        Ok(scratch::in_project(&self.home_folder())?.join("store"))
    }

    /// The folder may not exist.
    pub fn store_folder(&self) -> PathBuf {
        self.scratch_folder().join("store")
    }

    /// The folder may not exist.
    pub fn scratch_folder(&self) -> PathBuf {
        self.home_folder().join(".fleetrun")
    }

    pub fn branch(&self) -> Result<Branch> {
        Branch::open(&self.repository.remote, self.ledger_branch())
    }

    pub fn ledger_branch(&self) -> String {
        workflows::slugged("fleetrun-ledger", &self.home)
    }

    pub fn worker<'a>(&self, fleet: &'a Fleet, options: &'a RunOptions) -> Result<Worker<'a>> {
        for address in fleet
            .config
            .notify
            .iter()
            .filter_map(|webhook| options.env.get(&webhook.url_secret))
        {
            secrets::learn(|scrubber| scrubber.add(address.trim()));
        }
        Worker::open(&self.repository, &self.home_folder(), fleet, options)
    }

    /// An empty report about the working tree.
    pub fn report(&self, fleet: &Fleet) -> Report {
        let commit = self.repository.head();
        let has_edits = self.repository.has_edits();
        Report {
            commit,
            has_edits,
            waves: fleet.config.gates(),
            ..Report::default()
        }
    }

    pub fn write(&self, path: &RepoPath, text: &str) -> Result<()> {
        let top = self.repository.top();
        let written = fs::create_dir_all(top.join(path.parent().as_str()))
            .and_then(|()| fs::write(top.join(path.as_str()), text));
        written.with_context(|| format!("cannot write {path}"))
    }

    /// Does nothing if the checkout has the commit already.
    pub fn fetch_commit(&self, commit: &CommitId) -> Result<CommitId> {
        if self.repository.commit(commit.as_str()).is_err() {
            let depth = if self.repository.is_shallow() {
                Depth::Commits(1)
            } else {
                Depth::Whole
            };
            self.repository.remote.fetch(&[commit], depth)?;
        }
        self.repository.commit(commit.as_str())
    }

    /// `None` is the working tree.
    pub fn tree(&self, commit: Option<&CommitId>) -> Result<Arc<Tree>> {
        let tree = match commit {
            Some(commit) => self.repository.tree_at(commit)?,
            None => self.repository.working_tree()?,
        };
        Ok(Arc::new(tree))
    }

    pub fn config(&self, tree: &Tree) -> Result<Arc<Config>, Refusal> {
        let file = self.home.child(FILE_NAME);
        let source = match &self.chosen {
            Some(source) => source.clone(),
            None if tree.kind(&file).is_none() => {
                let fix = match tree
                    .inside(&self.home)
                    .find(|other| is_named_like(other.name(), FILE_NAME))
                {
                    Some(other) => format!("rename {other} to {FILE_NAME}"),
                    None if tree.commit.is_none()
                        && self.home_folder().join(FILE_NAME).exists() =>
                    {
                        format!("git ignores it, so add `!{FILE_NAME}` to .gitignore")
                    }
                    None => {
                        "create it, starting with `version: 1`; or pass `-C DIR` or `--config FILE`"
                            .into()
                    }
                };
                return Err(Place::file(&file)
                    .error(
                        format!("not found in {}", self.home_folder().display()),
                        fix,
                    )
                    .into());
            }
            None => SourceFile::new(&file, tree.text(&file)?),
        };
        let parse = || {
            Config::parse(&source, &self.home)
                .map(Arc::new)
                .map_err(|refusal| refusal.0)
        };
        self.configs
            .get(source.text.clone(), parse)
            .map_err(Refusal)
    }

    pub fn fleet(&self, commit: Option<&CommitId>) -> Result<Fleet> {
        self.load(&self.tree(commit)?, None)
    }

    /// Loading is quicker with an `earlier` fleet that is much like the new one.
    pub fn load(&self, tree: &Arc<Tree>, earlier: Option<&Fleet>) -> Result<Fleet> {
        let fleet = self
            .config(tree)
            .map(|config| Fleet::load_after(earlier, tree, config, &self.cache));
        let failure_with_generated_files = fleet
            .as_ref()
            .ok()
            .and_then(|fleet| fleet.tree.read_failure());
        if let Some(problem) = tree.read_failure().or(failure_with_generated_files) {
            return Err(Refusal::from(problem.clone()).into());
        }
        let fleet = fleet?;
        self.cache.clusters.drop_unused();
        self.configs.retain(|config| {
            config
                .as_ref()
                .is_ok_and(|config| Arc::strong_count(config) > 1)
        });
        secrets::learn(|scrubber| fleet.add_secrets(&Default::default(), scrubber));
        let at = tree
            .commit
            .as_ref()
            .map_or("the working tree", CommitId::short);
        info!(
            "{at} has {} and {}",
            count(fleet.clusters.len(), "cluster"),
            count(fleet.units.len(), "unit")
        );
        Ok(fleet)
    }

    /// The base is loaded while git looks through the working tree. The head then finds all that did not change in the cache.
    pub fn base_and_head(&self, base: &CommitId, head: Option<&CommitId>) -> Result<(Base, Fleet)> {
        let (tree, base) = rayon::join(|| self.tree(head), || self.base(base));
        let fleet = self.load(&tree?, base.as_ref().ok().and_then(Base::fleet))?;
        Ok((base?, fleet))
    }

    fn base(&self, commit: &CommitId) -> Result<Base> {
        let tree = self.tree(Some(commit))?;
        match self.load(&tree, None) {
            Ok(fleet) => Ok(Base::Fleet(Box::new(fleet))),
            Err(error) if tree.read_failure().is_some() => Err(error),
            Err(_) if tree.kind(&self.home.child(FILE_NAME)).is_none() => Ok(Base::Absent),
            Err(_) => Ok(Base::Broken),
        }
    }

    /// Where `head`, or else the checked-out commit, parted from `revision`.
    pub fn merge_base(&self, revision: &str, head: Option<&CommitId>) -> Result<CommitId> {
        let repository = &self.repository;
        let base = repository.commit(revision)?;
        match head {
            Some(head) => repository.merge_base(&base, head),
            None => repository.merge_base(&base, &repository.commit("HEAD")?),
        }
    }
}

fn read_config(file: &Path, as_given: &Path, top: &Path) -> Result<Arc<SourceFile>, Problem> {
    let inside = file
        .canonicalize()
        .ok()
        .and_then(|real| Some(real.strip_prefix(top).ok()?.to_owned()));
    let name = inside.as_deref().unwrap_or(as_given).display();
    let read = || {
        let mut bytes = Vec::new();
        fs::File::open(file)?
            .take(tree::MAX_FILE_BYTES + 1)
            .read_to_end(&mut bytes)?;
        Ok(Some(bytes).filter(|bytes| bytes.len() as u64 <= tree::MAX_FILE_BYTES))
    };
    Ok(SourceFile::new(&name, tree::text_of(&name, read())?))
}

/// Passes the problems on if all are warnings.
pub fn refuse_errors(problems: Vec<Problem>) -> Result<Vec<Problem>, Refusal> {
    if problems.iter().any(Problem::is_error) {
        Err(Refusal(problems))
    } else {
        Ok(problems)
    }
}
