//! Works out which files Terraform and Terragrunt code reads, by evaluating as much of it as can be known without
//! running anything. To "count" a file is to include it in the fingerprint. Where a path stays unknown, more files are
//! counted, never fewer.

pub mod code_files;
mod eval;
pub mod flow;
mod location;
pub mod module;
pub mod partial;
pub mod pins;
pub mod reader;
pub mod reads;
pub mod syntax;
pub mod terraform;
pub mod terragrunt;
pub mod types;
pub mod version_files;

use std::sync::Arc;

use self::{module::Module, partial::Partial, syntax::Body};
use super::config::schema::Tool;
use crate::model::{digest::Digest, memo::Memo, path::RepoPath, problem::Problem};

pub use self::{
    eval::{constant_settings, note_paths_in},
    location::SourceLocation,
};

/// Parsed files by content, shared between base and head.
#[derive(Default)]
pub struct CodeCache {
    bodies: Memo<(RepoPath, Option<Digest>), Result<Arc<Body>, Problem>>,
    data: Memo<Option<Digest>, (Option<Digest>, Partial)>,
    modules: Memo<(Digest, Tool), Arc<Module>>,
    /// The list of every file in a tree, by the tree's serial and the reason why every file counts.
    everything: Memo<(usize, Arc<str>), Arc<reads::Reads>>,
}
