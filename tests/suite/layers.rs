//! Imports go one way. Clippy keeps the standard library's I/O out of the pure half, and this keeps other crates' out.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    path::Path,
};

use syn::{UseTree, visit::Visit};

/// Each may import from those before it.
const LAYERS: [&str; 9] = [
    "model", "repo", "plan", "rollout", "formats", "report", "system", "worker", "app",
];
const PURE_LAYERS: usize = 6;
const CRATES_WITH_EFFECTS: [&str; 17] = [
    "azure_core",
    "azure_identity",
    "clap",
    "futures_util",
    "getrandom",
    "indicatif",
    "jsonwebtoken",
    "octocrab",
    "reqwest",
    "rustix",
    "sled",
    "sysinfo",
    "tempfile",
    "tokio",
    "tracing",
    "tracing_subscriber",
    "walkdir",
];

type Module = Vec<String>;

/// Every path that the shipped code of one file names.
#[derive(Default)]
struct Paths(Vec<Vec<String>>);

impl Paths {
    fn add_tree(&mut self, start: Vec<String>, tree: &UseTree) {
        let with = |name: &syn::Ident| [start.clone(), vec![name.to_string()]].concat();
        match tree {
            UseTree::Path(path) => self.add_tree(with(&path.ident), &path.tree),
            UseTree::Group(group) => {
                for tree in &group.items {
                    self.add_tree(start.clone(), tree);
                }
            }
            UseTree::Name(name) => self.0.push(with(&name.ident)),
            UseTree::Rename(rename) => self.0.push(with(&rename.ident)),
            UseTree::Glob(_) => self.0.push(start),
        }
    }
}

impl Visit<'_> for Paths {
    fn visit_item_use(&mut self, item: &syn::ItemUse) {
        self.add_tree(Vec::new(), &item.tree);
    }

    fn visit_path(&mut self, path: &syn::Path) {
        if path.segments.len() > 1 {
            self.0.push(
                path.segments
                    .iter()
                    .map(|segment| segment.ident.to_string())
                    .collect(),
            );
        }
        syn::visit::visit_path(self, path);
    }

    /// Only tests are written as inline modules.
    fn visit_item_mod(&mut self, _: &syn::ItemMod) {}
}

/// For each module, the paths that it names, from the crate's top where they are the crate's own.
fn imports() -> BTreeMap<Module, Vec<Vec<String>>> {
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let mut imports = BTreeMap::new();
    for file in LAYERS
        .iter()
        .flat_map(|layer| walkdir::WalkDir::new(source.join(layer)))
    {
        let file = file.unwrap().into_path();
        let Some(name) = file
            .strip_prefix(&source)
            .unwrap()
            .to_str()
            .unwrap()
            .strip_suffix(".rs")
        else {
            continue;
        };
        let module: Module = name
            .split('/')
            .filter(|part| *part != "mod")
            .map(Into::into)
            .collect();
        let mut paths = Paths::default();
        paths.visit_file(&syn::parse_file(&fs::read_to_string(&file).unwrap()).unwrap());
        let from_the_top = |path: Vec<String>| {
            let up = path.iter().take_while(|part| *part == "super").count();
            match path[0].as_str() {
                "crate" => path[1..].to_vec(),
                "self" => [&module[..], &path[1..]].concat(),
                "super" => [&module[..module.len() - up], &path[up..]].concat(),
                _ => [&[String::new()], &path[..]].concat(),
            }
        };
        imports.insert(
            module.clone(),
            paths.0.into_iter().map(from_the_top).collect(),
        );
    }
    imports
}

#[test]
fn a_layer_imports_only_from_those_before_it_and_the_pure_ones_from_no_crate_with_effects() {
    let mut wrong = Vec::new();
    for (module, paths) in imports() {
        let layer = |name: &String| LAYERS.iter().position(|layer| layer == name);
        let module_layer = layer(&module[0]).unwrap();
        let is_wrong = |path: &&Vec<String>| match layer(&path[0]) {
            Some(other) => other > module_layer,
            None => module_layer < PURE_LAYERS && CRATES_WITH_EFFECTS.contains(&path[1].as_str()),
        };
        wrong.extend(
            paths
                .iter()
                .filter(is_wrong)
                .map(|path| format!("{} uses {}", module.join("::"), path.join("::"))),
        );
    }
    assert_eq!(wrong, [""; 0]);
}

/// A module and its own parts may use each other. Two that lie side by side may not, directly or through others.
#[test]
fn no_modules_import_each_other() {
    let imports = imports();
    let mut edges = BTreeSet::new();
    for (module, path) in imports
        .iter()
        .flat_map(|(module, paths)| paths.iter().map(move |path| (module, path)))
    {
        let depth = module
            .iter()
            .zip(path)
            .take_while(|(module_part, path_part)| module_part == path_part)
            .count()
            + 1;
        if let (Some(from), Some(to)) = (
            module.get(..depth),
            path.get(..depth).filter(|to| imports.contains_key(*to)),
        ) {
            edges.insert((from.join("::"), to.join("::")));
        }
    }
    assert!(edges.len() > 100);
    // What is left once every dead end has gone lies on a cycle.
    loop {
        let before = edges.clone();
        edges.retain(|(from, to)| {
            before.iter().any(|(_, other)| other == from)
                && before.iter().any(|(other, _)| other == to)
        });
        if edges == before {
            break;
        }
    }
    assert_eq!(edges, BTreeSet::new());
}

#[test]
fn no_two_types_have_one_name() {
    let mut files_by_name: BTreeMap<String, Vec<_>> = BTreeMap::new();
    for file in walkdir::WalkDir::new(Path::new(env!("CARGO_MANIFEST_DIR")).join("src")) {
        let file = file.unwrap().into_path();
        if file.extension().is_none_or(|extension| extension != "rs") {
            continue;
        }
        for item in syn::parse_file(&fs::read_to_string(&file).unwrap())
            .unwrap()
            .items
        {
            let name = match item {
                syn::Item::Struct(item) => item.ident,
                syn::Item::Enum(item) => item.ident,
                syn::Item::Trait(item) => item.ident,
                syn::Item::Type(item) => item.ident,
                _ => continue,
            };
            files_by_name
                .entry(name.to_string())
                .or_default()
                .push(file.clone());
        }
    }
    files_by_name.retain(|_, files| files.len() > 1);
    assert_eq!(files_by_name, BTreeMap::new());
}
