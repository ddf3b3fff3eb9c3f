//! Checks each cluster's doc against `clusters.schema`.

use std::{error::Error, sync::Arc};

use boon::{
    CompileError, Compiler, ErrorKind, InstanceToken, SchemaIndex, Schemas, UrlLoader,
    ValidationError,
};
use rayon::prelude::*;
use serde_json::{Value as Json, json};

use crate::{
    model::{
        key::KeyPath,
        path::RepoPath,
        problem::{Place, Problem},
    },
    repo::{
        config::{
            Clusters,
            cluster::{Cluster, ValueOrigin},
            yaml,
        },
        fleet::Fleet,
        tree::Tree,
    },
};

/// A schema knows its files by URL. This stands for the repository's top.
const TOP: &str = "repository:///";

/// Serves a `$ref` from the commit that is being checked, and never from the network.
struct SchemaFiles(Arc<Tree>);

impl UrlLoader for SchemaFiles {
    fn load(&self, url: &str) -> Result<Json, Box<dyn Error>> {
        let path = url
            .strip_prefix(TOP)
            .ok_or("only files of this repository are read")?;
        let path = percent_encoding::percent_decode_str(path).decode_utf8()?;
        read(&self.0, &RepoPath::from_clean(path)).map_err(|problem| problem.message.into())
    }
}

fn read(tree: &Tree, file: &RepoPath) -> Result<Json, Problem> {
    yaml::parse(file.as_str(), &tree.text(file)?)
}

pub fn problems(fleet: &Fleet) -> Vec<Problem> {
    let Some(config) = &fleet.config.clusters else {
        return Vec::new();
    };
    let Some((file, at)) = &config.schema else {
        return Vec::new();
    };
    if fleet.tree.kind(file).is_none() {
        return vec![at.error(
            format!("{file} is not in the repository"),
            "correct the path; it starts from this file's folder",
        )];
    }
    let (schemas, index) = match compile(&fleet.tree, file) {
        Ok(compiled) => compiled,
        Err(problem) => return vec![problem],
    };
    let check = |(_, cluster): (_, &Arc<Cluster>)| {
        // A doc with other errors is incomplete.
        if !cluster.problems.is_empty() {
            return Vec::new();
        }
        let doc = json!(cluster.doc);
        let mut found = Vec::new();
        if let Err(error) = schemas.validate(&doc, index) {
            collect(
                &error,
                &|path| is_written(cluster, config, path),
                &mut found,
            );
        }
        let fix = format!("change it, or the schema in {file}");
        let problem = |(path, message)| {
            cluster
                .place_to_edit(&path, config)
                .error(message, &fix)
                .about(&cluster.id)
        };
        found.into_iter().map(problem).collect::<Vec<_>>()
    };
    fleet.clusters.par_iter().flat_map_iter(check).collect()
}

fn compile(tree: &Arc<Tree>, file: &RepoPath) -> Result<(Schemas, SchemaIndex), Problem> {
    let mut schemas = Schemas::new();
    let mut compiler = Compiler::new();
    let url =
        percent_encoding::utf8_percent_encode(file.as_str(), percent_encoding::NON_ALPHANUMERIC);
    let url = format!("{TOP}{}", url.to_string().replace("%2F", "/"));
    compiler.use_loader(Box::new(SchemaFiles(tree.clone())));
    compiler.enable_format_assertions();
    let unusable = |error: CompileError| {
        let text = format!("{error:#}")
            .replace(&url, file.as_str())
            .replace(TOP, "");
        let cause = itertools::join(text.lines().map(str::trim), " ");
        Place::file(file).error(
            format!("this is not a usable JSON Schema: {cause}"),
            "mend it",
        )
    };
    compiler
        .add_resource(&url, read(tree, file)?)
        .map_err(unusable)?;
    let index = compiler.compile(&url, &mut schemas).map_err(unusable)?;
    Ok((schemas, index))
}

/// False for what fleetrun adds: the path's captures, and what `include` and `derive` place. A schema need not list
/// those keys.
fn is_written(cluster: &Cluster, config: &Clusters, path: &KeyPath) -> bool {
    !config.include.iter().any(|(key, _)| path.starts(key))
        && matches!(cluster.origin(path, config), Some(ValueOrigin::File(..)))
}

/// The innermost errors, each with its place in the doc.
fn collect(
    error: &ValidationError<'_, '_>,
    is_written: &dyn Fn(&KeyPath) -> bool,
    found: &mut Vec<(KeyPath, String)>,
) {
    let key = |token: &InstanceToken<'_>| match token {
        InstanceToken::Prop(name) => name.to_string(),
        InstanceToken::Item(position) => position.to_string(),
    };
    let path: KeyPath = error.instance_location.tokens.iter().map(key).collect();
    let mut forbid = |path: KeyPath| {
        if is_written(&path) {
            found.push((path, "the schema does not allow this key".to_owned()));
        }
    };
    match &error.kind {
        ErrorKind::AdditionalProperties { got } => {
            for key in got {
                forbid(path.child(key));
            }
        }
        ErrorKind::FalseSchema => forbid(path),
        ErrorKind::Required { want } => {
            found.extend(
                want.iter()
                    .map(|key| (path.child(key), "the schema requires this key".to_owned())),
            );
        }
        // Only one of the alternatives has to fit, so their errors are not listed.
        ErrorKind::AnyOf | ErrorKind::OneOf(None) => {
            found.push((path, "fits none of the schema's alternatives".into()))
        }
        kind if error.causes.is_empty() => found.push((path, kind.to_string())),
        _ => {
            for cause in &error.causes {
                collect(cause, is_written, found);
            }
        }
    }
}
