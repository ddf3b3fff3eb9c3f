//! The environment that the Actions runner gives a step, and the same under act.

use std::{fs, net::TcpListener, path::Path, process::Command};

use super::{
    Repo,
    github::{GitHub, REQUEST_TOKEN, TOKEN, keys, runtime_token},
    tool,
};

pub const ACTION: &str = "acme/fleetrun/host@0123456789012345678901234567890123456789";
pub const KEY: &str = "canary-key-0123456789abcdef0123456789";

/// Checks a branch of `source` out at depth 1, as actions/checkout does.
pub fn check_out(repo: &Repo, source: &Path, branch: &str) {
    fs::remove_dir_all(repo.beside("workspace")).ok();
    repo.git(&[
        "clone",
        "--quiet",
        "--depth=1",
        "--branch",
        branch,
        &format!("file://{}", source.display()),
        "../workspace",
    ]);
}

/// A step of a job of its own, on that checkout and the event in `../event.json`.
pub fn step(repo: &Repo, github: &GitHub, event: &str, run: u64) -> Command {
    for file in ["../summary", "../outputs"] {
        repo.write(file, "");
    }
    let mut command = repo.fleetrun(&["action"]);
    let files = [
        ("GITHUB_WORKSPACE", "workspace"),
        ("GITHUB_EVENT_PATH", "event.json"),
        ("GITHUB_STEP_SUMMARY", "summary"),
        ("GITHUB_OUTPUT", "outputs"),
    ];
    command
        .current_dir(repo.beside("workspace"))
        .envs(files.map(|(name, file)| (name, repo.beside(file))));
    command.envs([
        ("GITHUB_ACTIONS", "true"),
        ("GITHUB_EVENT_NAME", event),
        ("GITHUB_REPOSITORY", "acme/fleet"),
        ("GITHUB_REF", "refs/heads/main"),
    ]);
    // Reading the system's authorities for each client takes longer than the rest of a small step.
    command.env("SSL_CERT_FILE", keys().join("ca.pem"));
    command
        .envs([("GITHUB_RUN_ATTEMPT", "1"), ("INPUT_TOKEN", TOKEN)])
        .envs(services(github, run));
    command
}

/// The action's inputs as the runner passes them. `step` names the step, and the fields of that input are packed into it.
pub fn inputs<'a>(given: impl IntoIterator<Item = (&'a str, &'a str)>) -> Vec<(String, String)> {
    let mut variables = Vec::new();
    let mut step = serde_json::Map::new();
    for (name, value) in given {
        match name {
            "step" if !value.starts_with('{') => drop(step.insert("name".into(), value.into())),
            "wave" => drop(step.insert(name.into(), value.parse::<u64>().unwrap().into())),
            "base" | "kept" | "leg" | "state" | "job" => {
                drop(step.insert(name.into(), value.into()))
            }
            _ => variables.push((format!("INPUT_{}", name.to_uppercase()), value.to_owned())),
        }
    }
    if !step.is_empty() {
        variables.push((
            "INPUT_STEP".into(),
            serde_json::Value::Object(step).to_string(),
        ));
    }
    variables
}

fn services(github: &GitHub, run: u64) -> [(&'static str, String); 5] {
    let url = &github.url;
    [
        ("GITHUB_API_URL", format!("{url}/api/v3")),
        ("GITHUB_GRAPHQL_URL", format!("{url}/api/graphql")),
        ("GITHUB_RUN_ID", run.to_string()),
        ("ACTIONS_RESULTS_URL", format!("{url}/")),
        (
            "ACTIONS_RUNTIME_TOKEN",
            runtime_token(run, &format!("job-{}", fastrand::u32(..))),
        ),
    ]
}

/// What `id-token: write` adds, with Entra on loopback too.
pub fn federate(repo: &mut Repo, github: &GitHub) {
    repo.set(
        "ACTIONS_ID_TOKEN_REQUEST_URL",
        format!("{}/oidc?api-version=2.0", github.secure_url),
    );
    repo.set("ACTIONS_ID_TOKEN_REQUEST_TOKEN", REQUEST_TOKEN);
    repo.set("AZURE_AUTHORITY_HOST", &github.secure_url);
    repo.set("SSL_CERT_FILE", keys().join("ca.pem").display());
}

pub enum ArtifactServer {
    Acts,
    /// Unlike act's, it keeps artifacts from one run to the next.
    Ours,
}

/// Runs a generated workflow with the host action, on the working tree and the event in `../event.json`.
pub fn act(
    repo: &Repo,
    github: &GitHub,
    event: &str,
    workflow: &str,
    run: u64,
    server: ArtifactServer,
) -> Command {
    for file in ["host/action.yml", "host/main.mjs", "host/release.json"] {
        repo.write(
            &format!("../action/{file}"),
            fs::read(Path::new(env!("CARGO_MANIFEST_DIR")).join(file)).unwrap(),
        );
    }
    // act refuses an environment's `deployment`, which is newer than act is.
    let written = repo.read(&format!(".github/workflows/fleetrun-{workflow}.yml"));
    let lines = written
        .split_inclusive('\n')
        .filter(|line| !line.trim_start().starts_with("deployment:"));
    let for_act = format!("for-act/fleetrun-{workflow}.yml");
    repo.write(&format!("../{for_act}"), lines.collect::<String>());
    let at = |folder: &str| repo.beside(folder).display().to_string();
    let binary = Path::new(env!("CARGO_BIN_EXE_fleetrun")).parent().unwrap();
    let mut act = repo.command(tool("act"));
    act.env("PATH", format!("{}:{}", binary.display(), repo.env["PATH"]))
        .env("ACT_DISABLE_VERSION_CHECK", "1");
    act.args([
        event,
        "-e",
        &at("event.json"),
        "-W",
        &at(&for_act),
        "-P",
        "ubuntu-latest=-self-hosted",
    ]);
    act.args([
        "--action-offline-mode",
        "--container-daemon-socket",
        "-",
        "--action-cache-path",
        &at("actions"),
    ]);
    act.args([
        "--artifact-server-addr",
        "127.0.0.1",
        "--cache-server-addr",
        "127.0.0.1",
        "--cache-server-path",
        &at("cache"),
    ]);
    act.args([
        "--local-repository",
        &format!("{}={}", ACTION.replace("/host", ""), at("action")),
    ]);
    act.args([
        "-s",
        &format!("GITHUB_TOKEN={TOKEN}"),
        "-s",
        &format!("FLEETRUN_HANDOFF_KEY={KEY}"),
    ]);
    let mut env = services(github, run).to_vec();
    if let ArtifactServer::Acts = server {
        let port = TcpListener::bind("127.0.0.1:0")
            .unwrap()
            .local_addr()
            .unwrap()
            .port()
            .to_string();
        act.args([
            "--artifact-server-port",
            &port,
            "--artifact-server-path",
            &at("artifacts"),
        ]);
        env.retain(|(name, _)| !name.starts_with("ACTIONS_"));
    }
    env.push(("GITHUB_REPOSITORY", "acme/fleet".into()));
    act.args(
        env.iter()
            .flat_map(|(name, value)| ["--env".to_owned(), format!("{name}={value}")]),
    );
    act
}
